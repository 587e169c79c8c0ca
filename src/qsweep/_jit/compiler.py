"""The decorators that declare compiled functions, and the code that compiles and caches them.

`Kernel` declares an entry point, which Python calls. `helper`, `inline`, `shared` and `operation`
declare functions that compiled code calls.

Only entry points are cached, each for one explicit signature. The cache's key covers everything
that the machine code depends on: the sources, the compiler, its settings and the CPU.
"""

import gc
import hashlib
import inspect
import re
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar, cast

import numba
import numba.extending
from numba import types

from qsweep._jit import kernel_cache, numba_internals
from qsweep._jit.numba_internals import cpu_features
from qsweep._util.errors import QsweepError

if numba.config.DISABLE_JIT:
    raise QsweepError("NUMBA_DISABLE_JIT is set, but the kernels only run compiled; unset it")

F = TypeVar("F", bound=Callable[..., object])

# Full fastmath would let the compiler drop checks for NaN, so only reordered sums and fused
# multiply-adds are allowed. Debug information is off, even under NUMBA_DEBUGINFO, because numba
# cannot describe a tile or a reference in it.
_OPTIONS = {"error_model": "numpy", "fastmath": {"reassoc", "contract"}, "debug": False}
_HELPER = {**_OPTIONS, **numba_internals.AS_HELPER}
_ENTRY_POINT = {**_OPTIONS, **numba_internals.AS_ENTRY_POINT, "nogil": True}
# The names of numba's settings that do not affect the compiled code. They are left out of the key,
# so that machines that differ in them can share a cache.
_HARMLESS = re.compile("CACHE|CUDA|GDB|THREAD")
_compiling = threading.Lock()


def _compile_helper(function: F, inlined: bool) -> F:
    """Wrap `function` for compiled callers only. If `inlined`, it is always inlined into them."""
    compiled = numba.njit(forceinline=inlined, **_HELPER)(function)
    numba_internals.ignore_constants(compiled)
    return cast(F, compiled)


def helper(function: F) -> F:
    """Declare a compiled function that only compiled code may call. It cannot allocate arrays."""
    return _compile_helper(function, inlined=False)


def inline(function: F) -> F:
    """Declare a helper that is inlined into its callers, so their constants reach its loops."""
    return _compile_helper(function, inlined=True)


def shared(function: F) -> F:
    """Declare a function that compiled code calls as a helper, and Python calls uncompiled."""
    return cast(F, numba.extending.register_jitable(**_HELPER)(function))


def operation(default: F) -> F:
    """Declare a function whose calls in compiled code dispatch on the class of the first argument.

    That argument is a NamedTuple, and the call goes to its compiled method of the same name. If its
    class has no such method, the decorated function `default` is compiled and called instead.
    """
    fallback = helper(default)

    def choose(owner: types.Type, *others: types.Type) -> Callable[..., object]:
        method = getattr(owner.instance_class, default.__name__, fallback)
        return lambda owner, *others: method(owner, *others)

    options = {"forceinline": True, **_HELPER}
    numba.extending.overload(default, jit_options=options, strict=False)(choose)
    return default


def _settings() -> str:
    """Return, as text, those of numba's current settings that can affect compiled code.

    They are first reloaded from the environment and .numba_config.yaml, as a compilation would do.
    """
    numba.config.reload_config()
    names = [name for name in dir(numba.config) if name.isupper() and not _HARMLESS.search(name)]
    return repr({name: getattr(numba.config, name) for name in names})


# Every state of the settings that this process has seen. All of them enter the key, because a
# process that changes its settings keeps the helpers that it compiled under the earlier ones.
_settings_seen = {_settings()}


def _key(function: Callable[..., object], arguments: tuple[types.Type, ...]) -> str:
    """Return the cache key of `function` when it is compiled for these types of `arguments`.

    The key is the function's name and a hash. The hash covers its source file, its closure, the
    types and the source files of their classes, the CPU's features and numba's settings. The name
    of the cache's folder covers the other sources and the compiler's version.
    """
    _settings_seen.add(_settings())
    location = function.__module__, function.__qualname__, function.__code__.co_firstlineno
    closure = inspect.getclosurevars(function).nonlocals
    facts = location, closure, arguments, cpu_features(), sorted(_settings_seen)
    digest = hashlib.sha256(repr(facts).encode())
    # The classes of the arguments may have compiled methods, so their files count too.
    owners = [function, *(owner for kind in arguments for owner in getattr(kind, "classes", []))]
    for source in dict.fromkeys(map(inspect.getfile, owners)):
        digest.update(Path(source).read_bytes())
    return f"{function.__name__}-{digest.hexdigest()[:16]}"


def entry_point(
    function: Callable[..., object], *arguments: types.Type
) -> numba_internals.Dispatcher:
    """Return `function` compiled for Python to call with `arguments` of these numba types.

    The code is loaded from the cache if it is there, and is otherwise compiled and stored.
    """
    with _compiling:
        key, compiled = _key(function, arguments), numba.njit(**_ENTRY_POINT)(function)
        gc_thresholds = gc.get_threshold()
        # Collect garbage rarely, because the compiler makes many objects and keeps most of them.
        gc.set_threshold(1_000_000)
        try:
            if code := kernel_cache.read(key):
                numba_internals.restore(compiled, code)
            else:
                compiled.compile(arguments)
                if code := numba_internals.dump(compiled):
                    kernel_cache.write(key, code)
        finally:
            gc.set_threshold(*gc_thresholds)
    compiled.disable_compile()
    return compiled


class Kernel:
    """A decorator for a compiled function that Python calls.

    The function is compiled, or loaded from the cache, at the first call with each combination of
    argument types. Each argument is a number, or a `Reference` where the function's signature names
    a NamedTuple.
    """

    def __init__(self, function: Callable[..., object]) -> None:
        self._function = function
        self.compiled: dict[tuple[object, ...], Callable[..., int]] = {}

    def __call__(self, *arguments: object) -> int:
        key = tuple([getattr(argument, "kind", type(argument)) for argument in arguments])
        if key not in self.compiled:
            self.compiled[key] = entry_point(self._function, *map(numba.typeof, arguments))
        return self.compiled[key](*arguments)
