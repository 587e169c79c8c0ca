"""From the sweep entries of a config to the groups of runs that they describe."""

import itertools
import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from decimal import Decimal
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BeforeValidator, Field, model_validator

from qsweep._util.coercion import before_float32
from qsweep._util.errors import QsweepError
from qsweep._util.validation import (
    Real,
    Section,
    to_choice,
    to_decimal,
    to_list,
    to_values,
    to_whole,
)
from qsweep.engines.default_threshold import with_threshold
from qsweep.engines.recording import Recording, training_of
from qsweep.engines.settings import Training
from qsweep.model.array_files import ArrayFile
from qsweep.model.model_settings import FILE_KEYS, MAX_SEED, Dimension, Ensemble, Model
from qsweep.plugins.plugin_registry import all_keys, keys_named
from qsweep.store.run_grid import Block, count
from qsweep.store.study import Group, Study
from qsweep.sweep import plugin_checks
from qsweep.sweep.config import Config
from qsweep.sweep.sample_sizes import Sizes
from qsweep.sweep.search_replay import new_search

MAX_GROUPS = 5000
MAX_RUNS = 20_000_000
SEARCH_SEEDS = 10_000  # the cap, where an entry with a precision gives none


def _to_ratio(value: object) -> Decimal:
    """A number that has been through float32 must not lose a sample by it."""
    number = to_decimal(value)
    meant = before_float32(float(number))
    return to_decimal(meant) if meant > float(number) else number


def _to_ratios(value: object) -> list[Decimal] | None:
    return None if value is None else sorted(set(map(_to_ratio, to_values(value))))


def _to_alphas(value: object) -> object:
    return "auto" if to_choice(value) == "auto" else _to_ratios(value)


def _to_sizes(value: object) -> list[int] | None:
    return None if value is None else list(map(to_whole, to_values(value)))


def _to_seeds(value: object) -> range | list[int]:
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


class Sweep(Section):
    """One grid. Any `model` or `training` key may stand here too."""

    d: Annotated[list[Dimension], BeforeValidator(to_values)] = Field(
        description="Input dimensions"
    )
    m_star: Annotated[list[Any], BeforeValidator(to_values)] = Field(
        default=[1], description="Teacher widths"
    )
    alpha: Annotated[list[Decimal] | Literal["auto"] | None, BeforeValidator(_to_alphas)] = Field(
        default=None, description="n = ⌊α·d⌋. `auto`, if no sample sizes are given"
    )
    n: Annotated[list[int] | None, BeforeValidator(_to_sizes)] = Field(
        default=None, description="Sample sizes, in place of `alpha`"
    )
    n_over_d2: Annotated[list[Decimal] | None, BeforeValidator(_to_ratios)] = Field(
        default=None, description="n/d², in place of `alpha`"
    )
    seeds: Annotated[Any, BeforeValidator(_to_seeds)] = Field(
        default=100, validate_default=True, description="A count, for seeds from 0 up, or a list"
    )
    precision: Real | None = Field(
        default=None,
        gt=0,
        description="[Search](thresholds.md#asking-for-a-precision) until the interval on "
        f"`alpha_half` has this half-width. `seeds` is then a cap, {SEARCH_SEEDS:,} if left out, "
        "and sizes are where to start",
    )
    train: bool = Field(default=True, description="`false` asks for certificates alone")
    certify: bool = Field(default=True, description="`false` skips the certificates")
    # These two are checked by `Config.recording_of`, which knows the plugins.
    record: Any = Field(
        default=None,
        description="[What to record](dynamics.md#recording) along these runs, in place of the top "
        "level's. `[]` is nothing",
    )
    record_times: Any = Field(default=None, description="Likewise, when")

    @model_validator(mode="after")
    def _coherent(self) -> Self:
        if sum(sizes is not None for sizes in (self.alpha, self.n, self.n_over_d2)) > 1:
            raise ValueError("give only one of alpha, n and n_over_d2")
        if not (self.train or self.certify):
            raise ValueError("train and certify are both false, which leaves nothing to do")
        return self


