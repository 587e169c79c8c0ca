"""The registry of this process's plugins, and `PluginUse`, by which settings refer to a plugin."""

import contextlib
import functools
import inspect
import reprlib
import traceback
import uuid
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from qsweep._util.errors import PluginError, QsweepError
from qsweep._util.settings_validation import to_choice
from qsweep.plugins.config_keys import REQUIRED, Key, Value

# A slot is a setting whose value can name a plugin. These are the kinds that each slot accepts.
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
# qsweep's own training settings that an optimiser or an estimator may ask for by name.
SHARED = ("learning_rate", "momentum", "weight_decay")
# The optional methods of a sensing, with their parameters.
SENSING_OPTIONS = {
    "population_loss": "difference",
    "link": "scores",
    "link_adjoint": "scores, values",
    "measure_weights": "samples, weights",
    "adjoint_weights": "samples, values, weights",
    "visible": "matrix",
}
FAILURES = (Exception, SystemExit)  # what a plugin may raise, since it may call sys.exit
_PACKAGE = str(Path(__file__).parents[1])


@dataclass(eq=False)
class Plugin:
    """A function or class that a user has registered with `qsweep.define`, and its metadata."""

    kind: str
    name: str
    target: Callable[..., Any]
    keys: dict[str, Key]
    file: str | None  # the defining file; None for a notebook's cell or the running script
    place: str  # where its definition stands, for messages
    version: str | None
    replaced: str | None  # the file of an earlier plugin of this name, which this one replaced
    # The declared version, or a digest of the source, once a `Bundle` has loaded the file. Until
    # then it is a random text, unique to this definition.
    code: str = field(default_factory=lambda: uuid.uuid4().hex)
    # The labels of the stored versions that this plugin has been found to match.
    labels: set[str] = field(default_factory=set)
    # The (test name, arguments) pairs that the plugin has passed in `PluginUse.check_once`.
    checked: set[object] = field(default_factory=set)


def options_of(target: object, keys: Container[str]) -> list[str]:
    """Return the names of the optional sensing methods that a class has.

    A name among the class's config `keys` is a key, and no method.
    """
    return [
        name for name in SENSING_OPTIONS if callable(getattr(target, name, 0)) and name not in keys
    ]


# Every registered plugin, by its slot and its name as `to_choice` spells it.
PLUGINS: dict[tuple[str, str], Plugin] = {}


def where(error: BaseException, files: Container[str | None]) -> str | None:
    """Return "file, line N" for an error's innermost frame in one of `files`, or else None."""
    if isinstance(error, SyntaxError) and error.filename in files:
        return f"{error.filename}, line {error.lineno}"
    frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename in files]
    return f"{frames[-1].filename}, line {frames[-1].lineno}" if frames else None


@dataclass(frozen=True)
class PluginUse:
    """A reference to a plugin with the values of its keys, as the settings of a run hold it.

    It can be stored and read back without the plugin's code. `code` identifies the version of the
    plugin, and `bound` is the plugin itself, if the reference was made in this process.
    """

    kind: str
    name: str
    code: str
    arguments: tuple[tuple[str, Value], ...] = ()
    # What must be known without the code: the SHARED settings that the plugin asks for, a
    # sensing's optional methods, "blind" if it misses part of the matrix, and "array" if an
    # observable returns one.
    traits: tuple[str, ...] = field(default=(), compare=False)
    bound: Plugin | None = field(default=None, compare=False, repr=False)

    def __str__(self) -> str:
        return self.name

    @classmethod
    def of(cls, plugin: Plugin, values: Mapping[str, object]) -> Self:
        """Return a use of a plugin, with each key's value from `values` or else its default."""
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
        traits += options_of(plugin.target, plugin.keys)
        return cls(plugin.kind, plugin.name, plugin.code, tuple(arguments), tuple(traits), plugin)

    def identity(self) -> list[object]:
        """Return what identifies this use in a run's hash: kind, name, code and arguments."""
        return [self.kind, self.name, self.code, dict(self.arguments)]

    def to_dict(self) -> dict[str, object]:
        """Return this use as a dict for JSON, which `from_dict` reads back."""
        details = {"arguments": dict(self.arguments), "traits": list(self.traits)}
        return {"kind": self.kind, "name": self.name, "code": self.code, **details}

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> Self:
        arguments = tuple(map(as_tuples, saved["arguments"].items()))
        return cls(saved["kind"], saved["name"], saved["code"], arguments, tuple(saved["traits"]))

    def loaded(self) -> Plugin | None:
        """Return the plugin, or None if this process has not registered this version of it."""
        named = (p for p in PLUGINS.values() if (p.kind, p.name) == (self.kind, self.name))
        return self.bound or next((p for p in named if self.code in (p.code, *p.labels)), None)

    @functools.cached_property
    def plugin(self) -> Plugin:
        """The plugin that this use refers to. It is an error if this process has not loaded it."""
        if (plugin := self.loaded()) is None:
            raise QsweepError(
                f"this needs the code of the {self.kind} {self.name}, not loaded here"
            )
        return plugin

    @functools.cached_property
    def keywords(self) -> dict[str, object]:
        """The keyword arguments with which the plugin is called, in the types that it expects."""
        return {name: self.plugin.keys[name].passed(value) for name, value in self.arguments}

    def call(self, *values: object, **shared: object) -> Any:
        """Call the plugin with `values`, its own keys and the training settings in `shared`.

        Return its result. An exception in the plugin is raised as a PluginError.
        """
        try:
            return self.plugin.target(*values, **self.keywords, **shared)
        except FAILURES as error:
            raise self.blame(error) from error

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        """Raise any exception within this context as a PluginError that names this plugin."""
        try:
            yield
        except FAILURES as error:
            raise self.blame(error) from error

    def blame(self, error: BaseException) -> BaseException:
        """Return a PluginError, with the user's file and line, for an exception in the plugin.

        A PluginError or a MemoryError is returned unchanged, as is any error if the plugin is not
        loaded.
        """
        if isinstance(error, PluginError | MemoryError) or self.loaded() is None:
            return error
        files = {frame.filename for frame in traceback.extract_tb(error.__traceback__)}
        user_files = {
            name for name in files if not (name.startswith(_PACKAGE) or "-packages" in name)
        }
        place = where(error, {name for name in user_files if not name.startswith("<")})
        return self.fault(f"raised {type(error).__name__}: {error}", place)

    def fault(self, what: str, place: str | None = None) -> PluginError:
        """Return a PluginError that names the plugin and its arguments, followed by `what`.

        The message starts with the file and line `place`, by default that of the plugin's
        definition.
        """
        given = ", ".join(f"{name} = {value}" for name, value in self.arguments)
        named = f"the {self.kind} {self.name}" + f" (with {given})" * bool(given)
        return PluginError(f"{place or self.plugin.place}: {named} {what}")

    def place_of(self, method: str) -> str | None:
        """Return "file, line N" for a method of this plugin's class, or None if it has none."""
        code = getattr(inspect.unwrap(getattr(self.plugin.target, method, int)), "__code__", None)
        return f"{code.co_filename}, line {code.co_firstlineno}" if code else None

    def check_once(self, test: Callable[[], None], name: str = "") -> None:
        """Run `test`, unless the plugin has already passed the test `name` with these arguments."""
        if (name, self.arguments) not in self.plugin.checked:
            test()
            self.plugin.checked.add((name, self.arguments))


