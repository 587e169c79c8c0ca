"""What a sweep asks of users' pieces: names that fit its tables, and code that it can keep."""

import dataclasses
from collections.abc import Mapping

from qsweep._util.errors import QsweepError
from qsweep.engines import registry
from qsweep.engines.recording import NAMES, Recording
from qsweep.engines.settings import Training
from qsweep.model import sensing
from qsweep.model.model_settings import Ensemble
from qsweep.plugins.bundle import Bundle
from qsweep.plugins.plugin_registry import PIECES, REGISTERED, SHARED, Use, all_keys
from qsweep.store import schemas
from qsweep.store.study import Study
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
    for piece in (piece for piece in PIECES.values() if piece.file in files):
        names = piece.keys.keys() - SHARED | ({piece.name} if piece.kind == "observable" else set())
        clash = names & _TAKEN or {piece.name} & all_keys().keys() & names
        if clash:
            raise QsweepError(
                f"{piece.place}: {min(clash)} is taken, as a key or a column; rename it"
            )


def _registered(name: str, path: str, code: Bundle, traits: tuple[str, ...] = ()) -> Use:
    module = path.partition(":")[0]
    if module == "__main__":
        raise QsweepError(f"{name} {_WRITE_IT}")
    return Use(REGISTERED, name, " ".join([code.code(code.require(module)), *traits]), (), traits)


def identified(ensemble: Ensemble, training: Training, code: Bundle) -> tuple[Ensemble, Training]:
    """With the code of a method or an operator that the user has entered in a registry."""
    engine, operator = training.engine, ensemble.sensing
    if isinstance(engine, str) and engine not in registry.BUILT_IN:
        traits = registry.traits_to_store(training.traits)
        use = _registered(engine, training.traits.method, code, traits)
        training = training.model_copy(update={"engine": use})
    if isinstance(operator, str) and operator not in sensing.BUILT_IN:
        use = _registered(operator, sensing.OPERATORS[operator], code)
        twins = (ensemble.operator.compiled, ensemble.operator.products)
        outside = [path for path in twins if path and not path.startswith("qsweep.")]
        codes = [use.code, *(_registered(operator, path, code).code for path in outside)]
        ensemble = ensemble.model_copy(
            update={"sensing": Use(REGISTERED, operator, " ".join(codes))}
        )
    return ensemble, training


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
        if isinstance(use := getattr(ensemble, name), Use):
            ensemble = ensemble.model_copy(update={name: versions.labelled(use, ensemble)})
    for name in ("loss", "engine"):
        if isinstance(use := getattr(training, name), Use):
            training = training.model_copy(update={name: versions.labelled(use, ensemble)})
    record = {str(name): name for name in recording.record}
    for use in recording.own:
        label = versions.labelled(Use.of(use.piece, training.observable_arguments), ensemble).code
        record[use.name] = dataclasses.replace(use, code=label)
    if recording.own:
        recording = Recording.from_dict(dict(recording) | {"record": list(record.values())})
    return ensemble, training, recording


def check_uses(study: Study, config: Config) -> None:
    """That every piece comes from the config's plugins, and that every key reaches a piece."""
    subjects, files = [group.subject for group in study.groups], config.code.files()
    for use in {*study.recording.own, *(use for subject in subjects for use in subject.uses)}:
        if use.kind != REGISTERED and use.piece.file not in files:
            advice = f"is not among the config's plugins; add plugins: [{use.piece.file}]"
            raise QsweepError(f"the {use.kind} {use} {advice if use.piece.file else _WRITE_IT}")
    entries = [entry for entry in config.sweeps if isinstance(entry, Mapping)]
    given = set(config.shared_settings()).union(*entries) & all_keys().keys()
    for key in sorted(given.difference(*(subject.arguments() for subject in subjects))):
        owner = next(piece for piece in PIECES.values() if key in piece.keys)
        raise QsweepError(f"{key} is a key of the {owner.kind} {owner.name}, which no sweep uses")
