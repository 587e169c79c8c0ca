"""Decorators that make your own functions ingredients of a run.

A piece goes by its function's name. Its keyword-only arguments are config keys, which can be
swept. After `import`, pieces work in `Instance.draw` and `train`; a sweep finds them in the files
under `plugins:`. Each decorator returns what it is given, and takes `version=`.
"""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Protocol, TypeVar, overload

from qsweep._util.errors import QsweepError
from qsweep._util.validation import to_choice
from qsweep.engines.recording import NAMES, Recording
from qsweep.engines.settings import ENGINES, LOSSES, Training
from qsweep.model import model_settings
from qsweep.model.sensing import OPERATORS, SPELLINGS
from qsweep.plugins.config_keys import keys_of
from qsweep.plugins.plugin_registry import PLUGINS, SHARED, SLOTS, Plugin

__all__ = ["estimator", "init", "inputs", "loss", "observable", "optimiser", "sensing", "teacher"]
T = TypeVar("T", bound=Callable[..., object])

_OURS = {
    "teacher": model_settings.TEACHERS,
    "inputs": model_settings.DISTRIBUTIONS,
    "init": model_settings.INITS,
    "sensing": (*OPERATORS, *SPELLINGS),
    "loss": (*LOSSES, "normalized"),
    "engine": ENGINES,
    "record": (*NAMES, "hessian-overlap"),
}
_TAKEN = {
    *model_settings.Ensemble.model_fields,
    *model_settings.Draw.model_fields,
    *Training.model_fields,
    *Recording.model_fields,
    "device",
}
_SENSING = {"draw": "rng, n, d", "measure": "samples, matrix", "adjoint": "samples, values"}


def _defining_place() -> tuple[str | None, str]:
    """The file whose top level is being run, if it can be imported, and its line for messages."""
    frame = inspect.currentframe()
    while frame and frame.f_back and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    assert frame is not None
    file, importable = frame.f_code.co_filename, frame.f_globals.get("__name__") != "__main__"
    return file if importable else None, f"{file}, line {frame.f_lineno}"


def _check_call(name: str, function: object, parameters: str) -> None:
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
    if kind != "sensing":
        _check_call(target.__name__, target, parameters)
        return target
    if not inspect.isclass(target):
        raise QsweepError(f"a sensing is a class, with the methods {', '.join(_SENSING)}")
    for method, own in _SENSING.items():
        _check_call(f"{target.__name__}.{method}", getattr(target, method, None), f"self, {own}")
    plain = inspect.get_annotations(target) and "__init__" not in vars(target)
    return dataclasses.dataclass(target) if plain else target  # type: ignore[return-value]


def _register(kind: str, target: T, parameters: str, version: object) -> T:
    name = getattr(target, "__name__", "")
    if not (callable(target) and name.isidentifier()):
        raise QsweepError(f"define.{kind} takes a function or class that has a name")
    slot, spelt = next(slot for slot in SLOTS if kind in SLOTS[slot]), str(to_choice(name))
    if spelt in _OURS[slot]:
        raise QsweepError(f"qsweep has its own {slot} called {spelt}; give yours another name")
    keys = keys_of(_checked(kind, target, parameters))
    if taken := keys.keys() & _TAKEN.difference(SHARED if slot == "engine" else ()):
        raise QsweepError(f"{name}: {min(taken)} is a key of qsweep's own; rename that argument")
    if kind == "estimator" and keys.keys() & {"learning_rate", "momentum"}:
        raise QsweepError(f"{name}: an estimator has no learning_rate or momentum; rename it")
    label = None if version is None else f"version {version}"
    file, place = _defining_place()
    if kind != "sensing" and (own := getattr(inspect.unwrap(target), "__code__", None)):
        place = f"{own.co_filename}, line {own.co_firstlineno}"
    replaced = getattr(PLUGINS.pop((slot, spelt), None), "file", None)
    PLUGINS[slot, spelt] = Plugin(kind, name, target, keys, file, place, label, replaced)
    return target


class Decorator(Protocol):
    @overload
    def __call__(self, plugin: T, /) -> T: ...

    @overload
    def __call__(self, *, version: str | None = None) -> Callable[[T], T]: ...


def _decorator(kind: str, parameters: str, meaning: str) -> Decorator:
    def decorate(plugin: T | None = None, /, *, version: str | None = None) -> object:
        if plugin is None:
            return lambda later: _register(kind, later, parameters, version)
        return _register(kind, plugin, parameters, version)

    decorate.__name__ = decorate.__qualname__ = kind
    decorate.__doc__ = f"""{inspect.cleandoc(meaning)}

Args:
    plugin: The {"class" if kind == "sensing" else f"function, of ({parameters}, *, keys)"}.
    version: A text that stands for the piece in a run's identity. Default None: qsweep looks at
        its code, at the files that it reads and at what it returns.
"""
    return decorate  # type: ignore[return-value]


teacher = _decorator(
    "teacher",
    "rng, d, m_star",
    "A value of `teacher`. It returns A*: d × d, positive semidefinite.",
)
inputs = _decorator(
    "inputs", "rng, n, d", "A value of `inputs`. It returns a whole data set, as n × d numbers."
)
init = _decorator(
    "init",
    "rng, instance, m",
    "A value of `init`. It returns m × d hidden units, with A(0) = (1/m) Σ wwᵀ.",
)
loss = _decorator(
    "loss",
    "predictions, labels",
    "A value of `loss`. It returns ℓ and ∂ℓ/∂prediction for each sample. The square loss is r²/2.",
)
optimiser = _decorator(
    "optimiser",
    "weights, gradient, state, rng",
    """A value of `engine`. It returns the next weights W, which are m × d with A = WᵀW.

    `weights - learning_rate * gradient` is a step of descent. `state` is a dict of arrays and
    numbers, empty at first and kept in checkpoints. It may ask for `learning_rate`, `momentum`
    and `weight_decay` as keys.
    """,
)
estimator = _decorator(
    "estimator", "instance", "A value of `engine`. It returns a symmetric d × d student."
)
observable = _decorator(
    "observable", "student, instance", "A value of `record`. It returns a number or a 1-D array."
)
sensing = _decorator(
    "sensing",
    "",
    """A value of `sensing`: a class, whose dataclass fields are its keys.

    `draw(rng, n, d)` returns an array with a row for each sample. `measure(samples, matrix)`
    returns tr(M·matrix) for each, and `adjoint(samples, values)` returns Σ value·M.
    `population_loss(difference)` is optional: ½·E tr(M·difference)².
    """,
)
