"""The settings `record` and `record_times`: which observables to record along a run, and when.

Recording does not change a run, so these settings are no part of its identity in the store. A
"sample" in this module is the values of the observables at one time.
"""

import functools
from collections.abc import Mapping
from typing import Annotated, Any, Self

import numpy as np
from pydantic import BeforeValidator, Field, PlainValidator, model_validator

from qsweep._util.array_types import Array
from qsweep._util.errors import QsweepError
from qsweep._util.settings_validation import Section, to_list, to_real, to_values
from qsweep.engines.settings import MAX_STEPS, Observed, Training
from qsweep.plugins.plugin_registry import PluginUse, arguments_of, find, keys_named, to_name

SCALARS = ("overlap", "mse")
OBSERVABLES = (*SCALARS, "eigenvalues", "student")  # functions of the student A, smallest first
NAMES = (*OBSERVABLES, "weights", "hessian")  # all the built-in names that `record` accepts
LOWEST = 3  # how many of the Hessian's lowest eigenvalues are recorded
# The steps at which every run samples its loss curves, and by default its observables: step 0, and
# then 8 steps in each decade.
SAMPLE_STEPS = np.unique(np.round([0, *10 ** np.arange(0, np.log10(MAX_STEPS) + 0.2, 1 / 8)]))
# The most times, and the most bytes, that one run may record.
MAX_TIMES, MAX_BYTES = 10_000, 2e9


def _to_observable(value: object) -> str | PluginUse:
    """Parse one entry of `record` into a built-in observable's name or an observable plugin."""
    if isinstance(value, Mapping) and "code" in value:  # a plugin, in the form that the store keeps
        return PluginUse.from_dict(value)
    if isinstance(value, PluginUse):
        return value
    if plugin := find("record", value):
        # The plugin's arguments are left out, since each run's training settings hold them.
        return PluginUse(plugin.kind, plugin.name, plugin.code, bound=plugin)
    return to_name("record", NAMES, value)


def to_entries(value: object) -> list[object]:
    """Return the value of the setting `record` as a list, which is empty for None or no entries."""
    return (
        [] if value is None or (isinstance(value, list | tuple) and not value) else to_list(value)
    )


def _to_names(value: object) -> tuple[str | PluginUse, ...]:
    """Parse the setting `record` into distinct observables, in a standard order.

    Built-in observables come first, in the order of `NAMES`, and then plugins, sorted by name.
    """
    chosen = set(map(_to_observable, to_entries(value)))
    plugins = sorted((use for use in chosen if isinstance(use, PluginUse)), key=str)
    return (*(name for name in NAMES if name in chosen), *plugins)


def _to_times(value: object) -> tuple[float, ...] | None:
    """Parse the setting `record_times`, a list or a range, into distinct times in rising order."""
    if value is None:
        return None
    times = sorted(set(map(to_real, to_values(value, MAX_TIMES))))
    if len(times) > MAX_TIMES:
        raise ValueError(f"may have at most {MAX_TIMES:,} times")
    if times[0] < 0:
        raise ValueError("must not be negative")
    return tuple(times)


def sample_bytes(names: tuple[str, ...], d: int, m: int) -> int:
    """Return the bytes needed to record the named observables at one time, with that time itself.

    The student has m hidden units in dimension d.
    """
    sizes = {"eigenvalues": d, "student": d * d, "weights": m * d, "hessian": LOWEST}
    return 8 * sum(sizes.get(name, 1) for name in ("time", *names))


def check_size(size: float, d: int) -> None:
    """Raise a QsweepError if `size`, the bytes that one run would record, is over the limit.

    The dimension d is used only in the message.
    """
    if size > MAX_BYTES:
        raise QsweepError(
            f"at d = {d}, one run would record up to {size / 1e9:,.1f} GB, over the limit of "
            f"{MAX_BYTES / 1e9:g} GB; record less, or give fewer record_times"
        )


