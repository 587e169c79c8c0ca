"""Compiling a helper no further than its callers need.

numba links and optimises each function together with all that it calls, and emits machine code for
the lot, so a leaf is compiled again at every level above it. Helpers are never called from Python.
Here they are only translated, and their entry point is linked and optimised once.
"""

import graphlib
from types import SimpleNamespace
from typing import Any

from llvmlite.binding import Linkage, create_pass_builder, create_pipeline_tuning_options
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.typed_passes import NopythonRewrites
from numba.core.untyped_passes import InlineClosureLikes


class _Unlinked(JITCodeLibrary):
    def __init__(self, codegen: Any) -> None:
        super().__init__(codegen, "kernel")
        self.called: list[Any] = []

    def add_linking_library(self, library: Any) -> None:
        self.called.append(library)

    def _optimize_functions(self, _: Any) -> None:
        pass


class _Helper(_Unlinked):
    codegen = SimpleNamespace(set_env=lambda *_: None)  # there is no code to give an environment

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True

    def get_pointer_to_function(self, _: str) -> int:
        self._ensure_finalized()
        return 0


class _Whole(_Unlinked):
    def finalize(self) -> None:
        calls, waiting = {}, [self]
        while waiting:
            if (library := waiting.pop()) not in calls:
                calls[library] = getattr(library, "called", [])
                waiting += calls[library]
        # Callers first: the linker skips what nothing has asked for yet.
        for library in list(graphlib.TopologicalSorter(calls).static_order())[-2::-1]:
            JITCodeLibrary.add_linking_library(self, library)
        super().finalize()

    def _optimize_final_module(self) -> None:
        """In one round, where numba takes three. Loops are too short to gain by interleaving."""
        module = self._final_module
        for function in module.functions:
            if function.linkage == Linkage.linkonce_odr and not function.is_declaration:
                function.linkage = Linkage.internal
        options = create_pipeline_tuning_options(speed_level=2)
        options.loop_vectorization, options.loop_interleaving = True, False
        builder = create_pass_builder(self._codegen._tm, options)
        builder.getModulePassManager().run(module, builder)


class AsHelper(Compiler):
    library_class: type[_Unlinked] = _Helper

    def define_pipelines(self) -> Any:
        self.state.library = self.library_class(self.state.targetctx.codegen())
        self.state.library.enable_object_caching()
        (pipeline,) = super().define_pipelines()
        # Kernels have neither inner functions nor expressions of whole arrays.
        needless = InlineClosureLikes, NopythonRewrites
        pipeline.passes = [step for step in pipeline.passes if step[0] not in needless]
        return [pipeline]


class AsEntryPoint(AsHelper):
    library_class = _Whole
