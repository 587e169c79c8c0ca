"""Expanding the sweep entries of a config into a `Study`, which lists every run to compute.

Each combination of an entry's settings is a group. The entry gives that group either a block, which
is a fixed grid of sample sizes and seeds, or a search for a precision.
"""

import contextlib
import itertools
import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from decimal import Decimal
from typing import Annotated, Any, Literal, NamedTuple, Self

import pyarrow as pa
from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError, model_validator

from qsweep._util.errors import QsweepError
from qsweep._util.python_values import before_float32
from qsweep._util.settings_validation import (
    Real,
    Section,
    to_choice,
    to_decimal,
    to_list,
    to_values,
    to_whole,
)
from qsweep.analysis.fit_settings import Success
from qsweep.engines.default_loss_threshold import with_threshold
from qsweep.engines.recording_settings import Recording, training_of
from qsweep.engines.settings import Training
from qsweep.model.array_files import ArrayFile
from qsweep.model.model_settings import (
    CRITERIA,
    FILE_KEYS,
    LEAST_TRACE,
    MAX_SEED,
    UNIQUE,
    Dimension,
    Ensemble,
    Model,
    with_shares_of,
)
from qsweep.plugins.plugin_registry import all_keys, keys_named
from qsweep.store import schemas
from qsweep.store.run_identity import SETTING_NAMES
from qsweep.store.seed_and_size_sets import Block, count
from qsweep.store.study_definition import Group, Study
from qsweep.sweep import plugin_checks
from qsweep.sweep.config import Config
from qsweep.sweep.sample_sizes import SampleSizes
from qsweep.sweep.search_replay import new_search

# Limits on one study, as stated in docs/reference/config.md.
MAX_GROUPS = 5000
MAX_RUNS = 20_000_000
MAX_NAME = 60  # characters, of which more would not fit in a legend
# The most seeds that a search for a precision may use, if its entry does not give `seeds`.
SEARCH_SEEDS = 10_000


def _to_ratio(value: object) -> Decimal:
    """Parse a value of α or n/d² as a Decimal, undoing a downward rounding to float32.

    Otherwise 2.3, which float32 turns into 2.29999995, would lose a sample when n is floored.
    """
    number = to_decimal(value)
    intended = before_float32(float(number))
    return to_decimal(intended) if intended > float(number) else number


def _to_ratios(value: object) -> list[Decimal] | None:
    """Parse a number, list or range of α or n/d² into sorted, distinct Decimals. None stays."""
    return None if value is None else sorted(set(map(_to_ratio, to_values(value))))


def _to_alphas(value: object) -> object:
    """Parse the config key `alpha` into "auto", None or a sorted list of Decimals."""
    return "auto" if to_choice(value) == "auto" else _to_ratios(value)


def _to_sizes(value: object) -> list[int] | None:
    """Parse the config key `n` into a list of whole sample sizes. None stays None."""
    return None if value is None else list(map(to_whole, to_values(value)))


def _to_seeds(value: object) -> range | list[int]:
    """Parse the config key `seeds`: a count k gives range(k), and a list gives sorted seeds."""
    if isinstance(value, range) and value[MAX_RUNS:]:
        raise ValueError(f"a study may have at most {MAX_RUNS:,} runs")
    if isinstance(value, str) or not isinstance(value, Iterable):
        if not 1 <= to_whole(value) <= MAX_RUNS:
            raise ValueError(f"must be a count from 1 to {MAX_RUNS:,}, or a list of seeds")
        return range(to_whole(value))
    seeds = sorted(set(map(to_whole, to_values(value))))
    if seeds[0] < 0 or seeds[-1] > MAX_SEED:
        raise ValueError("each seed must be from 0 to 2⁶³ − 1")
    return seeds


def _to_entry_name(value: object) -> str | None:
    """Parse the config key `name` into one line of text. None stays None."""
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise ValueError("must be one text; to compare several names, write an entry for each")
    name = " ".join(str(value).split())
    if not 0 < len(name) <= MAX_NAME or not name.isprintable():
        raise ValueError(f"must have from 1 to {MAX_NAME} characters, all of them printable")
    return name


