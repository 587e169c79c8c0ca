"""Every reach into numba's private parts. No other file imports from `numba.core`.

pyproject.toml holds numba and llvmlite to the minor versions that this was tested with. An
override of a method that numba has renamed would be ignored in silence, so each is checked.
"""

import graphlib
import pickle
from collections.abc import Callable
from types import SimpleNamespace
from typing import TypeVar

import numba
from llvmlite.binding import Linkage, ModuleRef, create_pass_builder, create_pipeline_tuning_options
from numba import types

from qsweep._util.private_names import library_changed, require

try:
    from numba.core import cgutils, serialize
    from numba.core.base import BaseContext
    from numba.core.codegen import CodeLibrary, CPUCodegen, JITCodeLibrary, get_host_cpu_features
    from numba.core.compiler import Compiler, CompileResult
    from numba.core.compiler_machinery import PassManager
    from numba.core.datamodel import DataModelManager
    from numba.core.dispatcher import Dispatcher
    from numba.core.pythonapi import _UnboxContext as UnboxContext
    from numba.core.typed_passes import NopythonRewrites
    from numba.core.typing import Context as TypingContext
    from numba.core.typing.templates import AttributeTemplate, Signature
    from numba.core.untyped_passes import InlineClosureLikes
except ImportError as error:
    raise library_changed("numba", f"has changed ({error})") from error

# For those who extend numba: `numba.extending` hands these over, but does not export them.
__all__ = [
    "AttributeTemplate",
    "BaseContext",
    "DataModelManager",
    "Dispatcher",
    "Signature",
    "TypingContext",
    "UnboxContext",
    "cgutils",
]

Method = TypeVar("Method", bound=Callable[..., object])


def _require(owner: object, *names: str) -> None:
    for name in names:
        require("numba", owner, name)


def _overrides(base: type) -> Callable[[Method], Method]:
    def checked(method: Method) -> Method:
        _require(base, method.__name__)
        return method

    return checked


_require(CompileResult, "_reduce", "_rebuild")
_require(Dispatcher, "add_overload", "get_call_template")
_require(JITCodeLibrary, "_ensure_finalized", "_finalized", "codegen", "has_dynamic_globals")


def cpu_features() -> str:
    """Those that numba compiles for."""
    features = numba.config.CPU_FEATURES
    return str(get_host_cpu_features() if features is None else features)


def ignore_constants(function: Dispatcher) -> None:
    """Or it is compiled again for each constant that it is given. LLVM finds those by itself."""
    typing, plain = function.get_call_template, types.unliteral
    function.get_call_template = lambda args, named: typing(
        tuple(map(plain, args)), {name: plain(kind) for name, kind in named.items()}
    )


def dump(function: Dispatcher) -> bytes | None:
    """The code of its one signature; None if that holds addresses of this process.

    numba's own cache has no checksum, and knows neither its settings nor a helper's file.
    """
    (result,) = function.overloads.values()
    return None if result.library.has_dynamic_globals else serialize.dumps(result._reduce())


def restore(function: Dispatcher, code: bytes) -> None:
    """Give it the code that `dump` returned."""
    function.targetctx.refresh()
    function.add_overload(CompileResult._rebuild(function.targetctx, *pickle.loads(code)))


class _Unlinked(JITCodeLibrary):
    """Code that is compiled no further than its callers need.

    numba links and optimises each function together with all that it calls, and emits machine code
    for the lot, so a leaf is compiled again at every level above it. Helpers are never called from
    Python. Here they are only translated, and their entry point is linked and optimised once.
    """

    def __init__(self, codegen: CPUCodegen) -> None:
        super().__init__(codegen, "kernel")
        _require(self, "_final_module")
        _require(codegen, "_tm")
        self.called: list[CodeLibrary] = []
        self.machine = codegen._tm
        self.enable_object_caching()

    @_overrides(JITCodeLibrary)
    def add_linking_library(self, library: CodeLibrary) -> None:
        self.called.append(library)

    @_overrides(JITCodeLibrary)
    def _optimize_functions(self, _: ModuleRef) -> None:
        pass


class _Helper(_Unlinked):
    codegen = SimpleNamespace(set_env=lambda *_: None)  # there is no code to give an environment

    @_overrides(JITCodeLibrary)
    def _optimize_final_module(self) -> None:
        pass

    @_overrides(JITCodeLibrary)
    def _finalize_final_module(self) -> None:
        self._finalized = True

    @_overrides(JITCodeLibrary)
    def get_pointer_to_function(self, _: str) -> int:
        self._ensure_finalized()
        return 0


class _Whole(_Unlinked):
    @_overrides(JITCodeLibrary)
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

    @_overrides(JITCodeLibrary)
    def _optimize_final_module(self) -> None:
        """In one round, where numba takes three. Loops are too short to gain by interleaving."""
        module = self._final_module
        for function in module.functions:
            if function.linkage == Linkage.linkonce_odr and not function.is_declaration:
                function.linkage = Linkage.internal
        options = create_pipeline_tuning_options(speed_level=2)
        options.loop_vectorization, options.loop_interleaving = True, False
        builder = create_pass_builder(self.machine, options)
        builder.getModulePassManager().run(module, builder)


class _AsHelper(Compiler):
    library_class: type[_Unlinked] = _Helper

    @_overrides(Compiler)
    def define_pipelines(self) -> list[PassManager]:
        _require(self.state, "library")
        self.state.library = self.library_class(self.state.targetctx.codegen())
        (pipeline,) = super().define_pipelines()
        # Kernels have neither inner functions nor expressions of whole arrays.
        needless = InlineClosureLikes, NopythonRewrites
        pipeline.passes = [step for step in pipeline.passes if step[0] not in needless]
        return [pipeline]


class _AsEntryPoint(_AsHelper):
    library_class = _Whole


# Without the runtime (_nrt) a kernel cannot allocate. numba refuses an unknown option.
_BARE = {"_nrt": False, "no_cfunc_wrapper": True}
AS_HELPER = {**_BARE, "no_cpython_wrapper": True, "pipeline_class": _AsHelper}
AS_ENTRY_POINT = {**_BARE, "pipeline_class": _AsEntryPoint}
