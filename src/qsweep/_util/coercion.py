"""NumPy and pandas values as the Python values that they look like."""

import functools
import inspect
import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from decimal import Decimal
from fractions import Fraction
from typing import Any, ParamSpec, TypeVar

import numpy as np
from pydantic import BaseModel

from qsweep._util.errors import QsweepError

MAX_VALUES = 10**6  # in one list
MASKED = "has masked entries, and a mask is not read; remove those entries, or fill them in"
# Arithmetic in float64, as in np.linspace and np.arange, misses by less than this share.
# A number that was typed with up to twelve digits misses by more.
NOISE = 5e-13
# Likewise in float32, where only a number of so few digits is surely the one that was aimed at.
_FLOAT32_NOISE, _FLOAT32_AIM = 1e-6, 4
_FLOAT32_DIGITS = 6  # that it always keeps
_MOST_DEPTH = 20
_BUILT_IN = {int, float, str, bool, type(None), Decimal, range}
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def _written(number: np.floating[Any]) -> float:
    """The shortest decimal that gives this number in its own type: a float32 0.1 is 0.1."""
    if number.itemsize >= 8:
        return float(number)
    shortest = float(np.format_float_scientific(number))
    aim = float(f"{shortest:.{_FLOAT32_AIM}g}")
    return aim if math.isclose(shortest, aim, rel_tol=_FLOAT32_NOISE) else shortest


def before_float32(number: float) -> float:
    """2.3 for 2.299999952316284, which is what float32 makes of it. Other numbers stay."""
    with np.errstate(over="ignore"):
        narrow = np.float32(number)
    written = _written(narrow) if float(narrow) == number else number
    return written if float(f"{written:.{_FLOAT32_DIGITS}g}") == written else number


def is_masked(value: object) -> bool:
    """Whether a mask hides any entry of an array, or of the arrays in a list."""
    if isinstance(value, list | tuple):
        return not _BUILT_IN.issuperset(map(type, value)) and any(map(is_masked, value))
    if not isinstance(value, np.ma.MaskedArray):
        return False
    fields = value.dtype.names
    return any(is_masked(value[name]) for name in fields) if fields else np.ma.is_masked(value)


def plain(value: Any, depth: int = 0) -> Any:
    """With arrays, Series, tuples, sets and generators as lists, at every level.

    It refuses nothing, so that whoever does can name the setting: ranges and masked entries stay
    as they are, and what is too long is cut to one more than MAX_VALUES.
    """
    if type(value) in _BUILT_IN or depth > _MOST_DEPTH:
        return value
    if isinstance(value, np.floating):
        return _written(value)
    if isinstance(value, np.bool_ | np.str_ | np.integer) and value.dtype.kind != "m":
        return value.item()
    if isinstance(value, Mapping):
        return {key: plain(item, depth + 1) for key, item in value.items()}
    if hasattr(value, "__array__"):
        array = np.asarray(value)
        too_large = array.ndim > 1 and array.size > MAX_VALUES
        if is_masked(value) or too_large or array.dtype.kind not in "biufOUT":
            return value
        if not array.ndim:
            return plain(array[()], depth + 1)
        array = array[: MAX_VALUES + 1]
        value = array if array.dtype in (np.float16, np.float32) else array.tolist()
    elif isinstance(value, Fraction):
        return float(value)
    elif isinstance(value, str | bytes | BaseModel) or not isinstance(value, Iterable):
        return value
    items = list(itertools.islice(value, MAX_VALUES + 1))
    if len(items) > MAX_VALUES or _BUILT_IN.issuperset(map(type, items)):
        return items
    return [plain(item, depth + 1) for item in items]


def _argument(name: str, value: object) -> object:
    if type(value) is np.ndarray and value.ndim and value.dtype == np.float64:
        return value
    if is_masked(value := plain(value)):
        raise QsweepError(f"{name} {MASKED}")
    if isinstance(value, list | range) and value[MAX_VALUES:]:
        raise QsweepError(f"{name} may have at most {MAX_VALUES:,} values")
    return value


def plain_arguments(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """For a public function of numbers and arrays: it gets them `plain`, and never a mask."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def call(*values: _Arguments.args, **named: _Arguments.kwargs) -> _Result:
        given = signature.bind(*values, **named)
        given.arguments.update({k: _argument(k, value) for k, value in given.arguments.items()})
        return function(*given.args, **given.kwargs)

    return call
