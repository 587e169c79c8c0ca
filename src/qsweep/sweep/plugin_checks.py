"""Checks of a study's plugins, which are made before any job starts.

A plugin's names must not clash with the tables' columns, its code must be in a plugin file that
jobs can load, and it must pass a trial on a small case. The module also labels plugins with their
versions, and warns of a recovery threshold that the zero student already meets.
"""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping

import numpy as np

from qsweep._util.cores_and_memory import blas_threads
from qsweep._util.errors import PluginError, QsweepError
from qsweep.engines.recording_settings import NAMES, Recording
from qsweep.engines.settings import Training
from qsweep.model.instance import Instance
from qsweep.model.model_settings import TINY_D, Ensemble, at_dimension
from qsweep.model.plugin_sensing import is_blind
from qsweep.plugins.plugin_registry import PLUGINS, SHARED, Plugin, PluginUse, all_keys
from qsweep.store import schemas
from qsweep.store.study_definition import Group, Study
from qsweep.sweep.config import Config
from qsweep.sweep.plugin_versions import Versions

_TABLES = (schemas.RUNS, schemas.CELLS, schemas.THRESHOLDS, schemas.LIMITS)
# The config keys and column names that a plugin's keys and observables may not take.
_RESERVED_NAMES = {"seeds", "train", "certify", *NAMES, "hessian_overlap"}.union(
    *(t.names for t in _TABLES)
).difference(schemas.YIELDING)
# The end of the error message for a plugin that is defined in no file.
_NOT_IN_A_FILE = (
    "exists only in a notebook's cell or in the running script, which jobs cannot import. Put it "
    "in a file, with %%writefile my_plugins.py as the cell's first line, and add "
    "plugins: [my_plugins.py]"
)


def _columns_of(plugin: Plugin) -> set[str]:
    """Return the names of the columns that a plugin adds: its keys, and itself if an observable."""
    return plugin.keys.keys() - SHARED | ({plugin.name} if plugin.kind == "observable" else set())


def _plugins_of(config: Config) -> list[Plugin]:
    files = config.code.files()
    return [plugin for plugin in PLUGINS.values() if plugin.file in files]


def column_names(config: Config) -> set[str]:
    """Return the names of the columns that the config's plugins can add to its tables."""
    return set().union(*map(_columns_of, _plugins_of(config)))


def check_names(config: Config) -> None:
    """Raise QsweepError if a plugin's key or an observable's name is already a key or a column.

    Both become columns of the study's tables, so they must be unique. The columns `name` and
    `success` count only if the config uses qsweep's own keys of those names.
    """
    entries = [entry for entry in config.sweeps if isinstance(entry, Mapping)]
    named = "name" not in all_keys() and any("name" in entry for entry in entries)
    taken = _RESERVED_NAMES.union(["name"] * named, ["success"] * bool(config.fit.success))
    for plugin in _plugins_of(config):
        names = _columns_of(plugin)
        if clash := names & taken or {plugin.name} & all_keys().keys() & names:
            raise QsweepError(
                f"{plugin.place}: {min(clash)} is taken, as a key or a column; rename it"
            )


def label_plugins(
    ensemble: Ensemble, training: Training, recording: Recording, versions: Versions
) -> tuple[Ensemble, Training, Recording]:
    """Return the model, training and recording settings with each plugin's version label set.

    Args:
        ensemble: The model, whose sensing, teacher, inputs and start may be plugins.
        training: The training settings, whose loss and engine may be plugins.
        recording: What is recorded, which may include plugin observables.
        versions: The source of the labels for the study's plugins.
    """
    # The sensing comes first, because the labels of other plugins may depend on its label.
    for name in ("sensing", "teacher", "inputs", "init"):
        if isinstance(use := getattr(ensemble, name), PluginUse):
            ensemble = ensemble.model_copy(update={name: versions.labelled(use, ensemble)})
    for name in ("loss", "engine"):
        if isinstance(use := getattr(training, name), PluginUse):
            training = training.model_copy(update={name: versions.labelled(use, ensemble)})
    record = {str(name): name for name in recording.record}
    for use in recording.plugin_observables:
        label = versions.labelled(
            PluginUse.of(use.plugin, training.observable_arguments), ensemble
        ).code
        record[use.name] = dataclasses.replace(use, code=label)
    if recording.plugin_observables:
        recording = Recording.from_dict(dict(recording) | {"record": list(record.values())})
    return ensemble, training, recording


def check_uses(study: Study, config: Config) -> None:
    """Raise QsweepError for a plugin outside the config's plugin files, or for an unused key.

    A key is unused if the config sets it, and no sweep uses a plugin that takes it.
    """
    specs, files = [group.spec for group in study.groups], config.code.files()
    for use in {*study.recording.plugin_observables, *(use for spec in specs for use in spec.uses)}:
        if use.plugin.file not in files:
            advice = f"is not among the config's plugins; add plugins: [{use.plugin.file}]"
            raise QsweepError(
                f"the {use.kind} {use} {advice if use.plugin.file else _NOT_IN_A_FILE}"
            )
    entries = [entry for entry in config.sweeps if isinstance(entry, Mapping)]
    given = set(config.shared_settings()).union(*entries) & all_keys().keys()
    given -= {"name"} - column_names(config)  # an entry's name, beside another study's plugin
    for key in sorted(given.difference(*(spec.arguments() for spec in specs))):
        owner = next(plugin for plugin in PLUGINS.values() if key in plugin.keys)
        raise QsweepError(f"{key} is a key of the {owner.kind} {owner.name}, which no sweep uses")


