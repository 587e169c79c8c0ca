"""What a user asks to have recorded along a run. It is no part of the run's identity."""

import functools
from collections.abc import Mapping
from typing import Annotated, Any, Self

import numpy as np
from pydantic import BeforeValidator, Field, model_validator

from qsweep.engines.settings import MAX_STEPS
from qsweep.errors import QsweepError
from qsweep.fields import Section, to_choice, to_list, to_real, to_values
from qsweep.model.losses import Array

SCALARS = ("overlap", "mse")
OBSERVABLES = BUILT_IN = (*SCALARS, "eigenvalues", "student")  # by size
# Step 0, and 8 steps a decade, the same for every run.
SAMPLE_STEPS = np.unique(np.round([0, *10 ** np.arange(0, np.log10(MAX_STEPS) + 0.2, 1 / 8)]))
MAX_TIMES, MAX_BYTES = 10_000, 2e9


def _to_names(value: object) -> tuple[str, ...]:
    empty = value is None or (isinstance(value, list | tuple) and not value)
    names = [] if empty else [to_choice(name) for name in to_list(value)]
    if any(not isinstance(name, str) or name not in BUILT_IN for name in names):
        raise ValueError(f"must list some of {', '.join(BUILT_IN)}")
    return tuple(name for name in BUILT_IN if name in names)


def _to_times(value: object) -> tuple[float, ...] | None:
    if value is None:
        return None
    given = to_values(value)
    if len(given) > MAX_TIMES:
        raise ValueError(f"may have at most {MAX_TIMES:,} times")
    times = sorted(set(map(to_real, given)))
    if times[0] < 0:
        raise ValueError("must not be negative")
    return tuple(times)


def sample_bytes(names: tuple[str, ...], d: int) -> int:
    """With the sample's time."""
    return 8 * sum({"eigenvalues": d, "student": d * d}.get(name, 1) for name in ("time", *names))


def check_size(size: float, d: int) -> None:
    if size > MAX_BYTES:
        raise QsweepError(
            f"at d = {d}, one run would record up to {size / 1e9:,.1f} GB, over the limit of "
            f"{MAX_BYTES / 1e9:g} GB; record less, or give fewer record_times"
        )


class Recording(Section):
    record: Annotated[tuple[str, ...], BeforeValidator(_to_names)] = Field(
        default=(),
        description="What to record along each run: any of `overlap`, `mse`, `eigenvalues` and "
        "`student`",
    )
    record_times: Annotated[tuple[float, ...] | None, BeforeValidator(_to_times)] = Field(
        default=None, description="When: a list or a range of times. If left out, the curves' own"
    )

    @model_validator(mode="after")
    def _times_need_names(self) -> Self:
        if self.record_times is not None and not self.record:
            raise ValueError("record_times is given, but record names nothing to record")
        return self

    @functools.cached_property
    def kept(self) -> tuple[str, ...]:
        """What a run holds in the end: also whatever is smaller, in case it is wanted later."""
        last = max(map(BUILT_IN.index, ("mse", *self.record)))
        return BUILT_IN[: last + 1] if self.record else ()

    def covers(self, other: "Recording") -> bool:
        """Whether a run that was recorded so holds all that `other` asks for."""
        own, wanted = self.record_times, other.record_times
        in_time = own == wanted or bool(own and wanted and set(own).issuperset(wanted))
        return not other.record or (in_time and set(self.kept).issuperset(other.record))

    def samples(self, ends: Array, rate: float) -> Array:
        """How many are taken in runs that end at these times."""
        if self.record_times is None:
            return SAMPLE_STEPS.searchsorted(ends / rate, "right").astype(float) + 1
        return np.searchsorted(self.record_times, ends, "right").astype(float)

    def most_bytes(self, d: int, steps: float) -> float:
        """For one run with a budget of so many steps."""
        shared = int(SAMPLE_STEPS.searchsorted(steps, "right")) + 1
        return len(self.record_times or range(shared)) * sample_bytes(self.kept, d)

    def to_dict(self) -> dict[str, Any]:
        times = self.record_times
        return {"record": list(self.record), "record_times": times and list(times)}

    @staticmethod
    def from_dict(values: Mapping[str, Any]) -> "Recording":
        """From the keys of ours among these, which may be none."""
        own = {key: values[key] for key in Recording.model_fields if key in values}
        return Recording.parse(own) if own else NOTHING


NOTHING = Recording.model_construct()