def _to_criteria(value: object) -> tuple[str, ...]:
    """Parse the setting `certify`, a boolean or some criteria, into a tuple of criteria."""
    with contextlib.suppress(ValidationError):
        return (UNIQUE,) * TypeAdapter(bool).validate_python(value)
    names = [] if value in ([], ()) else list(map(to_choice, to_list(value)))
    if not all(name in CRITERIA for name in names):
        raise ValueError(f"must be true, false, '{UNIQUE}', '{LEAST_TRACE}' or a list of those two")
    return tuple(name for name in CRITERIA if name in names)


class Sweep(Section):
    """One entry of the config's `sweeps`: a grid of dimensions, widths, sample sizes and seeds.

    An entry may also hold any `model` or `training` key, which is validated apart from this class.
    """

    name: Annotated[str | None, BeforeValidator(_to_entry_name)] = Field(
        default=None,
        description="A [name](../guides/exploring.md#naming-entries) for tables and legends, of "
        f"up to {MAX_NAME} characters. Entries with names share a panel. Renaming trains nothing",
    )
    d: Annotated[list[Dimension], BeforeValidator(to_values)] = Field(
        description="The dimension d of an input"
    )
    m_star: Annotated[list[Any], BeforeValidator(to_values)] = Field(
        default=[1], description="The teacher's width m*, which is its number of hidden units"
    )
    alpha: Annotated[list[Decimal] | Literal["auto"] | None, BeforeValidator(_to_alphas)] = Field(
        default=None,
        description="The sample ratio α, which gives n = ⌊α·d⌋ training samples. If no sample "
        "size is given, it is `auto`",
    )
    n: Annotated[list[int] | None, BeforeValidator(_to_sizes)] = Field(
        default=None, description="The number of training samples n, in place of `alpha`"
    )
    n_over_d2: Annotated[list[Decimal] | None, BeforeValidator(_to_ratios)] = Field(
        default=None,
        description="The number of training samples divided by d², in place of `alpha`",
    )
    seeds: Annotated[Any, BeforeValidator(_to_seeds)] = Field(
        default=100,
        validate_default=True,
        description="The random seeds, each of which gives one run at each sample size: a list, "
        "or a count for seeds from 0 up",
    )
    precision: Real | None = Field(
        default=None,
        gt=0,
        description="The half-width that you want for the interval on the half-recovery point, "
        "`alpha_half`. A [search](../science/thresholds.md#asking-for-a-precision) adds runs "
        f"until it is reached. `seeds` is then an upper limit, {SEARCH_SEEDS:,} if left out, and "
        "any sample sizes are starting points",
    )
    train: bool = Field(
        default=True,
        description="Whether to train students. With `false`, only certificates are computed",
    )
    certify: Annotated[Any, BeforeValidator(_to_criteria)] = Field(
        default=True,
        validate_default=True,
        description="Which certificates to compute. `unique`, or `true`, decides if the teacher is "
        "the only fit to the data. `least-trace` decides if it is the only fit of "
        "[least trace](../science/phase-retrieval.md#two-thresholds). A list asks for both, and "
        "`false` for none",
    )
    # `record` and `record_times` are validated by `Config.recording_of`, which knows the plugins.
    record: Any = Field(
        default=None,
        description="The [quantities to record](../guides/dynamics.md#recording) during this "
        "entry's runs, in place of the top-level `record`. `[]` records nothing",
    )
    record_times: Any = Field(
        default=None,
        description="The times at which to record this entry's runs, in place of the top-level "
        "`record_times`",
    )

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        """Refuse an entry that gives its sample sizes in two ways, or has nothing to compute."""
        if sum(sizes is not None for sizes in (self.alpha, self.n, self.n_over_d2)) > 1:
            raise ValueError("give only one of alpha, n and n_over_d2")
        if not (self.train or self.certify):
            raise ValueError("train and certify are both false, which leaves nothing to do")
        if self.precision and not self.train and UNIQUE not in self.certify:
            raise ValueError("precision without training is for uniqueness; add unique to certify")
        return self


