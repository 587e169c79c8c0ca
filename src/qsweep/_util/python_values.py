"""Converting NumPy and pandas values to the built-in Python numbers and lists that they show."""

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

MAX_VALUES = 10**6  # the most values that one list of settings may have
# The error message for a masked array. It follows the name of the argument.
MASKED = "has masked entries, and a mask is not read; remove those entries, or fill them in"
# The relative difference below which two numbers are taken to differ only by rounding. Float64
# arithmetic, as in np.linspace and np.arange, errs by less. Two different numbers of up to twelve
# digits differ by more.
NOISE = 5e-13
# A float32 within this relative distance of a number with this many significant digits is taken to
# be that number. Both are heuristics: looser values would alter numbers that were meant.
_FLOAT32_NOISE, _FLOAT32_AIM = 1e-6, 4
_FLOAT32_DIGITS = 6  # the significant decimal digits that float32 always preserves
_MOST_DEPTH = 20  # levels of nesting that are converted; a list may contain itself
_BUILT_IN = {int, float, str, bool, type(None), Decimal, range}
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def _written(number: np.floating[Any]) -> float:
    """Return the decimal number that a NumPy float was meant to be: 0.1 for a float32 0.1.

    That is the shortest decimal that gives the number in its own type, or a number of four digits
    if one is within float32's rounding error. A float64 is returned unchanged.
    """
    if number.itemsize >= 8:
        return float(number)
    shortest = float(np.format_float_scientific(number))
    rounded = float(f"{shortest:.{_FLOAT32_AIM}g}")
    return rounded if math.isclose(shortest, rounded, rel_tol=_FLOAT32_NOISE) else shortest


def before_float32(number: float) -> float:
    """Undo the rounding of a short decimal to float32: return 2.3 for 2.299999952316284.

    A number that is not the float32 value of a decimal of up to six digits is returned unchanged.
    """
    with np.errstate(over="ignore"):
        narrow = np.float32(number)
    written = _written(narrow) if float(narrow) == number else number
    return written if float(f"{written:.{_FLOAT32_DIGITS}g}") == written else number


def is_masked(value: object) -> bool:
    """Return whether a NumPy mask hides any entry of an array, or of the arrays in a list."""
    if isinstance(value, list | tuple):
        return not _BUILT_IN.issuperset(map(type, value)) and any(map(is_masked, value))
    if not isinstance(value, np.ma.MaskedArray):
        return False
    fields = value.dtype.names
    return any(is_masked(value[name]) for name in fields) if fields else np.ma.is_masked(value)


def plain(value: Any, depth: int = 0) -> Any:
    """Return a value with NumPy scalars as Python scalars and iterables as lists, recursively.

    Arrays, Series, tuples, sets and generators become lists, and mappings become dicts. Nothing is
    refused here, so that the caller can name the setting in its error: ranges and masked arrays
    stay as they are, and a long list is cut to MAX_VALUES + 1 items. `depth` counts the recursion.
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
    """Return a function's argument converted by `plain`, refusing masks and over-long lists.

    A float64 array is returned unchanged. `name` is the argument's name, for errors.
    """
    if type(value) is np.ndarray and value.ndim and value.dtype == np.float64:
        return value
    if is_masked(value := plain(value)):
        raise QsweepError(f"{name} {MASKED}")
    if isinstance(value, list | range) and value[MAX_VALUES:]:
        raise QsweepError(f"{name} may have at most {MAX_VALUES:,} values")
    return value


def plain_arguments(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Decorate a public function so that its arguments arrive as Python numbers and lists.

    Each argument but a float64 array is converted by `plain`. Masked entries raise an error.
    """
    signature = inspect.signature(function)

    @functools.wraps(function)
    def call(*values: _Arguments.args, **named: _Arguments.kwargs) -> _Result:
        given = signature.bind(*values, **named)
        given.arguments.update({k: _argument(k, value) for k, value in given.arguments.items()})
        return function(*given.args, **given.kwargs)

    return call
