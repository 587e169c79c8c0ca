"""Drawing and training one run of a finished study again, from its stored settings."""

import reprlib
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from qsweep._util.cores_and_memory import blas_threads
from qsweep._util.errors import QsweepError
from qsweep._util.settings_validation import to_whole
from qsweep.engines.recording_settings import NOTHING, Recording, training_keys
from qsweep.engines.training.train import Run, train
from qsweep.model.array_files import ArrayFile
from qsweep.model.instance import Instance
from qsweep.model.model_settings import Ensemble, Model
from qsweep.plugins.plugin_registry import PLUGINS, PluginUse, keys_named
from qsweep.store import stored_arrays
from qsweep.store.seed_and_size_sets import Block
from qsweep.store.study_definition import Group, Study, entry_of

# The columns of `runs` by which a run that is trained again is compared with the stored one.
COMPARED = ["outcome", "final_time", "train_loss", "population_loss"]


def _identity(row: Any) -> tuple[str, int, int]:
    """Return the group, n and seed of a row: a Series, a named tuple, a dict or a one-row table."""
    if isinstance(row, pd.DataFrame):
        if len(row) != 1:
            raise QsweepError(
                f"give one row of runs, as with .iloc[0]; this table has {len(row):,}"
            )
        row = next(row.itertuples())
    values = row._asdict() if hasattr(row, "_asdict") else row
    try:
        return str(values["group"]), to_whole(values["n"]), to_whole(values["seed"])
    except (KeyError, IndexError, TypeError, ValueError):
        raise QsweepError(
            "give a row of runs with its group, n and seed, such as results.runs.iloc[0] "
            f"(got {reprlib.repr(row)})"
        ) from None


class StoredRun(NamedTuple):
    """One run of a study, with the folder of the store that holds the study's arrays."""

    study: Study
    group: Group
    n: int
    seed: int
    store: Path

    @classmethod
    def find(cls, study: Study, row: object, store: Path) -> "StoredRun":
        """Return the study's run that a `row` of its table of runs stands for."""
        key, n, seed = _identity(row)
        if (group := study.by_key.get(key)) is None:
            raise QsweepError(f"this study has no group {key}")
        grid = group.grid()
        if n not in grid.sizes.tolist():
            raise QsweepError(f"{key} has no run with n = {n}; it has n = {grid.sizes.tolist()}")
        if not 0 <= seed < 2**63 or grid.locate(np.array([seed]), np.array([n]))[0] < 0:
            raise QsweepError(f"{key} has no run with n = {n} and the seed {seed}")
        return cls(study, group, n, seed, store)

    def _settings(self) -> dict[str, Any]:
        """Return the run's settings as a user would give them, leaving out the defaults."""
        spec = self.group.spec
        files = {k: v for k, v in spec.custom_settings.items() if isinstance(v, ArrayFile)}
        entry = entry_of(spec, Block([self.n], [self.seed], certify=True))
        return {key: entry[key] for key in entry.keys() - {"n", "seeds"}} | files

    def _require(self, uses: Iterable[object]) -> None:
        """Raise an error unless this process has imported every plugin among `uses`."""
        loaded = {(plugin.kind, plugin.name) for plugin in PLUGINS.values()}
        for use in uses:
            if isinstance(use, PluginUse) and (use.kind, use.name) not in loaded:
                files = ", ".join(self.study.plugins) or "the file that defines it"
                raise QsweepError(f"this run uses the {use.kind} {use}; first import {files}")

    def instance(self) -> Instance:
        """Draw the run's data, teacher and initial weights."""
        self._require(value for _, value in self.group.ensemble)
        stored_arrays.load_arrays(self.store, [self.group.spec])
        settings = self._settings()
        own_keys = Ensemble.model_fields.keys() - self.group.spec.arguments().keys()
        keys = {*own_keys, *keys_named(settings, Model.model_fields)}
        with blas_threads(1):
            return Instance.draw(
                n=self.n, seed=self.seed, **{key: settings[key] for key in settings.keys() & keys}
            )

    def train(self, changes: Mapping[str, Any]) -> Run:
        """Train the run on one BLAS thread, as its job did, with `changes` to its settings."""
        recording = (
            self.group.recording if self.group.records([self.seed], [self.n])[0] else NOTHING
        )
        settings = self._settings()
        self._require(value for key, value in self.group.training if key not in changes)
        if "record" not in changes:
            self._require(recording.record)
            settings |= {"record": list(map(str, recording.record))}
            settings |= {"record_times": recording.record_times}
        if changes.keys() & {"max_steps", "max_time"}:  # a new budget replaces the old one
            settings = {key: settings[key] for key in settings.keys() - {"max_steps", "max_time"}}
        settings |= changes
        keys = {*training_keys(settings, Recording.from_dict(settings)), *Recording.model_fields}
        instance = self.instance()
        with blas_threads(1):
            return train(
                instance, **{key: settings[key] for key in settings.keys() & {*keys, *changes}}
            )


def warn_if_different(run: Run, stored: pd.Series) -> None:
    """Warn unless a run that was trained again has the numbers of its `stored` row."""
    for name in COMPARED if pd.notna(stored["outcome"]) else ():
        new, old = getattr(run, name), stored[name]
        if new != old and not (pd.isna(new) and pd.isna(old)):
            warnings.warn(
                f"this run's {name} is {new}, and the stored one is {old}. An edited plugin "
                "changes a run. So can another processor, release or number of threads, usually in "
                "its last digits only",
                stacklevel=3,
            )
            return