class _SearchRequest(NamedTuple):
    """A sweep entry's request for a search in one group.

    Attributes:
        precision: The wanted half-width of the interval on the α at which half the seeds recover.
        block: The sample sizes to start from, and the seeds that the search may use.
    """

    precision: float
    block: Block

    @property
    def priority(self) -> tuple[float, int]:
        """A sort key for competing requests: the tightest precision first, then the most seeds."""
        return self.precision, -len(self.block.seeds)


def _axis_values(key: str, value: object) -> list[Any]:
    """Return the list of values that the setting `key` takes across a sweep entry's grid.

    A setting whose single value is itself a list, such as `spectrum`, has several values only if it
    is given a list of lists. The files that `teacher_file` and `inputs_file` name are read.
    """
    plugin_key = all_keys().get(key)
    try:
        if key == "spectrum" or (plugin_key and plugin_key.kind is tuple):
            values = to_list(value)
            return values if any(isinstance(item, list | range) for item in values) else [value]
        values = to_values(value)
    except ValueError as error:
        raise QsweepError(f"{key}: {error}") from None
    return [ArrayFile.read(key, path) for path in values] if key in FILE_KEYS else values


def _parse_settings(
    values: Mapping[str, Any], config: Config, recording: Recording
) -> tuple[Ensemble, Training, Recording]:
    """Return the model, training and recording settings for one combination of an entry's values.

    Each plugin is labelled with its current version, and a default recovery threshold is filled in.
    Keys of plugins that the combination does not use are dropped.
    """
    values = with_shares_of(values["d"], values)
    training = training_of(values, recording)
    # Where a plugin has a key called `field`, that key is the plugin's.
    own_keys = Ensemble.model_fields.keys() - (
        plugin_checks.column_names(config) & all_keys().keys()
    )
    names = {*own_keys, *keys_named(values, Model.model_fields)}
    ensemble = Ensemble.parse({name: values[name] for name in values if name in names})
    if ensemble.inputs_file and training.online:
        raise QsweepError("online training draws fresh inputs, and an inputs_file has none")
    ensemble, training, recording = plugin_checks.label_plugins(
        ensemble, training, recording, config.versions
    )
    with config.code.serving():
        training = with_threshold(training, ensemble)
        ensemble = plugin_checks.with_blindness(ensemble)
    return ensemble, training, recording


def _ignores_n(ensemble: Ensemble, training: Training) -> bool:
    """Return whether the sample size n has no effect on a run.

    This is so when every step draws a fresh batch of a fixed size, and neither the initial
    weights nor the weight decay depend on the training samples.
    """
    start_ignores_data = ensemble.init in ("identity", "gaussian", "warm")
    fixed_batches = training.online and training.batch_size is not None
    return fixed_batches and start_ignores_data and not training.weight_decay_times_n


