"""The pieces that are defined in this process, and what a run's settings hold of one."""

import contextlib
import functools
import reprlib
import traceback
import uuid
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from qsweep._util.errors import PluginError, QsweepError
from qsweep._util.validation import to_choice
from qsweep.plugins.config_keys import REQUIRED, Key, Value

# The kinds of piece that each setting can name.
SLOTS = {
    "teacher": ("teacher",),
    "inputs": ("inputs",),
    "init": ("init",),
    "sensing": ("sensing",),
    "loss": ("loss",),
    "engine": ("optimiser", "estimator"),
    "record": ("observable",),
}
# The kind under which stores of format 3 may hold an engine or a sensing that a user had added to
# qsweep's own tables. Such runs can be read, and no config can ask for them.
REGISTERED = "registered"
# Settings of ours that an optimiser or an estimator may ask for by name.
SHARED = ("learning_rate", "momentum", "weight_decay")
FAILURES = (Exception, SystemExit)  # of a piece, which may call sys.exit
_PACKAGE = str(Path(__file__).parents[1])


@dataclass(eq=False)
class Plugin:
    kind: str
    name: str
    target: Callable[..., Any]
    keys: dict[str, Key]
    file: str | None  # that defined it; None for a notebook's cell or the running script
    place: str  # where its definition stands, for messages
    version: str | None
    replaced: str | None  # the file of an earlier piece of this name
    # A digest of its text once it is loaded as a plugin. Until then, unique to this definition.
    code: str = field(default_factory=lambda: uuid.uuid4().hex)
    labels: set[str] = field(default_factory=set)  # of the stored versions that it was found to be
    checked: set[object] = field(default_factory=set)  # the arguments that passed its tests


PLUGINS: dict[tuple[str, str], Plugin] = {}  # by setting and name, as `to_choice` spells it


def where(error: BaseException, files: Container[str | None]) -> str | None:
    """The innermost line of these files that an error went through."""
    if isinstance(error, SyntaxError) and error.filename in files:
        return f"{error.filename}, line {error.lineno}"
    frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename in files]
    return f"{frames[-1].filename}, line {frames[-1].lineno}" if frames else None


@dataclass(frozen=True)
class PluginUse:
    """A piece with its arguments. It can be stored and read without the piece."""

    kind: str
    name: str
    code: str
    arguments: tuple[tuple[str, Value], ...] = ()
    traits: tuple[str, ...] = field(default=(), compare=False)  # what its readers must know of it
    bound: Plugin | None = field(default=None, compare=False, repr=False)

    def __str__(self) -> str:
        return self.name

    @classmethod
    def of(cls, plugin: Plugin, values: Mapping[str, object]) -> Self:
        """With those of `values` that are its keys, and else their defaults."""
        arguments = []
        for name, key in sorted(plugin.keys.items()):
            if name not in values and key.default is REQUIRED and name not in SHARED:
                raise QsweepError(f"{name} is required by {plugin.name} ({plugin.place})")
            try:
                if name not in SHARED:
                    default: Any = key.default
                    arguments.append((name, key.parse(values[name]) if name in values else default))
            except ValueError as error:
                raise QsweepError(f"{name}: {error} (got {reprlib.repr(values[name])})") from None
        traits = [name for name in SHARED if name in plugin.keys]
        traits += ["population_loss"] * hasattr(plugin.target, "population_loss")
        return cls(plugin.kind, plugin.name, plugin.code, tuple(arguments), tuple(traits), plugin)

    def identity(self) -> list[object]:
        return [self.kind, self.name, self.code, dict(self.arguments)]

    def to_dict(self) -> dict[str, object]:
        own = {"arguments": dict(self.arguments), "traits": list(self.traits)}
        return {"kind": self.kind, "name": self.name, "code": self.code, **own}

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> Self:
        arguments = tuple(map(as_tuples, saved["arguments"].items()))
        return cls(saved["kind"], saved["name"], saved["code"], arguments, tuple(saved["traits"]))

    def loaded(self) -> Plugin | None:
        """The piece, if this process has that very code."""
        named = (p for p in PLUGINS.values() if (p.kind, p.name) == (self.kind, self.name))
        return self.bound or next((p for p in named if self.code in (p.code, *p.labels)), None)

    @functools.cached_property
    def plugin(self) -> Plugin:
        if (plugin := self.loaded()) is None:
            raise QsweepError(
                f"this needs the code of the {self.kind} {self.name}, not loaded here"
            )
        return plugin

    @functools.cached_property
    def keywords(self) -> dict[str, object]:
        """Its arguments as the piece is given them."""
        return {name: self.plugin.keys[name].passed(value) for name, value in self.arguments}

    def call(self, *values: object, **shared: object) -> Any:
        try:
            return self.plugin.target(*values, **self.keywords, **shared)
        except FAILURES as error:
            raise self.blame(error) from error

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        """Meanwhile, any failure is this piece's."""
        try:
            yield
        except FAILURES as error:
            raise self.blame(error) from error

    def blame(self, error: BaseException) -> BaseException:
        """What to raise for an error in the piece's code."""
        if isinstance(error, PluginError | MemoryError) or self.loaded() is None:
            return error
        files = {frame.filename for frame in traceback.extract_tb(error.__traceback__)}
        own = {name for name in files if not (name.startswith(_PACKAGE) or "-packages" in name)}
        place = where(error, {name for name in own if not name.startswith("<")})
        return self.fault(f"raised {type(error).__name__}: {error}", place)

    def fault(self, what: str, place: str | None = None) -> PluginError:
        given = ", ".join(f"{name} = {value}" for name, value in self.arguments)
        named = f"the {self.kind} {self.name}" + f" (with {given})" * bool(given)
        return PluginError(f"{place or self.plugin.place}: {named} {what}")

    def check_once(self, test: Callable[[], None], name: str = "") -> None:
        """Run the test of this name, unless the piece has passed it with these arguments."""
        if (name, self.arguments) not in self.plugin.checked:
            test()
            self.plugin.checked.add((name, self.arguments))


