"""Validation of settings: parsers of numbers, lists and ranges, and a base class for sections.

Errors are short, and name the key. `lists_keys` adds the keys of a section to the docstring of a
function that takes them.
"""

import difflib
import inspect
import math
import numbers
import re
import reprlib
import textwrap
from collections.abc import Callable, Iterable, Mapping
from decimal import Decimal, InvalidOperation
from typing import Annotated, Any, Self, TypeVar

import numpy as np
from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator

from qsweep._util.errors import QsweepError
from qsweep._util.python_values import MASKED, MAX_VALUES, NOISE, is_masked, plain

MAX_RANGE = 100_000  # the most values that one range in a config may have

_LINK = re.compile(r"\[(.*?)\]\(.*?\)")  # in Markdown


class _Rounded(Decimal):
    """A value of a logarithmic range, which is rounded silently where a whole number is needed."""


def _unmasked(value: object) -> Any:
    """Return a value as Python numbers and lists. Masked entries raise a ValueError."""
    value = plain(value)
    if is_masked(value):
        raise ValueError(MASKED)
    return value


def to_decimal(value: object) -> Decimal:
    """Return a number, or its text, as the finite Decimal that was written; or raise ValueError."""
    value = _unmasked(value)
    if isinstance(value, bool) or not isinstance(value, str | Decimal | numbers.Real):
        raise ValueError("must be a number")
    try:
        number = Decimal(str(value).strip().replace("−", "-"))
    except InvalidOperation:
        hint = ", with a decimal point and no comma" if "," in str(value) else ""
        raise ValueError(f"must be a number{hint}") from None
    if not number.is_finite() or (number and abs(number.adjusted()) > 300):
        raise ValueError("must be a finite number, of size between 1e-300 and 1e300")
    return number


def to_whole(value: object) -> int:
    """Return a number, or its text, as an int, or raise a ValueError if it is not whole.

    Rounding error is forgiven: 7.999999999999999, as np.geomspace gives it, is 8.
    """
    number = to_decimal(value)
    nearest = round(number)
    allowed = min(Decimal(NOISE) * abs(number), Decimal("0.001"))
    if abs(number - nearest) > allowed and not isinstance(value, _Rounded):
        raise ValueError("must be a whole number")
    return nearest


def to_real(value: object) -> float:
    """Return a number, or its text, as a finite float, or raise a ValueError."""
    return float(to_decimal(value)) + 0.0  # −0.0 and 0.0 are one setting


def to_choice(value: object) -> object:
    """Return a text in lower case, with hyphens for underscores, and any other value unchanged."""
    return value.strip().lower().replace("_", "-") if isinstance(value, str) else value


def to_list(value: object, most: int = MAX_VALUES) -> list[Any]:
    """Return a list, an array or a generator as a list, and a single value as a list of one.

    A list that is empty, or longer than `most`, raises a ValueError.
    """
    values = _unmasked(value)
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        return [values]
    if isinstance(values, np.ndarray) and values.size <= most:
        raise ValueError(f"must hold numbers or names, not {values.dtype}")
    if not isinstance(values, list | range) or values[most:]:
        raise ValueError(f"may have at most {most:,} values")
    if not values:
        raise ValueError("must not be an empty list")
    return list(values)


def _count(steps: Decimal) -> range:
    """Return the indices 0, 1, …, ⌊steps⌋ of a range's values, allowing for rounding in `steps`."""
    length = math.floor(steps * Decimal(1 + NOISE)) + 1
    if length > MAX_RANGE:
        raise ValueError(f"a range may have at most {MAX_RANGE:,} values")
    return range(length)