def _expand_entry(
    entry: object, config: Config, notes: set[str]
) -> Iterator[tuple[Group, Block, float | None]]:
    """Validate a sweep entry, and yield each combination of its settings.

    Each item holds a group with no runs yet, the block of sample sizes and seeds, and the precision
    to search for, which is None for a fixed grid. Notes for the user go in `notes`.
    """
    Sweep.check_keys(entry, extra=[*Model.model_fields, *Training.model_fields, *all_keys()])
    shared = config.shared_settings()
    assert isinstance(entry, Mapping)
    # Where a plugin has a key called `name`, that key is the plugin's.
    own_keys = Sweep.model_fields.keys() - (plugin_checks.column_names(config) & all_keys().keys())
    sweep = Sweep.parse({key: entry[key] for key in entry if key in own_keys})
    entry_recording = config.recording_of(entry)
    settings = {**shared, **{key: entry[key] for key in entry if key not in own_keys}}
    axes = {"d": sweep.d, "m_star": sweep.m_star}
    axes |= {key: _axis_values(key, value) for key, value in settings.items()}
    if math.prod(map(len, axes.values())) > MAX_GROUPS:
        raise QsweepError(
            f"more than {MAX_GROUPS:,} combinations of d, m_star and settings; list fewer values"
        )
    sizes = SampleSizes({key: getattr(sweep, key) for key in ("n", "alpha", "n_over_d2")}, notes)
    searching = sweep.precision is not None
    seeds = range(SEARCH_SEEDS) if searching and "seeds" not in entry else sweep.seeds
    for combination in itertools.product(*axes.values()):
        values = dict(zip(axes, combination, strict=True))
        if values.get("teacher_file") and "m_star" not in entry:
            values["m_star"] = max(values["teacher_file"].rank, 1)
        ensemble, training, recording = _parse_settings(values, config, entry_recording)
        if sweep.train and (why_no_training := training.obstacle(ensemble)):
            raise QsweepError(why_no_training)
        obstacle = ensemble.why_no_certificate()
        if obstacle and LEAST_TRACE in sweep.certify:
            raise QsweepError(f"certify asks for {LEAST_TRACE}, but {obstacle}")
        if obstacle and not sweep.train:
            raise QsweepError(f"train is false, but there are no certificates: {obstacle}")
        if searching and sweep.train and training.threshold == 0 and not config.fit.success:
            raise QsweepError("precision needs runs that can recover, but threshold is 0")
        ignores_n = _ignores_n(ensemble, training)
        if searching and sweep.train and ignores_n:
            raise QsweepError(
                "precision searches over n, which changes nothing for online steps with a "
                "batch_size; leave out batch_size, so that each step sees n samples"
            )
        trained_sizes = sizes.of(ensemble, searching, single=ignores_n) if sweep.train else []
        ensemble.check_size(max(trained_sizes, default=0))
        criteria, in_d2 = () if obstacle else sweep.certify, sweep.n_over_d2 is not None
        yield (
            Group(ensemble, training, [], name=sweep.name),
            Block(
                trained_sizes, seeds, UNIQUE in criteria, in_d2, recording, LEAST_TRACE in criteria
            ),
            sweep.precision,
        )


def _add_searches(
    groups: Mapping[str, Group],
    requests: Mapping[tuple[str, bool], _SearchRequest],
    config: Config,
    room: int,
) -> None:
    """Add a search to its group for each request, giving each an equal share of `room` runs.

    `room` is what the fixed grids leave of the limit on a study's runs.
    """
    for (key, _), (precision, block) in sorted(requests.items()):
        max_runs = room // len(requests)
        search = new_search(groups[key], block, precision, config.fit, max_runs)
        if not 0 < sum(search.progress.counts.values()) <= max_runs:
            raise QsweepError(f"the sweeps together exceed {MAX_RUNS:,} runs; split the study")
        groups[key].searches.append(search)


def _combined_recording(recordings: Collection[Recording]) -> Recording:
    """Return one recording that names everything that any of `recordings` records.

    The result has `record_times` only if all those that record anything have the same times.
    """
    times = {recording.record_times for recording in recordings if recording.record}
    # A plugin observable may have another version label in each group. It gets only one column, for
    # which the last label is kept.
    entries = (name for recording in recordings for name in recording.record)
    record = list({str(name): name for name in entries}.values())
    shared_times = times.pop() if len(times) == 1 else None
    return Recording.from_dict({"record": record, "record_times": shared_times})


def _check_success(success: Success, study: Study) -> None:
    """Raise QsweepError unless every run of the study will have the column that `success` tests."""
    schema = schemas.Keys(group.spec for group in study.groups).added_to(
        schemas.runs(study.recording)
    )
    numeric = [
        f.name for f in schema if pa.types.is_floating(f.type) or pa.types.is_integer(f.type)
    ]
    if (column := success.column) not in numeric:
        results = [name for name in numeric if name not in SETTING_NAMES]
        raise QsweepError(
            f"fit.success.column: the table of runs has no column of numbers called {column!r}. "
            f"Choose one of {', '.join(results)}, or add an observable to record"
        )
    for group in study.groups if column in study.recording.scalars else ():
        if any(column not in grid.recording.names for grid in group.work()):
            raise QsweepError(
                f"fit.success tests {column}, which some runs do not record; add it to the record "
                "of every sweep entry"
            )