_TRIAL_STEPS = 3  # how many steps a plugin optimiser takes in its trial


def _trial(ensemble: Ensemble, n: int, training: Training, recording: Recording) -> set[PluginUse]:
    """Call each plugin of these settings on an instance of n samples, so that faults are raised.

    What a plugin returns is validated whenever the plugin is called. Returns the plugin observables
    whose values are arrays, and not single numbers.
    """
    from qsweep.engines.objectives.objective_factory import objective_of
    from qsweep.engines.training import complex_runs, plugin_observables, trainer

    instance = Instance._from(ensemble, n, seed=0)
    instance.operator  # noqa: B018 (builds the sensing operator)
    real, real_training = complex_runs.in_real_form(instance, training)
    objective_of(real, real_training)
    if isinstance(engine := training.engine, PluginUse):
        short_training = real_training.model_copy(
            update={"max_steps": _TRIAL_STEPS, "max_time": None, "threshold": 0.0}
        )
        run = trainer.Trainer(real, short_training)
        while run.advance() is None:
            run.snapshot()  # taking a snapshot validates an optimiser's state
        if run.task.time <= run.task.rate and not np.isfinite(run.task.weights).all():
            raise engine.fault("returned NaN or infinite weights in its first step")
    start, array_observables = (
        instance.weights.conj().T @ instance.weights / len(instance.weights),
        set(),
    )
    for use in recording.plugin_observables:
        values = plugin_observables.observe(use, start[None], instance, training)
        if np.isnan(values).any():
            raise use.fault("returned NaN for the student at the start")
        array_observables |= {use} if values.ndim > 1 else set()
    return array_observables


def _smallest_size(group: Group) -> int:
    """Return the smallest sample size at which a group trains, or d if it trains at none."""
    return min(
        (block.sizes[0] for block in group.all_blocks if block.sizes), default=group.ensemble.d
    )


def _try_group(group: Group, recording: Recording) -> set[PluginUse]:
    """Try a group's plugins at a tiny dimension, and return the observables that give arrays.

    A sound plugin may need a larger case. So a failure is raised only if it happens again at the
    group's own dimension and smallest sample size.
    """
    tiny = at_dimension(group.ensemble, TINY_D)
    with contextlib.suppress(QsweepError):
        return _trial(tiny, 2 * TINY_D**2, group.training, recording)
    return _trial(group.ensemble, _smallest_size(group), group.training, recording)


def try_plugins(study: Study) -> Recording:
    """Try each of a study's plugins on a small case, and raise PluginError if one is faulty.

    Returns the study's recording settings, with the observables that give arrays marked as such.
    """
    recording, seen, array_observables = study.recording, set[object](), set[PluginUse]()
    for group in sorted(study.groups, key=Group.sort_key):  # so each is tried at its smallest d
        observable_arguments = tuple(group.training.observable_arguments.items())
        uses: set[object] = {(use.plugin, use.arguments) for use in group.spec.uses}
        uses |= {(use.plugin, observable_arguments) for use in group.recording.plugin_observables}
        if uses - seen:
            seen |= uses
            with blas_threads(1), np.errstate(all="ignore"):
                array_observables |= _try_group(group, group.recording)
    names = {use.name for use in array_observables}
    record = [
        dataclasses.replace(use, traits=("array",))
        if isinstance(use, PluginUse) and use.name in names
        else use
        for use in recording.record
    ]
    return (
        Recording.from_dict(dict(recording) | {"record": record})
        if array_observables
        else recording
    )


def with_blindness(ensemble: Ensemble) -> Ensemble:
    """Return the model, with its sensing plugin marked if that is blind and has no `visible`.

    The tables then leave out the errors of its runs, whichever release stored them.
    """
    use = ensemble.sensing
    if not (
        isinstance(use, PluginUse) and "visible" not in use.traits and is_blind(use, ensemble.d)
    ):
        return ensemble
    marked = dataclasses.replace(use, traits=(*use.traits, "blind"))
    return ensemble.model_copy(update={"sensing": marked})


def blindness_notes(study: Study) -> Iterator[str]:
    """Yield a note for each sensing plugin whose runs get no mse and no overlap."""
    for ensemble in (group.ensemble for group in study.groups if group.ensemble.is_blind):
        yield (
            f"the sensing {ensemble.sensing} never sees part of the matrix, so mse and overlap are "
            "left empty; give it a method visible(self, matrix) that returns the part it sees"
        )


def loose_threshold_notes(study: Study) -> Iterator[str]:
    """Yield one note if, in some group, the zero student A = 0 would already count as recovered.

    To save time, a teacher is drawn for this test only if d ≤ 512, and only if it is the user's own
    or its scale is small beside the threshold.
    """
    for group in study.groups:
        ensemble, threshold = group.ensemble, group.training.threshold
        teacher_size = ensemble.teacher_scale * max(ensemble.spectrum or [1.0])
        may_be_faint = threshold > 1e-3 * teacher_size**2 or ensemble.has_custom_teacher
        trained = any(block.sizes for block in group.all_blocks)
        if not (threshold and may_be_faint and trained and ensemble.d <= 512):
            continue
        simplest = ensemble.model_copy(update={"init": "identity", "m": 1, "starts": 1})
        with contextlib.suppress(PluginError):  # the group's runs will report the error
            if Instance._from(simplest, 1, seed=0)._needs_no_training(threshold):
                yield (
                    f"at d = {ensemble.d} and m_star = {ensemble.m_star}, A = 0 already meets the "
                    f"threshold of {threshold:g}, so recovery says nothing; lower it"
                )
                return
