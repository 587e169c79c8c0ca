"""How kernels are declared, compiled and cached.

Only entry points are cached, each with one explicit signature, under a key of all that their code
depends on: the sources, the compiler, its settings and the CPU.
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

# Full fastmath would drop the NaN checks that detect divergence, so only reordered sums and fused
# multiply-adds are allowed. NUMBA_DEBUGINFO cannot describe a tile or a reference.
_OPTIONS = {"error_model": "numpy", "fastmath": {"reassoc", "contract"}, "debug": False}
_HELPER = {**_OPTIONS, **numba_internals.AS_HELPER}
_ENTRY_POINT = {**_OPTIONS, **numba_internals.AS_ENTRY_POINT, "nogil": True}
# Settings of numba that change no code, and may differ between machines that share a cache.
_HARMLESS = re.compile("CACHE|CUDA|GDB|THREAD")
_compiling = threading.Lock()


def _private(function: F, inlined: bool) -> F:
    compiled = numba.njit(forceinline=inlined, **_HELPER)(function)
    numba_internals.ignore_constants(compiled)
    return cast(F, compiled)


def helper(function: F) -> F:
    """Compile `function`, which only kernels may call. It can allocate no array."""
    return _private(function, inlined=False)


def inline(function: F) -> F:
    """A helper that is merged into its callers, so that their constants reach its loops."""
    return _private(function, inlined=True)


def shared(function: F) -> F:
    """A helper that Python may call too, uncompiled."""
    return cast(F, numba.extending.register_jitable(**_HELPER)(function))


def operation(default: F) -> F:
    """Make a call in a kernel go to its first argument's compiled method of the same name.

    That argument is a NamedTuple. If its class has no such method, `default` is compiled.
    """
    fallback = helper(default)

    def choose(owner: types.Type, *others: types.Type) -> Callable[..., object]:
        method = getattr(owner.instance_class, default.__name__, fallback)
        return lambda owner, *others: method(owner, *others)

    options = {"forceinline": True, **_HELPER}
    numba.extending.overload(default, jit_options=options, strict=False)(choose)
    return default


def _settings() -> str:
    """numba's, from the environment and from .numba_config.yaml, as a compile would find them."""
    numba.config.reload_config()
    names = [name for name in dir(numba.config) if name.isupper() and not _HARMLESS.search(name)]
    return repr({name: getattr(numba.config, name) for name in names})


# A process may change its settings, and keeps the helpers that it compiled under earlier ones.
_settings_seen = {_settings()}


def _key(function: Callable[..., object], arguments: tuple[types.Type, ...]) -> str:
    """What the code depends on, apart from what names the cache's folder."""
    _settings_seen.add(_settings())
    place = function.__module__, function.__qualname__, function.__code__.co_firstlineno
    enclosed = inspect.getclosurevars(function).nonlocals
    facts = place, enclosed, arguments, cpu_features(), sorted(_settings_seen)
    digest = hashlib.sha256(repr(facts).encode())
    # The classes among the arguments hold compiled methods too.
    owners = [function, *(owner for kind in arguments for owner in getattr(kind, "classes", []))]
    for source in dict.fromkeys(map(inspect.getfile, owners)):
        digest.update(Path(source).read_bytes())
    return f"{function.__name__}-{digest.hexdigest()[:16]}"


def entry_point(
    function: Callable[..., object], *arguments: types.Type
) -> numba_internals.Dispatcher:
    """Compile `function` for Python to call with arguments of these numba types."""
    with _compiling:
        key, compiled = _key(function, arguments), numba.njit(**_ENTRY_POINT)(function)
        collecting = gc.get_threshold()
        gc.set_threshold(1_000_000)  # the compiler makes many objects, and keeps most
        try:
            if code := kernel_cache.read(key):
                numba_internals.restore(compiled, code)
            else:
                compiled.compile(arguments)
                if code := numba_internals.dump(compiled):
                    kernel_cache.write(key, code)
        finally:
            gc.set_threshold(*collecting)
    compiled.disable_compile()
    return compiled


class Kernel:
    """A function for Python to call, compiled for each kind of arguments when first given them.

    They are numbers, or a `Reference` where the function says NamedTuple.
    """

    def __init__(self, function: Callable[..., object]) -> None:
        self._function = function
        self.compiled: dict[tuple[object, ...], Callable[..., int]] = {}

    def __call__(self, *arguments: object) -> int:
        key = tuple([getattr(argument, "kind", type(argument)) for argument in arguments])
        if key not in self.compiled:
            self.compiled[key] = entry_point(self._function, *map(numba.typeof, arguments))
        return self.compiled[key](*arguments)