def resolve(config: Config) -> tuple[Study, list[str]]:
    """Expand a config into the study that it describes, and return it with notes for the user.

    Every setting is validated, and each plugin is tried on a small case. A mistake, or a study over
    the limits on runs and groups, raises QsweepError.
    """
    # By group key: the number of the first entry that records in the group, and what it records.
    recordings: dict[str, tuple[int, Recording]] = {}
    config.recording  # noqa: B018 (loads the plugin files, and validates `record`)
    plugin_checks.check_names(config)
    config.shared_settings()
    groups: dict[str, Group] = {}
    names: dict[str | None, int] = {None: 0}  # each name's place in the config
    notes: set[str] = set()
    # The sizes of the groups' largest blocks add up to a lower bound on the number of runs, by
    # which an oversized study is refused before it is expanded in full.
    largest_block: Counter[str] = Counter()
    min_runs = 0
    # Keyed by the group's key, and by whether the search uses certificates alone.
    requests: dict[tuple[str, bool], _SearchRequest] = {}
    for number, entry in enumerate(config.sweeps, 1):
        try:
            for new_group, block, precision in _expand_entry(entry, config, notes):
                group, seeds = groups.setdefault(new_group.key, new_group), len(block.seeds)
                if new_group.name and group.name not in (None, new_group.name):
                    raise QsweepError(
                        f"it shares settings with the sweep named {group.name!r}, so its runs "
                        f"cannot be named {new_group.name!r} too; give both the same name"
                    )
                group.name = group.name or new_group.name
                names.setdefault(group.name, len(names))
                if block.sizes and block.recording.record:
                    first_entry, group_recording = recordings.setdefault(
                        new_group.key, (number, block.recording)
                    )
                    if group_recording != block.recording:
                        raise QsweepError(
                            f"it shares settings with sweep {first_entry}, so give both the same "
                            "record and record_times, or give one of them record: []"
                        )
                if precision is None:
                    group.blocks.append(block)
                else:
                    search_key, request, seeds = (
                        (new_group.key, not block.sizes),
                        _SearchRequest(precision, block),
                        1,
                    )
                    requests[search_key] = min(
                        requests.get(search_key, request), request, key=lambda r: r.priority
                    )
                growth = max(0, max(len(block.sizes), 1) * seeds - largest_block[new_group.key])
                largest_block[new_group.key] += growth
                min_runs += growth
                if min_runs > MAX_RUNS:
                    raise QsweepError(f"the study exceeds {MAX_RUNS:,} runs; split it")
                if len(groups) > MAX_GROUPS:
                    raise QsweepError(f"the study exceeds {MAX_GROUPS:,} groups; split it")
        except QsweepError as error:
            raise QsweepError(f"sweep {number}: {error}") from None
    runs = 0
    for group in groups.values():
        runs += count(group.blocks, most=MAX_RUNS - runs)
        if runs > MAX_RUNS:
            raise QsweepError(f"the sweeps together exceed {MAX_RUNS:,} runs; split the study")
    _add_searches(groups, requests, config, room=MAX_RUNS - runs)
    recording = _combined_recording(
        [config.recording, *(group_recording for _, group_recording in recordings.values())]
    )
    ordered = sorted(groups.values(), key=lambda group: (names[group.name], group.sort_key()))
    study = Study(ordered, recording, config.plugins)
    plugin_checks.check_uses(study, config)
    with config.code.serving():
        study.recording = plugin_checks.try_plugins(study)
        notes.update(plugin_checks.loose_threshold_notes(study))
        notes.update(plugin_checks.blindness_notes(study))
    if config.fit.success:
        _check_success(config.fit.success, study)
    return study, sorted(notes | config.versions.changes)
