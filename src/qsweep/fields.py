"""Field types for settings as people write them, and validation with short messages."""

import difflib
import math
import numbers
import reprlib
from collections.abc import Iterable, Mapping
from decimal import Decimal, InvalidOperation
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator

from qsweep.errors import QsweepError

MAX_RANGE = 100_000


def to_decimal(value: object) -> Decimal:
    """The decimal number that was written, whether it arrives as a number or as text."""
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
    number = to_decimal(value)
    if number != math.floor(number):
        raise ValueError("must be a whole number")
    return int(number)


def to_real(value: object) -> float:
    return float(to_decimal(value)) + 0.0  # −0.0 and 0.0 are one setting


def to_choice(value: object) -> object:
    return value.strip().lower().replace("_", "-") if isinstance(value, str) else value


def to_list(value: object) -> list[Any]:
    """A list, from a list or from the single value that stands for one."""
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        return [value]
    values = list(value)
    if not values:
        raise ValueError("must not be an empty list")
    return values


def _to_range(value: Mapping[str, Any]) -> list[Decimal]:
    """start, start + step, … up to and including stop."""
    keys = ["start", "stop", "step"]
    for key in value.keys() - set(keys):
        raise ValueError(unknown_key(key, keys))
    if not value.keys() >= {"start", "stop"}:
        raise ValueError("a range needs start and stop")
    start, stop, step = (to_decimal(value.get(key, 1)) for key in keys)
    if step <= 0 or stop < start:
        raise ValueError(f"a range needs step > 0 and stop ≥ start (got {start}, {stop}, {step})")
    length = math.floor((stop - start) / step) + 1
    if length > MAX_RANGE:
        raise ValueError(f"a range may have at most {MAX_RANGE:,} values")
    return [start + k * step for k in range(length)]


def to_values(value: object) -> list[Any]:
    """A list, from what `to_list` takes or from a range."""
    return _to_range(value) if isinstance(value, Mapping) else to_list(value)


Whole = Annotated[int, BeforeValidator(to_whole)]
Real = Annotated[float, BeforeValidator(to_real)]
Choice = BeforeValidator(to_choice)


def unknown_key(key: object, known: Iterable[str]) -> str:
    names = list(known)
    close = difflib.get_close_matches(str(key).lower(), names, n=1)
    advice = f"did you mean '{close[0]}'?" if close else f"the keys are {', '.join(names)}"
    return f"unknown key {reprlib.repr(key)}; {advice}"


class Section(BaseModel):
    """An immutable group of settings that refuses unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    @classmethod
    def check_keys(cls, values: object, where: str = "", extra: Iterable[str] = ()) -> None:
        """Refuse anything but a mapping with this section's keys, and those in `extra`."""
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
        if values is not None and not isinstance(values, cls):
            cls.check_keys(values)
        return {} if values is None else values

    @classmethod
    def parse(cls, values: object, where: str = "") -> Self:
        """Validate `values`, or raise a QsweepError that names the key and the value."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            first = error.errors()[0]
            keys = [part for part in first["loc"] if isinstance(part, str)]
            place = ".".join(filter(None, [where, *keys]))
            message = first["msg"].removeprefix("Value error, ").replace("Input should", "must")
            if first["type"] == "missing":
                message = "is required"
            elif keys and not isinstance(first["input"], Mapping) and ", not " not in message:
                message += f" (got {reprlib.repr(first['input'])})"
            raise QsweepError(f"{place}: {message}" if place else message) from None
