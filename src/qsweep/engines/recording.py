"""What a user asks to have recorded along a run. It is no part of the run's identity."""

import functools
from collections.abc import Mapping
from typing import Annotated, Any, Self

import numpy as np
from pydantic import BeforeValidator, Field, PlainValidator, model_validator

from qsweep._util.array_types import Array
from qsweep._util.errors import QsweepError
from qsweep._util.validation import Section, to_list, to_real, to_values
from qsweep.engines.settings import MAX_STEPS, Observed, Training
from qsweep.plugins.plugin_registry import PluginUse, arguments_of, find, keys_named, to_name

SCALARS = ("overlap", "mse")
OBSERVABLES = (*SCALARS, "eigenvalues", "student")  # by size
NAMES = (*OBSERVABLES, "weights", "hessian")
LOWEST = 3  # of the Hessian's eigenvalues
# Step 0, and 8 steps a decade, the same for every run.
SAMPLE_STEPS = np.unique(np.round([0, *10 ** np.arange(0, np.log10(MAX_STEPS) + 0.2, 1 / 8)]))
MAX_TIMES, MAX_BYTES = 10_000, 2e9


def _to_observable(value: object) -> str | PluginUse:
    if isinstance(value, Mapping) and "code" in value:  # as it is stored
        return PluginUse.from_dict(value)
    if isinstance(value, PluginUse):
        return value
    if plugin := find("record", value):
        return PluginUse(
            plugin.kind, plugin.name, plugin.code, bound=plugin
        )  # each run has the arguments
    return to_name("record", NAMES, value)


def to_entries(value: object) -> list[object]:
    return (
        [] if value is None or (isinstance(value, list | tuple) and not value) else to_list(value)
    )


def _to_names(value: object) -> tuple[str | PluginUse, ...]:
    """Ours, by size, and then users' by name."""
    chosen = set(map(_to_observable, to_entries(value)))
    own = sorted((use for use in chosen if isinstance(use, PluginUse)), key=str)
    return (*(name for name in NAMES if name in chosen), *own)


def _to_times(value: object) -> tuple[float, ...] | None:
    if value is None:
        return None
    times = sorted(set(map(to_real, to_values(value, MAX_TIMES))))
    if len(times) > MAX_TIMES:
        raise ValueError(f"may have at most {MAX_TIMES:,} times")
    if times[0] < 0:
        raise ValueError("must not be negative")
    return tuple(times)


def sample_bytes(names: tuple[str, ...], d: int, m: int) -> int:
    """With the sample's time."""
    sizes = {"eigenvalues": d, "student": d * d, "weights": m * d, "hessian": LOWEST}
    return 8 * sum(sizes.get(name, 1) for name in ("time", *names))


def check_size(size: float, d: int) -> None:
    if size > MAX_BYTES:
        raise QsweepError(
            f"at d = {d}, one run would record up to {size / 1e9:,.1f} GB, over the limit of "
            f"{MAX_BYTES / 1e9:g} GB; record less, or give fewer record_times"
        )


class Recording(Section):
    record: Annotated[tuple[str | PluginUse, ...], PlainValidator(_to_names)] = Field(
        default=(),
        description="What to record along each run: any of `overlap`, `mse`, `eigenvalues`, "
        "`student`, `weights`, `hessian` and your own observables",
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
        last = max(OBSERVABLES.index(name) for name in ("mse", *self.names) if name in OBSERVABLES)
        others = (name for name in self.names if name not in OBSERVABLES)
        return (*OBSERVABLES[: last + 1], *others) if self.record else ()

    @property
    def names(self) -> tuple[str, ...]:
        """Its columns."""
        return (*map(str, self.record), *["hessian_overlap"] * ("hessian" in self.record))

    @property
    def own(self) -> tuple[PluginUse, ...]:
        """The user's observables. They are taken when a run ends, from its recorded students."""
        return tuple(use for use in self.record if isinstance(use, PluginUse))

    @property
    def watched(self) -> tuple[str, ...]:
        """What a run holds on its way."""
        ours = OBSERVABLES if self.own else (name for name in self.kept if name in OBSERVABLES)
        return (*ours, *["weights"] * self.needs_weights)

    @property
    def needs_weights(self) -> bool:
        return "weights" in self.record or "hessian" in self.record

    def covers(self, other: "Recording") -> bool:
        """Whether a run that was recorded so holds all that `other` asks for."""
        own, wanted = self.record_times, other.record_times
        in_time = own == wanted or bool(own and wanted and set(own).issuperset(wanted))
        return not other.record or (in_time and {*self.kept, *self.own}.issuperset(other.record))

    def samples(self, ends: Array, rate: float) -> Array:
        """How many are taken in runs that end at these times."""
        if self.record_times is None:
            return SAMPLE_STEPS.searchsorted(ends / rate, "right").astype(float) + 1
        return np.searchsorted(self.record_times, ends, "right").astype(float)

    def most_bytes(self, d: int, m: int, steps: float) -> float:
        """For one run with a budget of so many steps."""
        shared = int(SAMPLE_STEPS.searchsorted(steps, "right")) + 1
        return len(self.record_times or range(shared)) * sample_bytes(self.watched, d, m)

    def to_dict(self) -> dict[str, Any]:
        times = self.record_times
        record = [name.to_dict() if isinstance(name, PluginUse) else name for name in self.record]
        return {"record": record, "record_times": times and list(times)}

    @staticmethod
    def from_dict(values: Mapping[str, Any]) -> "Recording":
        """From the keys of ours among these, which may be none."""
        own = {key: values[key] for key in Recording.model_fields if key in values}
        return Recording.parse(own) if own else NOTHING


NOTHING = Recording.model_construct()


def training_keys(values: Mapping[str, object], recording: Recording) -> list[str]:
    """With those of the pieces that `values` name, and of the user's observables."""
    observed = [name for use in recording.own for name in use.plugin.keys]
    return [*Training.model_fields, *keys_named(values, Training.model_fields), *observed]


def training_of(values: Mapping[str, object], recording: Recording) -> Training:
    """From those of `values` that are its keys."""
    names = {*Training.model_fields, *keys_named(values, Training.model_fields)}
    own = {name: values[name] for name in values if name in names}
    observing = arguments_of(PluginUse.of(use.plugin, values) for use in recording.own)
    more = {"observing": list(observing.items())} if observing else {}
    training = (Observed if observing else Training).parse(own | more)
    if recording.needs_weights and not training.traits.has_weights:
        raise QsweepError(f"{training.engine} has no weights, so it records no weights or hessian")
    return training
