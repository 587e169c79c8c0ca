"""All of the package's uses of numba's private API. No other file imports from `numba.core`.

They save and restore compiled code, and make numba optimise an entry point once, together with its
helpers.

pyproject.toml pins numba and llvmlite to the minor versions with which this file was tested. If
numba renamed a method, an override of it would be silently ignored. So each private name is
checked, and a missing one raises a clear error.
"""

import graphlib
import pickle
from collections.abc import Callable
from types import SimpleNamespace
from typing import TypeVar

import numba
from llvmlite.binding import Linkage, ModuleRef, create_pass_builder, create_pipeline_tuning_options
from numba import types

from qsweep._util.private_api_checks import library_changed, require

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

# Names for the modules that extend numba. `numba.extending` passes objects of these kinds to its
# callbacks, but does not export them.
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
    """Raise a clear error unless numba's object `owner` has all of these attributes."""
    for name in names:
        require("numba", owner, name)


def _overrides(base: type) -> Callable[[Method], Method]:
    """Return a decorator that checks that numba's class `base` has the method being overridden."""

    def checked(method: Method) -> Method:
        _require(base, method.__name__)
        return method

    return checked


_require(CompileResult, "_reduce", "_rebuild")
_require(Dispatcher, "add_overload", "get_call_template")
_require(JITCodeLibrary, "_ensure_finalized", "_finalized", "codegen", "has_dynamic_globals")


def cpu_features() -> str:
    """Return the CPU features for which numba compiles, as in "+avx2,+fma,-avx512f"."""
    features = numba.config.CPU_FEATURES
    return str(get_host_cpu_features() if features is None else features)


def ignore_constants(function: Dispatcher) -> None:
    """Make numba compile `function` for the types of its arguments, and not for constant values.

    Otherwise numba compiles it again for each literal that a caller passes. Nothing is lost, since
    LLVM propagates constants by itself.
    """
    call_template, unliteral = function.get_call_template, types.unliteral
    function.get_call_template = lambda args, named: call_template(
        tuple(map(unliteral, args)), {name: unliteral(kind) for name, kind in named.items()}
    )


def dump(function: Dispatcher) -> bytes | None:
    """Return the serialised machine code of a `function` that is compiled for one signature.

    Return None if the code holds addresses that are valid only in this process. numba's own cache
    is not used, because it has no checksum, and notices changes neither in numba's settings nor in
    a helper's source file.
    """
    (result,) = function.overloads.values()
    return None if result.library.has_dynamic_globals else serialize.dumps(result._reduce())


def restore(function: Dispatcher, code: bytes) -> None:
    """Load into `function` the machine code that `dump` returned, so that it need not compile."""
    function.targetctx.refresh()
    function.add_overload(CompileResult._rebuild(function.targetctx, *pickle.loads(code)))


class _UnlinkedLibrary(JITCodeLibrary):
    """A numba code library that records the libraries it calls, without linking them in.

    By default, numba links and optimises each function with everything that it calls, and emits
    machine code for the whole. A function deep in the call graph is then compiled again at every
    level above it. Python never calls a helper, so here helpers are only translated to LLVM IR, and
    their entry point is linked and optimised once.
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


class _HelperLibrary(_UnlinkedLibrary):
    """The code library of a helper, which holds unoptimised LLVM IR and emits no machine code."""

    # numba gives each function's machine code an environment object, and a helper has no such code.
    codegen = SimpleNamespace(set_env=lambda *_: None)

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


class _EntryPointLibrary(_UnlinkedLibrary):
    """The code library of an entry point, which is linked with all of its helpers and optimised."""

    @_overrides(JITCodeLibrary)
    def finalize(self) -> None:
        """Link in every library that the entry point calls, directly or not, and compile it all."""
        calls, waiting = {}, [self]
        while waiting:
            if (library := waiting.pop()) not in calls:
                calls[library] = getattr(library, "called", [])
                waiting += calls[library]
        # Link callers before callees, because the linker skips functions that nothing calls yet.
        for library in list(graphlib.TopologicalSorter(calls).static_order())[-2::-1]:
            JITCodeLibrary.add_linking_library(self, library)
        super().finalize()

    @_overrides(JITCodeLibrary)
    def _optimize_final_module(self) -> None:
        """Optimise the linked module in one round of LLVM's passes, where numba would take three.

        Loops are vectorised but not interleaved, since they are too short to gain by it.
        """
        module = self._final_module
        for function in module.functions:
            if function.linkage == Linkage.linkonce_odr and not function.is_declaration:
                function.linkage = Linkage.internal
        options = create_pipeline_tuning_options(speed_level=2)
        options.loop_vectorization, options.loop_interleaving = True, False
        builder = create_pass_builder(self.machine, options)
        builder.getModulePassManager().run(module, builder)


class _HelperCompiler(Compiler):
    """numba's compiler pipeline for a helper, with our code library, minus two unused passes."""

    library_class: type[_UnlinkedLibrary] = _HelperLibrary

    @_overrides(Compiler)
    def define_pipelines(self) -> list[PassManager]:
        _require(self.state, "library")
        self.state.library = self.library_class(self.state.targetctx.codegen())
        (pipeline,) = super().define_pipelines()
        # These passes handle inner functions and whole-array expressions, which kernels never use.
        needless = InlineClosureLikes, NopythonRewrites
        pipeline.passes = [step for step in pipeline.passes if step[0] not in needless]
        return [pipeline]


class _EntryPointCompiler(_HelperCompiler):
    """numba's compiler pipeline for an entry point, which links and optimises its helpers too."""

    library_class = _EntryPointLibrary


# Options for `numba.njit`. Without numba's runtime (_nrt), a kernel cannot allocate arrays. These
# private options need no check of ours, because numba refuses an option that it does not know.
_BARE = {"_nrt": False, "no_cfunc_wrapper": True}
AS_HELPER = {**_BARE, "no_cpython_wrapper": True, "pipeline_class": _HelperCompiler}
AS_ENTRY_POINT = {**_BARE, "pipeline_class": _EntryPointCompiler}