def as_tuples(value: Any) -> Any:
    """Return a value with its lists, as JSON gives them, turned into tuples at every level."""
    return tuple(map(as_tuples, value)) if isinstance(value, list | tuple) else value


def find(slot: str, name: object) -> Plugin | None:
    """Return the plugin registered under `name` for the setting `slot`, or else None."""
    return PLUGINS.get((slot, str(to_choice(name)))) if isinstance(name, str) else None


def named(values: Mapping[str, object], slots: Iterable[str]) -> Iterator[tuple[str, Plugin]]:
    """Yield (slot, plugin) for each setting in `slots` whose value in `values` names a plugin."""
    for slot in slots if PLUGINS else ():
        if slot in SLOTS and (plugin := find(slot, values.get(slot))):
            yield slot, plugin


def all_keys(slots: Iterable[str] = SLOTS) -> dict[str, Key]:
    """Return the config keys of all plugins registered for these settings, except SHARED keys."""
    plugins = [plugin for (slot, _), plugin in PLUGINS.items() if slot in slots]
    return {name: key for p in plugins for name, key in p.keys.items() if name not in SHARED}


def keys_named(values: Mapping[str, object], slots: Iterable[str]) -> dict[str, Key]:
    """Return the config keys of the plugins that `values` names for the settings in `slots`."""
    return {name: key for _, plugin in named(values, slots) for name, key in plugin.keys.items()}


def arguments_of(uses: Iterable[PluginUse]) -> dict[str, Value]:
    """Return the arguments of several plugin uses, merged into one dict sorted by key.

    Plugins that have a key of the same name must agree on its value, or an error is raised.
    """
    merged: dict[str, Value] = {}
    for use in uses:
        for name, value in use.arguments:
            if merged.setdefault(name, value) != value:
                raise QsweepError(
                    f"{use} and another plugin have different defaults for {name}; set it, or "
                    "rename one"
                )
    return dict(sorted(merged.items()))


def bind(values: object, slots: Iterable[str]) -> object:
    """Return raw settings with each plugin's name and keys replaced by one `PluginUse`.

    Only the settings in `slots` can name a plugin. SHARED keys stay among the settings, and get the
    plugin's default if they are not given.
    """
    if not isinstance(values, Mapping) or not (plugins := dict(named(values, slots))):
        return values
    keys = keys_named(values, plugins)
    shared_defaults = {
        k: keys[k].default for k in SHARED if k in keys and keys[k].default is not REQUIRED
    }
    rest = {name: values[name] for name in values if name not in keys or name in SHARED}
    return (
        shared_defaults
        | rest
        | {slot: PluginUse.of(plugin, values) for slot, plugin in plugins.items()}
    )


def to_name(slot: str, built_in: Iterable[str], value: object) -> str | PluginUse:
    """Validate the setting `slot`: return one of the `built_in` names, or a `PluginUse` as it is.

    Any other value raises a ValueError that lists the choices.
    """
    name, names = to_choice(value), list(built_in)
    if isinstance(value, PluginUse):
        return value
    if isinstance(name, str) and name in names:
        return name
    *others, last = map(repr, names + [p.name for (s, _), p in PLUGINS.items() if s == slot])
    choices = f"{', '.join(others)} or {last}" if others else last
    raise ValueError(f"must be {choices}; for one of your own, name its file under plugins")