class _Wish(NamedTuple):
    precision: float
    block: Block

    @property
    def laxity(self) -> tuple[float, int]:
        """Of two wishes for the same search, the one with less of this holds."""
        return self.precision, -len(self.block.seeds)


def _axis(key: str, value: object) -> list[Any]:
    """The values that a setting takes in a grid. One that is itself a list needs a list of them."""
    own = all_keys().get(key)
    try:
        if key == "spectrum" or (own and own.kind is tuple):
            values = to_list(value)
            return values if any(isinstance(item, list | range) for item in values) else [value]
        values = to_values(value)
    except ValueError as error:
        raise QsweepError(f"{key}: {error}") from None
    return [ArrayFile.read(key, one) for one in values] if key in FILE_KEYS else values


def _settings(
    values: Mapping[str, Any], config: Config, recording: Recording
) -> tuple[Ensemble, Training, Recording]:
    """Of one combination. A key of a piece that it does not use is dropped."""
    training = training_of(values, recording)
    names = {*Ensemble.model_fields, *keys_named(values, Model.model_fields)}
    ensemble = Ensemble.parse({name: values[name] for name in values if name in names})
    if ensemble.inputs_file and training.online:
        raise QsweepError("online training draws fresh inputs, and an inputs_file has none")
    ensemble, training, recording = plugin_checks.labelled(
        ensemble, training, recording, config.versions
    )
    with config.code.serving():
        training = with_threshold(training, ensemble)
    return ensemble, training, recording


def _ignores_n(ensemble: Ensemble, training: Training) -> bool:
    """Whether no step and no start sees the n training samples."""
    blind_start = ensemble.init in ("identity", "gaussian", "warm")
    return training.online and training.batch_size is not None and blind_start


def _expand(
    entry: object, config: Config, notes: set[str]
) -> Iterator[tuple[Ensemble, Training, Block, float | None]]:
    """Each combination of an entry's settings, with its block and its precision."""
    Sweep.check_keys(entry, extra=[*Model.model_fields, *Training.model_fields, *all_keys()])
    shared = config.shared_settings()
    assert isinstance(entry, Mapping)
    sweep = Sweep.parse({key: entry[key] for key in entry if key in Sweep.model_fields})
    asked = config.recording_of(entry)
    settings = {**shared, **{key: entry[key] for key in entry if key not in Sweep.model_fields}}
    axes = {"d": sweep.d, "m_star": sweep.m_star}
    axes |= {key: _axis(key, value) for key, value in settings.items()}
    if math.prod(map(len, axes.values())) > MAX_GROUPS:
        raise QsweepError(f"more than {MAX_GROUPS:,} combinations of d, m_star and settings")
    sizes = Sizes({key: getattr(sweep, key) for key in ("n", "alpha", "n_over_d2")}, notes)
    searching = sweep.precision is not None
    seeds = range(SEARCH_SEEDS) if searching and "seeds" not in entry else sweep.seeds
    for combination in itertools.product(*axes.values()):
        values = dict(zip(axes, combination, strict=True))
        if values.get("teacher_file") and "m_star" not in entry:
            values["m_star"] = max(values["teacher_file"].rank, 1)
        ensemble, training, recording = _settings(values, config, asked)
        if sweep.train and (unfit := training.obstacle(ensemble)):
            raise QsweepError(unfit)
        obstacle = ensemble.why_no_certificate()
        if obstacle and not sweep.train:
            raise QsweepError(f"train is false, but there are no certificates: {obstacle}")
        if searching and sweep.train and training.threshold == 0:
            raise QsweepError("precision needs runs that can recover, but threshold is 0")
        ignores_n = _ignores_n(ensemble, training)
        if searching and sweep.train and ignores_n:
            raise QsweepError(
                "precision searches over n, which changes nothing for online steps with a "
                "batch_size; leave out batch_size, so that each step sees n samples"
            )
        trained = sizes.of(ensemble, searching, single=ignores_n) if sweep.train else []
        ensemble.check_size(max(trained, default=0))
        certify, in_d2 = sweep.certify and not obstacle, sweep.n_over_d2 is not None
        yield ensemble, training, Block(trained, seeds, certify, in_d2, recording), sweep.precision


