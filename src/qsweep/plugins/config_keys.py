"""Turning a plugin's keyword arguments into config keys, and parsing the values of those keys."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from qsweep._util.python_values import plain
from qsweep._util.settings_validation import to_choice, to_decimal, to_list, to_real, to_whole

Scalar = bool | int | float | str | None
Value = Scalar | tuple[Scalar, ...]
REQUIRED = inspect.Parameter.empty  # stands for the default of a key that has none
_TYPES = {kind.__name__: kind for kind in (bool, int, float, str, tuple)}


def _to_scalar(value: object) -> Scalar:
    """Return a config value in a normal form, in which 2, 2.0 and the text "2e0" are all 2.

    None, booleans and text that is not a number are returned unchanged.
    """
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        try:
            to_decimal(value)
        except ValueError:
            return value
    number = to_real(value)
    return int(number) if number.is_integer() and abs(number) < 2**53 else number


class Key(NamedTuple):
    """One config key of a plugin: a keyword argument's default and the type of its values."""

    default: object  # in the normal form that `parse` gives, or REQUIRED
    kind: type | None  # the type of the values; None allows any number, text or boolean
    written: object = None  # the default exactly as the plugin's signature has it

    def passed(self, value: Value) -> object:
        """Return the object that the plugin is called with when this key has the parsed `value`.

        The default is passed as the plugin wrote it. A list takes the type of the default: a tuple,
        a list or an array, with floats if the default has any.
        """
        if value == self.default:
            return self.written
        if not isinstance(value, tuple) or not isinstance(self.written, tuple | list | np.ndarray):
            return value
        reals = any(isinstance(item, float | np.floating) for item in self.written)
        items = [float(item) if reals and type(item) is int else item for item in value]
        if isinstance(self.written, np.ndarray):
            return np.array(items)
        return items if isinstance(self.written, list) else tuple(items)

    def parse(self, value: object) -> Value:
        """Return a config value for this key in the normal form by which runs are identified.

        An invalid value raises a ValueError that says what the value must be.
        """
        value = plain(value)
        if self.kind is None or (value is None and self.default is None):
            return _to_scalar(value)
        if self.kind is tuple:
            return tuple(map(_to_scalar, to_list(value)))
        if self.kind in (int, float):
            return to_whole(value) if self.kind is int else to_real(value)
        if self.kind is bool:
            if to_choice(str(value)) not in ("true", "false"):
                raise ValueError("must be true or false")
            return to_choice(str(value)) == "true"
        if not isinstance(value, str):
            raise ValueError("must be text")
        return value


def _key(parameter: inspect.Parameter) -> Key:
    """Return the `Key` for a plugin's parameter, typed by its annotation or else by its default.

    An integer default, as in `dof=5`, does not rule out 2.5. The annotation `int` does.
    """
    default = parameter.default if parameter.default is REQUIRED else plain(parameter.default)
    annotation = getattr(parameter.annotation, "__name__", parameter.annotation)
    by_default = {int: None, list: tuple}.get(type(default), _TYPES.get(type(default).__name__))
    return Key(default, _TYPES.get(str(annotation), by_default), parameter.default)


def keys_of(target: Callable[..., object]) -> dict[str, Key]:
    """Return a plugin's config keys by name.

    They are a function's keyword-only arguments, or all the arguments of a class. An argument whose
    default no config could state, such as a function, is not a key, and keeps that default.
    """
    keys = {}
    # A partial has defaults of its own, so do not follow the link that `update_wrapper` gives it.
    signature = inspect.signature(target, follow_wrapped=not isinstance(target, functools.partial))
    for name, parameter in signature.parameters.items():
        starred = parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        if parameter.kind == parameter.KEYWORD_ONLY or (inspect.isclass(target) and not starred):
            key = _key(parameter)
            with contextlib.suppress(ValueError):
                keys[name] = key if key.default is REQUIRED else _settable(key)
    return keys


def _settable(key: Key) -> Key:
    """Return the key with its default parsed, or raise a ValueError if no config could state it.

    An infinite default is kept as it is.
    """
    unbounded = isinstance(key.default, float) and abs(key.default) == float("inf")
    return key if unbounded else key._replace(default=key.parse(key.default))