def _to_range(value: Mapping[str, Any]) -> list[Decimal]:
    """Return the values of a range that a config gives by start, stop, and step or per_decade.

    They are start, start + step, … or else start, start·10^(1/per_decade), …, up to and including
    stop. The default step is 1.
    """
    keys = ["start", "stop", "step", "per_decade"]
    for key in value.keys() - set(keys):
        raise ValueError(unknown_key(key, keys))
    if not value.keys() >= {"start", "stop"}:
        raise ValueError("a range needs start and stop")
    start, stop, step, density = (to_decimal(value.get(key, 1)) for key in keys)
    if "per_decade" not in value:
        if step <= 0 or stop < start:
            got = f"{start}, {stop}, {step}"
            raise ValueError(f"a range needs step > 0 and stop ≥ start (got {got})")
        return [start + k * step for k in _count((stop - start) / step)]
    if "step" in value:
        raise ValueError("a range takes step or per_decade, not both")
    if density <= 0 or not 0 < start <= stop:
        got = f"{start}, {stop}, {density}"
        raise ValueError(f"a range needs per_decade > 0 and stop ≥ start > 0 (got {got})")
    # Rounded to 12 digits, a value is the same from any start on the same logarithmic grid. That
    # matters because the store identifies runs by their settings.
    indices = _count((stop / start).log10() * density)
    return [_Rounded(f"{start * 10 ** (k / density):.12g}") for k in indices]


def to_values(value: object, most: int = MAX_VALUES) -> list[Any]:
    """Return a setting's values as a list, from one value, a list or a {start, stop, …} range.

    A list may have at most `most` values.
    """
    return _to_range(value) if isinstance(value, Mapping) else to_list(value, most)


Whole = Annotated[int, BeforeValidator(to_whole)]
Real = Annotated[float, BeforeValidator(to_real)]
Choice = BeforeValidator(to_choice)


def unknown_key(key: object, known: Iterable[str]) -> str:
    """Return the error message for an unknown key, with the closest known key or else all keys."""
    names = list(known)
    close = difflib.get_close_matches(str(key).lower(), names, n=1)
    advice = f"did you mean '{close[0]}'?" if close else f"the keys are {', '.join(names)}"
    return f"unknown key {reprlib.repr(key)}; {advice}"


class Section(BaseModel):
    """The base class of config sections: immutable pydantic models that refuse unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    @classmethod
    def check_keys(cls, values: object, where: str = "", extra: Iterable[str] = ()) -> None:
        """Raise an error unless `values` is a mapping whose keys are this section's or in `extra`.

        `where` is the section's place in the config, with which the message begins.
        """
        prefix = f"{where}: " if where else ""
        if not isinstance(values, Mapping):
            raise QsweepError(f"{prefix}must hold 'key: value' lines, not {reprlib.repr(values)}")
        known = [*cls.model_fields, *extra]
        for key in values:
            if key not in known:
                raise QsweepError(prefix + unknown_key(key, known))

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, values: object) -> object:
        """Refuse unknown keys, and convert NumPy values to Python's. None is an empty section."""
        if values is not None and not isinstance(values, cls):
            cls.check_keys(values)
        return {} if values is None else plain(values)

    @classmethod
    def parse(cls, values: object, where: str = "") -> Self:
        """Return the section with these values, or raise a QsweepError that names the bad key.

        `where` is the section's place in the config, with which the message begins.
        """
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            first = error.errors()[0]
            keys = [part for part in first["loc"] if isinstance(part, str)]
            place = ".".join(filter(None, [where, *keys]))
            message = first["msg"].removeprefix("Value error, ").replace("Input should", "must")
            if is_masked(first["input"]):
                message = MASKED
            elif first["type"] == "missing":
                message = "is required"
            elif keys and not isinstance(first["input"], Mapping) and ", not " not in message:
                message += f" (got {reprlib.repr(first['input'])})"
            raise QsweepError(f"{place}: {message}" if place else message) from None


F = TypeVar("F", bound=Callable[..., object])


def without_links(description: str | None) -> str:
    """Return a setting's description with each Markdown link replaced by its words."""
    return _LINK.sub(r"\1", description or "")


def lists_keys(*sections: type[Section], but: str = "") -> Callable[[F], F]:
    """Return a decorator that appends the config keys of `sections` to a function's docstring.

    Each key is listed with its default and its description. The key `but` is left out.
    """
    lines = [
        textwrap.fill(
            f"{name}={field.default!r}: {without_links(field.description)}.",
            92,
            subsequent_indent="    ",
        )
        for section in sections
        for name, field in section.model_fields.items()
        if field.description and name != but
    ]

    def document(function: F) -> F:
        keys = textwrap.indent("\n".join(lines), "    ")
        function.__doc__ = f"{inspect.getdoc(function)}\n\nKeys:\n{keys}"
        return function

    return document
