"""Decorators that register your functions as plugins: your own teacher, loss and so on.

A config names a plugin by its function's name. The function's keyword-only arguments are config
keys, which can be swept. Once their file is imported, plugins work in `Instance.draw` and `train`;
a sweep finds them in the files under `plugins:`. Each decorator returns what it is given, and takes
`version=`.
"""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Protocol, TypeVar, overload

from qsweep._util.errors import QsweepError
from qsweep._util.settings_validation import to_choice
from qsweep.engines.recording_settings import NAMES, Recording
from qsweep.engines.settings import ENGINES, LOSSES, Training
from qsweep.model import model_settings
from qsweep.model.sensing import OPERATORS, SPELLINGS
from qsweep.plugins.config_keys import keys_of
from qsweep.plugins.plugin_registry import (
    PLUGINS,
    SENSING_OPTIONS,
    SHARED,
    SLOTS,
    Plugin,
    options_of,
)

__all__ = ["estimator", "init", "inputs", "loss", "observable", "optimiser", "sensing", "teacher"]
T = TypeVar("T", bound=Callable[..., object])

# The built-in values of each setting. No plugin may have one of these names.
_BUILT_IN_NAMES = {
    "teacher": model_settings.TEACHERS,
    "inputs": model_settings.DISTRIBUTIONS,
    "init": model_settings.INITS,
    "sensing": (*OPERATORS, *SPELLINGS),
    "loss": (*LOSSES, "normalized"),
    "engine": ENGINES,
    "record": (*NAMES, "hessian-overlap"),
}
# qsweep's own config keys. No plugin may use one as the name of a key.
_RESERVED_KEYS = {
    *model_settings.Ensemble.model_fields,
    *model_settings.Draw.model_fields,
    *Training.model_fields,
    *Recording.model_fields,
    "device",
} - {"field", "weight_decay_times_n"}  # these came later, and give way to a plugin's key
# The methods that a sensing class must have, with their parameters.
_SENSING = {"draw": "rng, n, d", "measure": "samples, matrix", "adjoint": "samples, values"}


def _defining_place() -> tuple[str | None, str]:
    """Return the file whose top-level code is defining a plugin, and "file, line N" for messages.

    The file is None for the main script or a notebook's cell, which jobs cannot import.
    """
    frame = inspect.currentframe()
    while frame and frame.f_back and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    assert frame is not None
    file, importable = frame.f_code.co_filename, frame.f_globals.get("__name__") != "__main__"
    return file if importable else None, f"{file}, line {frame.f_lineno}"


def _check_call(name: str, function: object, parameters: str) -> None:
    """Raise an error unless a function takes exactly `parameters`, and then only keyword-only ones.

    `parameters` is a comma-separated list, and `name` names the function in the error.
    """
    try:
        signature = inspect.signature(function)  # type: ignore[arg-type]
        named = {k: None for k, p in signature.parameters.items() if p.kind == p.KEYWORD_ONLY}
        bound = signature.bind(*parameters.split(", "), **named)
    except TypeError:
        raise QsweepError(f"{name} must take ({parameters}), and its keys after a *") from None
    for key, parameter in signature.parameters.items():
        if key not in bound.arguments and parameter.kind == parameter.POSITIONAL_OR_KEYWORD:
            raise QsweepError(f"{name}: to make {key} a key, put a * before it")


def _checked(kind: str, target: T, parameters: str) -> T:
    """Check the signature of a plugin's function, or those of a sensing class, and return it.

    A sensing class with annotated fields and no `__init__` is made a dataclass.
    """
    if kind != "sensing":
        _check_call(target.__name__, target, parameters)
        return target
    if not inspect.isclass(target):
        raise QsweepError(f"a sensing is a class, with the methods {', '.join(_SENSING)}")
    needs_init = inspect.get_annotations(target) and "__init__" not in vars(target)
    sensing = dataclasses.dataclass(target) if needs_init else target
    options = options_of(sensing, inspect.signature(sensing).parameters)
    for pair in ({"link", "link_adjoint"}, {"measure_weights", "adjoint_weights"}):
        if len(missing := pair.difference(options)) == 1:
            raise QsweepError(
                f"{_defining_place()[1]}: {target.__name__} has {min(pair - missing)}, so it needs "
                f"{min(missing)}(self, {SENSING_OPTIONS[min(missing)]}) too"
            )
    # `population_loss` may have further arguments with defaults. The trial calls it.
    checked = _SENSING | {k: SENSING_OPTIONS[k] for k in options if k != "population_loss"}
    for method, wanted in checked.items():
        function = getattr(target, method, None)
        # A static method or a class method does not take `self`.
        is_bound = isinstance(inspect.getattr_static(target, method, 0), staticmethod | classmethod)
        _check_call(f"{target.__name__}.{method}", function, "self, " * (not is_bound) + wanted)
    return sensing  # type: ignore[return-value]