def as_tuples(value: Any) -> Any:
    """What JSON has made lists of."""
    return tuple(map(as_tuples, value)) if isinstance(value, list | tuple) else value


def find(slot: str, name: object) -> Plugin | None:
    return PLUGINS.get((slot, str(to_choice(name)))) if isinstance(name, str) else None


def named(values: Mapping[str, object], slots: Iterable[str]) -> Iterator[tuple[str, Plugin]]:
    """The pieces that these of the settings name."""
    for slot in slots if PLUGINS else ():
        if slot in SLOTS and (plugin := find(slot, values.get(slot))):
            yield slot, plugin


def all_keys(slots: Iterable[str] = SLOTS) -> dict[str, Key]:
    """Those of every piece that these settings could name."""
    pieces = [plugin for (slot, _), plugin in PLUGINS.items() if slot in slots]
    return {name: key for p in pieces for name, key in p.keys.items() if name not in SHARED}


def keys_named(values: Mapping[str, object], slots: Iterable[str]) -> dict[str, Key]:
    return {name: key for _, plugin in named(values, slots) for name, key in plugin.keys.items()}


def arguments_of(uses: Iterable[PluginUse]) -> dict[str, Value]:
    """Pieces that have a key of one name share its value."""
    merged: dict[str, Value] = {}
    for use in uses:
        for name, value in use.arguments:
            if merged.setdefault(name, value) != value:
                raise QsweepError(
                    f"{use} and another piece have different defaults for {name}; set it, or "
                    "rename one"
                )
    return dict(sorted(merged.items()))


def bind(values: object, slots: Iterable[str]) -> object:
    """Settings with each piece's name and keys turned into a Use."""
    if not isinstance(values, Mapping) or not (pieces := dict(named(values, slots))):
        return values
    keys = keys_named(values, pieces)
    usual = {k: keys[k].default for k in SHARED if k in keys and keys[k].default is not REQUIRED}
    rest = {name: values[name] for name in values if name not in keys or name in SHARED}
    return usual | rest | {slot: PluginUse.of(plugin, values) for slot, plugin in pieces.items()}


def to_name(slot: str, built_in: Iterable[str], value: object) -> str | PluginUse:
    """One of our names for this setting, or a piece."""
    name, names = to_choice(value), list(built_in)
    if isinstance(value, PluginUse):
        return value
    if isinstance(name, str) and name in names:
        return name
    *others, last = map(repr, names + [p.name for (s, _), p in PLUGINS.items() if s == slot])
    choices = f"{', '.join(others)} or {last}" if others else last
    raise ValueError(f"must be {choices}; for one of your own, name its file under plugins")
