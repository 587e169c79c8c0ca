"""How kernels are compiled and cached.

numba checks only a cached function's own file, and concurrent first compiles with different
argument types can corrupt its index. So only entry points are cached, each with one explicit
signature, in a folder named after that signature, all the kernel sources, the compiler and the CPU.
"""

import gc
import hashlib
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numba.extending
from numba.core.caching import UserProvidedCacheLocator
from numba.core.compiler_lock import global_compiler_lock

from qsweep.engines.native import cache
from qsweep.engines.native.linking import AsEntryPoint, AsHelper
from qsweep.errors import QsweepError

if numba.config.DISABLE_JIT:
    raise QsweepError("NUMBA_DISABLE_JIT is set, but the kernels only run compiled; unset it")

F = TypeVar("F", bound=Callable[..., Any])

# Without the runtime (_nrt) a kernel cannot allocate. Full fastmath would drop the NaN checks
# that detect divergence, so only reordered sums and fused multiply-adds are allowed.
_OPTIONS = {"_nrt": False, "error_model": "numpy", "fastmath": {"reassoc", "contract"}}
_PRIVATE = {
    **_OPTIONS,
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
    "pipeline_class": AsHelper,
}


def cpu_features() -> str:
    """Those that numba compiles for."""
    features = numba.config.CPU_FEATURES
    return str(numba.core.codegen.get_host_cpu_features() if features is None else features)


def _private(function: F, inlined: bool) -> F:
    compiled = numba.njit(forceinline=inlined, **_PRIVATE)(function)
    typing, plain = compiled.get_call_template, numba.types.unliteral
    # Or it is compiled again for each constant that it is given. LLVM finds those by itself.
    compiled.get_call_template = lambda args, named: typing(
        tuple(map(plain, args)), {name: plain(kind) for name, kind in named.items()}
    )
    return cast(F, compiled)


def helper(function: F) -> F:
    """Compile a function that only kernels call."""
    return _private(function, inlined=False)


def inline(function: F) -> F:
    """A helper that is merged into its callers, so that their constants reach its loops."""
    return _private(function, inlined=True)


def shared(function: F) -> F:
    """A helper that Python may call too, uncompiled."""
    return cast(F, numba.extending.register_jitable(**_PRIVATE)(function))


def operation(default: F) -> F:
    """Make a call in a kernel go to its first argument's compiled method of the same name.

    That argument is a NamedTuple. If its class has no such method, `default` is compiled.
    """
    fallback = helper(default)

    def choose(owner: Any, *others: Any) -> Callable[..., Any]:
        method = getattr(owner.instance_class, default.__name__, fallback)
        return lambda owner, *others: method(owner, *others)

    options = {"forceinline": True, **_PRIVATE}
    numba.extending.overload(default, jit_options=options, strict=False)(choose)
    return default


class _Anywhere(UserProvidedCacheLocator):
    """The folder's name vouches for the sources, so their path and their dates do not matter."""

    @classmethod
    def get_suitable_cache_subpath(cls, _: str) -> str:
        return ""

    def get_source_stamp(self) -> int:
        return 0


@global_compiler_lock  # it changes settings of the whole process for a while
def entry_point(function: F, *arguments: Any) -> F:
    """Compile `function` for Python to call with arguments of these numba types."""
    options = {"nogil": True, "no_cfunc_wrapper": True, "pipeline_class": AsEntryPoint, **_OPTIONS}
    build = numba.njit(arguments, cache=True, **options)
    variant = hashlib.sha256(f"{arguments} {numba.config.CPU_NAME} {cpu_features()}".encode())
    # An operator's class holds code too, and may be from outside the package.
    owners = [function, *(owner for kind in arguments for owner in getattr(kind, "classes", []))]
    for source in dict.fromkeys(map(inspect.getfile, owners)):
        variant.update(Path(source).read_bytes())
    directory, config = cache.directory() / variant.hexdigest()[:16], numba.config
    users = config.CACHE_DIR, config.CACHE_LOCATOR_CLASSES
    config.CACHE_DIR, config.CACHE_LOCATOR_CLASSES = str(directory), f"{__name__}._Anywhere"
    collecting = gc.get_threshold()
    gc.set_threshold(1_000_000)  # the compiler makes many objects, and keeps most
    try:
        return cast(F, build(function))
    except numba.core.errors.NumbaError:
        raise
    except Exception:
        # A damaged cache fails in whatever way unpickling does, and a full disk on saving.
        for path in directory.glob(f"*.{function.__name__}-*"):
            path.unlink(missing_ok=True)
        return cast(F, numba.njit(arguments, **options)(function))
    finally:
        config.CACHE_DIR, config.CACHE_LOCATOR_CLASSES = users
        gc.set_threshold(*collecting)


class Kernel:
    """A function for Python to call, compiled for each kind of arguments when first given them.

    They are numbers, or a `Reference` where the function says NamedTuple.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self.compiled: dict[tuple[Any, ...], Callable[..., int]] = {}

    def __call__(self, *arguments: Any) -> int:
        key = tuple(getattr(argument, "_numba_type_", type(argument)) for argument in arguments)
        if key not in self.compiled:
            self.compiled[key] = entry_point(self._function, *map(numba.typeof, arguments))
        return self.compiled[key](*arguments)