def _register(kind: str, target: T, parameters: str, version: object) -> T:
    """Check a function or class, add it to the registry as a plugin of this kind, and return it.

    It replaces any earlier plugin of the same name for the same setting. `parameters` lists the
    positional parameters that it must take, and `version` is the user's version text, or None.
    """
    name = getattr(target, "__name__", "")
    if not (callable(target) and name.isidentifier()):
        raise QsweepError(f"define.{kind} takes a function or class that has a name")
    slot, config_name = next(slot for slot in SLOTS if kind in SLOTS[slot]), str(to_choice(name))
    if config_name in _BUILT_IN_NAMES[slot]:
        raise QsweepError(
            f"qsweep has its own {slot} called {config_name}; give yours another name"
        )
    keys = keys_of(_checked(kind, target, parameters))
    if taken := keys.keys() & _RESERVED_KEYS.difference(SHARED if slot == "engine" else ()):
        raise QsweepError(f"{name}: {min(taken)} is a key of qsweep's own; rename that argument")
    if kind == "estimator" and keys.keys() & {"learning_rate", "momentum"}:
        raise QsweepError(f"{name}: an estimator has no learning_rate or momentum; rename it")
    label = None if version is None else f"version {version}"
    file, place = _defining_place()
    if kind != "sensing" and (code := getattr(inspect.unwrap(target), "__code__", None)):
        place = f"{code.co_filename}, line {code.co_firstlineno}"
    replaced = getattr(PLUGINS.pop((slot, config_name), None), "file", None)
    PLUGINS[slot, config_name] = Plugin(kind, name, target, keys, file, place, label, replaced)
    return target


class Decorator(Protocol):
    """The type of a `define` decorator, which is used either bare or with `version=`."""

    @overload
    def __call__(self, plugin: T, /) -> T: ...

    @overload
    def __call__(self, *, version: str | None = None) -> Callable[[T], T]: ...


def _decorator(kind: str, parameters: str, meaning: str) -> Decorator:
    """Return the public decorator for one kind of plugin, with `meaning` as its docstring's start.

    `parameters` lists the positional parameters that such a plugin must take.
    """

    def decorate(plugin: T | None = None, /, *, version: str | None = None) -> object:
        if plugin is None:
            return lambda later: _register(kind, later, parameters, version)
        return _register(kind, plugin, parameters, version)

    decorate.__name__ = decorate.__qualname__ = kind
    decorate.__doc__ = f"""{inspect.cleandoc(meaning)}

Args:
    plugin: The {"class" if kind == "sensing" else f"function, of `({parameters}, *, keys)`"}.
    version: A text that identifies this version of the plugin: stored runs are reused until it
        changes. If None, qsweep compares the plugin's code, the files it reads and its results.
"""
    return decorate  # type: ignore[return-value]


teacher = _decorator(
    "teacher",
    "rng, d, m_star",
    "Register a function as a value of `teacher`. It returns A*: d × d, positive semidefinite.",
)
inputs = _decorator(
    "inputs",
    "rng, n, d",
    "Register a function as a value of `inputs`. It returns a whole data set, as n × d numbers.",
)
init = _decorator(
    "init",
    "rng, instance, m",
    """Register a function as a value of `init`.

    It returns the student's initial hidden units w as m × d numbers, with A(0) = (1/m) Σ wwᵀ.
    """,
)
loss = _decorator(
    "loss",
    "predictions, labels",
    """Register a function as a value of `loss`.

    It returns the loss ℓ and ∂ℓ/∂prediction for each sample. The built-in square loss is r²/2,
    for the residual r. If a sample has many outputs, ℓ is one number for each sample, or has the
    labels' shape and is summed.
    """,
)
optimiser = _decorator(
    "optimiser",
    "weights, gradient, state, rng",
    """Register a function that takes one training step as a value of `engine`.

    It returns the next weights W, which are m × d with A = WᵀW.
    `weights - learning_rate * gradient` is a step of descent. `state` is a dict of arrays and
    numbers, empty at first and kept in checkpoints. It may ask for `learning_rate`, `momentum`
    and `weight_decay` as keys.
    """,
)
estimator = _decorator(
    "estimator",
    "instance",
    "Register a function as a value of `engine`. It returns a symmetric d × d student.",
)
observable = _decorator(
    "observable",
    "student, instance",
    "Register a function as a value of `record`. It returns a number or a 1-D array.",
)
sensing = _decorator(
    "sensing",
    "",
    """Register a class as a value of `sensing`. Its dataclass fields are its config keys.

    Each sample stands for a symmetric matrix M, and measures a matrix A as tr(M·A).
    `draw(rng, n, d)` returns an array with a row for each sample. `measure(samples, matrix)`
    returns tr(M·matrix) for each, and `adjoint(samples, values)` returns Σ value·M.
    `measure` may also return an array for each sample. These methods are optional:
    `population_loss(difference)` is ½·E tr(M·difference)². `link(scores)` turns the measurements
    into outputs, and `link_adjoint(scores, values)` multiplies by its Jacobian.
    `measure_weights(samples, weights)` and `adjoint_weights(samples, values, weights)` do the
    work with no d × d matrix. `visible(matrix)` is the part of a matrix that the samples see.
    """,
)