class Recording(Section):
    """The settings that say which observables to record along a run, and at which times."""

    record: Annotated[tuple[str | PluginUse, ...], PlainValidator(_to_names)] = Field(
        default=(),
        description="The quantities to record during each run: any of `overlap`, `mse`, "
        "`eigenvalues`, `student`, `weights`, `hessian` and your own observables",
    )
    record_times: Annotated[tuple[float, ...] | None, BeforeValidator(_to_times)] = Field(
        default=None,
        description="The times at which to record, as a list or a range. If left out, they are "
        "the times of the loss curves",
    )

    @model_validator(mode="after")
    def _times_need_names(self) -> Self:
        if self.record_times is not None and not self.record:
            raise ValueError(
                "record_times is given, but record names nothing to record; add record, or "
                "remove record_times"
            )
        return self

    @functools.cached_property
    def kept(self) -> tuple[str, ...]:
        """The names of the observables that a finished run keeps.

        Besides those that were asked for, a run that records anything keeps `overlap`, `mse` and
        every smaller one of `OBSERVABLES`, in case they are wanted later.
        """
        last = max(OBSERVABLES.index(name) for name in ("mse", *self.names) if name in OBSERVABLES)
        others = (name for name in self.names if name not in OBSERVABLES)
        return (*OBSERVABLES[: last + 1], *others) if self.record else ()

    @property
    def names(self) -> tuple[str, ...]:
        """The table columns for the requested observables. `hessian` adds `hessian_overlap`."""
        return (*map(str, self.record), *["hessian_overlap"] * ("hessian" in self.record))

    @property
    def plugin_observables(self) -> tuple[PluginUse, ...]:
        """The requested observables that are plugins.

        They are evaluated when a run ends, on the students that it has recorded.
        """
        return tuple(use for use in self.record if isinstance(use, PluginUse))

    @property
    def scalars(self) -> tuple[str, ...]:
        """The names of the recorded numbers whose final values add a column to the table `runs`.

        A plugin that returns an array is left out once the study's trial has marked it as such.
        """
        plugins = (use.name for use in self.plugin_observables if "array" not in use.traits)
        return (*plugins, *["hessian_overlap"] * ("hessian" in self.record))

    @property
    def saved_during_run(self) -> tuple[str, ...]:
        """The names of the quantities that are saved at each recording time while a run trains.

        They include what other observables are computed from when the run ends: the student for
        plugins, and the weights for the Hessian.
        """
        built_in = (
            OBSERVABLES
            if self.plugin_observables
            else (name for name in self.kept if name in OBSERVABLES)
        )
        return (*built_in, *["weights"] * self.needs_weights)

    @property
    def needs_weights(self) -> bool:
        """Whether the weights must be saved along the run, for themselves or for the Hessian."""
        return "weights" in self.record or "hessian" in self.record

    def covers(self, other: "Recording") -> bool:
        """Return whether a run recorded with these settings holds all that `other` asks for."""
        times, wanted_times = self.record_times, other.record_times
        has_times = times == wanted_times or bool(
            times and wanted_times and set(times).issuperset(wanted_times)
        )
        return not other.record or (
            has_times and {*self.kept, *self.plugin_observables}.issuperset(other.record)
        )

    def samples(self, ends: Array, rate: float) -> Array:
        """Return how many times a run records its observables, for each of several end times.

        Args:
            ends: The times at which the runs end.
            rate: The learning rate, which turns times into steps.
        """
        if self.record_times is None:
            return SAMPLE_STEPS.searchsorted(ends / rate, "right").astype(float) + 1
        return np.searchsorted(self.record_times, ends, "right").astype(float)

    def most_bytes(self, d: int, m: int, steps: float) -> float:
        """Return the most bytes that one run can record within a budget of `steps` steps.

        The student has m hidden units in dimension d.
        """
        default_count = int(SAMPLE_STEPS.searchsorted(steps, "right")) + 1
        return len(self.record_times or range(default_count)) * sample_bytes(
            self.saved_during_run, d, m
        )

    def to_dict(self) -> dict[str, Any]:
        """Return these settings as a dictionary for JSON, which `from_dict` reads back."""
        times = self.record_times
        record = [name.to_dict() if isinstance(name, PluginUse) else name for name in self.record]
        return {"record": record, "record_times": times and list(times)}

    @staticmethod
    def from_dict(values: Mapping[str, Any]) -> "Recording":
        """Build a `Recording` from the keys `record` and `record_times` of `values`.

        Other keys are ignored. If neither key is there, the result records nothing.
        """
        given = {key: values[key] for key in Recording.model_fields if key in values}
        return Recording.parse(given) if given else NOTHING


NOTHING = Recording.model_construct()  # the settings that record nothing


def training_keys(values: Mapping[str, object], recording: Recording) -> list[str]:
    """Return the names of all the config keys that count as training settings.

    They are the fields of `Training`, the arguments of the engine and loss plugins that the
    settings `values` name, and the arguments of the observable plugins in `recording`.
    """
    observed = [name for use in recording.plugin_observables for name in use.plugin.keys]
    return [*Training.model_fields, *keys_named(values, Training.model_fields), *observed]


def training_of(values: Mapping[str, object], recording: Recording) -> Training:
    """Build the `Training` settings from the training keys of `values`, and ignore other keys.

    If the observable plugins in `recording` take arguments, the result is an `Observed`, which
    holds them too. Raises a QsweepError if `recording` needs weights and the engine has none.
    """
    names = {*Training.model_fields, *keys_named(values, Training.model_fields)}
    given = {name: values[name] for name in values if name in names}
    observing = arguments_of(
        PluginUse.of(use.plugin, values) for use in recording.plugin_observables
    )
    extra = {"observing": list(observing.items())} if observing else {}
    training = (Observed if observing else Training).parse(given | extra)
    if recording.needs_weights and not training.traits.has_weights:
        raise QsweepError(
            f"{training.engine} has no weights, so it records no weights or hessian; remove them "
            "from record, or use another engine"
        )
    return training