def _add_searches(
    groups: Mapping[str, Group], wishes: Mapping[tuple[str, bool], _Wish], config: Config, room: int
) -> None:
    """They share equally the runs for which the fixed grids leave `room`."""
    for (key, _), (precision, block) in sorted(wishes.items()):
        most = room // len(wishes)
        search = new_search(groups[key], block, precision, config.fit.confidence, most)
        if not 0 < sum(search.progress.counts.values()) <= most:
            raise QsweepError(f"the sweeps together exceed {MAX_RUNS:,} runs")
        groups[key].searches.append(search)


def _together(recordings: Collection[Recording]) -> Recording:
    """All that they record, with their times if these are the same."""
    times = {one.record_times for one in recordings if one.record}
    # An observable may have a label for each group, and the last one stands for its column.
    entries = (name for one in recordings for name in one.record)
    record = list({str(name): name for name in entries}.values())
    shared = times.pop() if len(times) == 1 else None
    return Recording.from_dict({"record": record, "record_times": shared})


def resolve(config: Config) -> tuple[Study, list[str]]:
    """The study that a config describes, and notes for the user about it."""
    recordings: dict[str, tuple[int, Recording]] = {}  # by group, with the first entry that has it
    config.recording  # noqa: B018
    plugin_checks.check_names(config)
    config.shared_settings()
    groups: dict[str, Group] = {}
    notes: set[str] = set()
    least: Counter[str] = Counter()  # each group's largest block, to refuse early
    floor = 0
    wishes: dict[tuple[str, bool], _Wish] = {}  # by group, and whether for certificates alone
    for number, entry in enumerate(config.sweeps, 1):
        try:
            for ensemble, training, block, precision in _expand(entry, config, notes):
                new = Group(ensemble, training, [])
                group, seeds = groups.setdefault(new.key, new), len(block.seeds)
                if block.sizes and block.recording.record:
                    first, own = recordings.setdefault(new.key, (number, block.recording))
                    if own != block.recording:
                        raise QsweepError(
                            f"it shares settings with sweep {first}, so give both the same record "
                            "and record_times, or give one of them record: []"
                        )
                if precision is None:
                    group.blocks.append(block)
                else:
                    kind, wish, seeds = (new.key, not block.sizes), _Wish(precision, block), 1
                    wishes[kind] = min(wishes.get(kind, wish), wish, key=lambda w: w.laxity)
                growth = max(0, max(len(block.sizes), 1) * seeds - least[new.key])
                least[new.key] += growth
                floor += growth
                if floor > MAX_RUNS:
                    raise QsweepError(f"the study exceeds {MAX_RUNS:,} runs")
                if len(groups) > MAX_GROUPS:
                    raise QsweepError(f"the study exceeds {MAX_GROUPS:,} groups of settings")
        except QsweepError as error:
            raise QsweepError(f"sweep {number}: {error}") from None
    runs = 0
    for group in groups.values():
        runs += count(group.blocks, most=MAX_RUNS - runs)
        if runs > MAX_RUNS:
            raise QsweepError(f"the sweeps together exceed {MAX_RUNS:,} runs")
    _add_searches(groups, wishes, config, room=MAX_RUNS - runs)
    recording = _together([config.recording, *(own for _, own in recordings.values())])
    study = Study(sorted(groups.values(), key=Group.sort_key), recording, config.plugins)
    plugin_checks.check_uses(study, config)
    with config.code.serving():
        study.recording = plugin_checks.tried(study)
        notes.update(plugin_checks.needless_training(study))
    return study, sorted(notes | config.versions.changes)
