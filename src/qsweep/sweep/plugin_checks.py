"""What a sweep asks of users' pieces: names that fit its tables, and code that it can keep.

Trying a study's pieces on a small case, before any job starts.
"""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping

import numpy as np

from qsweep._util.errors import PluginError, QsweepError
from qsweep._util.machine import blas_threads
from qsweep.engines.recording import NAMES, Recording
from qsweep.engines.settings import Training
from qsweep.model.instance import Instance
from qsweep.model.model_settings import TINY_D, Ensemble, at_dimension
from qsweep.plugins.plugin_registry import PLUGINS, SHARED, PluginUse, all_keys
from qsweep.store import schemas
from qsweep.store.study import Group, Study
from qsweep.sweep.config import Config
from qsweep.sweep.plugin_versions import Versions

_TABLES = (schemas.RUNS, schemas.CELLS, schemas.THRESHOLDS, schemas.LIMITS)
_TAKEN = {"seeds", "train", "certify", *NAMES, "hessian_overlap"}.union(*(t.names for t in _TABLES))
_WRITE_IT = (
    "exists only in a notebook's cell or in the running script, which jobs cannot import. Put it "
    "in a file, with %%writefile pieces.py as the cell's first line, and add plugins: [pieces.py]"
)


def check_names(config: Config) -> None:
    """Keys and observables become columns."""
    files = config.code.files()
    for plugin in (plugin for plugin in PLUGINS.values() if plugin.file in files):
        names = plugin.keys.keys() - SHARED | (
            {plugin.name} if plugin.kind == "observable" else set()
        )
        clash = names & _TAKEN or {plugin.name} & all_keys().keys() & names
        if clash:
            raise QsweepError(
                f"{plugin.place}: {min(clash)} is taken, as a key or a column; rename it"
            )


def labelled(
    ensemble: Ensemble, training: Training, recording: Recording, versions: Versions
) -> tuple[Ensemble, Training, Recording]:
    """The same settings, with each piece known by the label of its present version.

    Args:
        ensemble: The model.
        training: How it is trained.
        recording: What is recorded.
        versions: Those of the study's plugins.
    """
    for name in ("sensing", "teacher", "inputs", "init"):  # others are probed with the sensing
        if isinstance(use := getattr(ensemble, name), PluginUse):
            ensemble = ensemble.model_copy(update={name: versions.labelled(use, ensemble)})
    for name in ("loss", "engine"):
        if isinstance(use := getattr(training, name), PluginUse):
            training = training.model_copy(update={name: versions.labelled(use, ensemble)})
    record = {str(name): name for name in recording.record}
    for use in recording.own:
        label = versions.labelled(
            PluginUse.of(use.plugin, training.observable_arguments), ensemble
        ).code
        record[use.name] = dataclasses.replace(use, code=label)
    if recording.own:
        recording = Recording.from_dict(dict(recording) | {"record": list(record.values())})
    return ensemble, training, recording


def check_uses(study: Study, config: Config) -> None:
    """That every piece comes from the config's plugins, and that every key reaches a piece."""
    specs, files = [group.spec for group in study.groups], config.code.files()
    for use in {*study.recording.own, *(use for spec in specs for use in spec.uses)}:
        if use.plugin.file not in files:
            advice = f"is not among the config's plugins; add plugins: [{use.plugin.file}]"
            raise QsweepError(f"the {use.kind} {use} {advice if use.plugin.file else _WRITE_IT}")
    entries = [entry for entry in config.sweeps if isinstance(entry, Mapping)]
    given = set(config.shared_settings()).union(*entries) & all_keys().keys()
    for key in sorted(given.difference(*(spec.arguments() for spec in specs))):
        owner = next(plugin for plugin in PLUGINS.values() if key in plugin.keys)
        raise QsweepError(f"{key} is a key of the {owner.kind} {owner.name}, which no sweep uses")


_STEPS = 3


def _try(ensemble: Ensemble, n: int, training: Training, recording: Recording) -> set[PluginUse]:
    """Pieces check themselves as they are used. Returns the observables that give arrays."""
    from qsweep.engines.objectives.objective_factory import objective_of
    from qsweep.engines.training import plugin_observables, trainer

    instance = Instance._from(ensemble, n, seed=0)
    instance.operator  # noqa: B018
    objective_of(instance, training)
    if isinstance(engine := training.engine, PluginUse):
        short = training.model_copy(
            update={"max_steps": _STEPS, "max_time": None, "threshold": 0.0}
        )
        run = trainer.Trainer(instance, short)
        while run.advance() is None:
            run.snapshot()  # which checks an optimiser's state
        if run.task.time <= run.task.rate and not np.isfinite(run.task.weights).all():
            raise engine.fault("returned NaN or infinite weights in its first step")
    start, arrays = instance.weights.T @ instance.weights / len(instance.weights), set()
    for use in recording.own:
        values = plugin_observables.observe(use, start[None], instance, training)
        if np.isnan(values).any():
            raise use.fault("returned NaN for the student at the start")
        arrays |= {use} if values.ndim > 1 else set()
    return arrays


def _smallest_size(group: Group) -> int:
    return min(
        (block.sizes[0] for block in group.all_blocks if block.sizes), default=group.ensemble.d
    )


def _try_group(group: Group, recording: Recording) -> set[PluginUse]:
    """A piece may need more room than a tiny case has. Only the study's own case condemns it."""
    tiny = at_dimension(group.ensemble, TINY_D)
    with contextlib.suppress(QsweepError):
        return _try(tiny, 2 * TINY_D**2, group.training, recording)
    return _try(group.ensemble, _smallest_size(group), group.training, recording)


def tried(study: Study) -> Recording:
    """Raises a PieceError, or returns the recording with what was learnt of its observables."""
    recording, seen, arrays = study.recording, set[object](), set[PluginUse]()
    for group in study.groups:  # by rising d
        observing = tuple(group.training.observable_arguments.items())
        uses: set[object] = {(use.plugin, use.arguments) for use in group.spec.uses}
        uses |= {(use.plugin, observing) for use in group.recording.own}
        if uses - seen:
            seen |= uses
            with blas_threads(1), np.errstate(all="ignore"):
                arrays |= _try_group(group, group.recording)
    names = {use.name for use in arrays}
    record = [
        dataclasses.replace(use, traits=("array",))
        if isinstance(use, PluginUse) and use.name in names
        else use
        for use in recording.record
    ]
    return Recording.from_dict(dict(recording) | {"record": record}) if arrays else recording


def needless_training(study: Study) -> Iterator[str]:
    """A note if A = 0 would count as recovered. Only teachers that may be so faint are drawn."""
    for group in study.groups:
        ensemble, threshold = group.ensemble, group.training.threshold
        size = ensemble.teacher_scale * max(ensemble.spectrum or [1.0])
        doubtful = threshold > 1e-3 * size**2 or ensemble.has_custom_teacher
        trained = any(block.sizes for block in group.all_blocks)
        if not (threshold and doubtful and trained and ensemble.d <= 512):
            continue
        bare = ensemble.model_copy(update={"init": "identity", "m": 1, "starts": 1})
        with contextlib.suppress(PluginError):  # its runs will say so
            if Instance._from(bare, 1, seed=0)._needs_no_training(threshold):
                yield (
                    f"at d = {ensemble.d} and m_star = {ensemble.m_star}, A = 0 already meets the "
                    f"threshold of {threshold:g}, so recovery says nothing; lower it"
                )
                return
