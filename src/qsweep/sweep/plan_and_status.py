"""The texts of `qsweep plan`, `status` and `merge`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from qsweep._util.machine import available_cores
from qsweep.engines.choice import WHAT_A_GPU_TAKES
from qsweep.engines.settings import OUTCOMES
from qsweep.plugins.watchdog import naming_slow_calls
from qsweep.store.merging import Merged
from qsweep.store.run_grid import Block
from qsweep.store.shards import Store
from qsweep.store.study import Study, entry_of
from qsweep.sweep import jobs, search_replay
from qsweep.sweep.config import Config
from qsweep.sweep.costs import estimates
from qsweep.sweep.former_defaults import tell_of_passed_over
from qsweep.sweep.jobs import checked_study
from qsweep.sweep.orphans import orphans, outdated
from qsweep.sweep.pending_work import Survey, survey
from qsweep.sweep.search_forecast import forecast

_MOST_ENTRIES = 30


def duration(seconds: float) -> str:
    for unit, length in [("days", 86400), ("h", 3600), ("min", 60)]:
        if seconds >= 3 * length:
            return f"{seconds / length:,.1f} {unit}"
    return f"{seconds:.1f} s"


def _size(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"


def _lines(rows: Sequence[tuple[str, object]]) -> str:
    return "\n".join(f"{name + ':':<17}{value}" for name, value in rows)


def _seconds(plans: Sequence[Sequence[jobs.Job]], gpu: bool) -> list[float]:
    return [sum(job.seconds for job in own if bool(job.gpu_bytes) == gpu) for own in plans]


def _gpu_needs(plans: Sequence[Sequence[jobs.Job]]) -> list[tuple[str, str]]:
    sizes = [job.gpu_bytes for job in plans[-1] if job.gpu_bytes]
    if not sizes:
        return [("GPU time", f"none: {WHAT_A_GPU_TAKES}, and certificates, if they are large")]
    time = _span(_seconds(plans, gpu=True), duration)
    return [
        ("GPU time", f"about {time} of an H100, in {len(sizes):,} of the jobs"),
        ("GPU memory", f"about {_size(max(sizes))} for the largest job"),
    ]


def _span(values: Iterable[float], show: Callable[[float], str] = "{:,}".format) -> str:
    """One figure, or a range where searches leave it open."""
    return " to ".join(dict.fromkeys(map(show, sorted(values))))


def _outlook(study: Study, store: Store, found: Survey) -> list[tuple[Study, Survey]]:
    """The finished study or, while that is not known, about the smallest and the largest."""
    if study.is_settled:
        return [(study, found)]
    ends = [forecast(study, store, most) for most in (False, True)]
    return [(end, survey(end, store)) for end in ends]


def _searches(study: Study) -> list[tuple[str, str]]:
    if not study.searches:
        return []
    lines, ended = search_replay.reports(study), sum(s.progress.ended for _, s in study.searches)
    more = [f"and {len(lines) - _MOST_ENTRIES:,} more"] * (len(lines) > _MOST_ENTRIES)
    heading = f"{ended:,} of {len(lines):,} ended"
    return [("Searches", "\n  ".join([heading, *lines[:_MOST_ENTRIES], *more]))]


@naming_slow_calls()
def plan(config: Config) -> str:
    study, store = checked_study(config), Store(Path(config.output))
    found = survey(study := search_replay.so_far(study, store), store)
    tell_of_passed_over(study, store, found)
    outlook = _outlook(study, store, found)
    plans = [jobs.pack(end.pending, config, available_cores()) for _, end in outlook]
    packed, largest = plans[-1], outlook[-1][0]
    longest = max((job.seconds for job in packed), default=0.0)
    memory = max((job.memory_bytes for job in packed), default=0.0) + estimates.WORKER_BYTES
    disk = sum(estimates.disk_bytes(spec, grid) for spec, grid in largest.work)
    counts = {
        kind: f"{_span(end.wanted[kind] for _, end in outlook)} ({found.done[kind]:,} stored)"
        for kind in ("runs", "certificates")
    }
    batches = f"{len(packed):,} to run, the longest about {duration(longest)}"
    return _lines(
        [
            ("Output", config.output),
            ("Groups", f"{len(study.groups):,}"),
            ("Runs", counts["runs"]),
            ("Certified seeds", counts["certificates"]),
            ("Jobs", batches if study.is_settled else "in rounds, as the searches ask for them"),
            ("CPU time", f"about {_span(_seconds(plans, gpu=False), duration)}"),
            ("Memory", f"about {_size(memory)} for the largest job"),
            *(_gpu_needs(plans) if config.jobs.device == "cuda" else []),
            ("Disk", f"about {_size(disk)} in all"),
            *_searches(study),
        ]
    )


@naming_slow_calls()
def status(config: Config) -> str:
    study, store = checked_study(config), Store(Path(config.output))
    found = survey(study := search_replay.so_far(study, store), store, details=True)
    tell_of_passed_over(study, store, found)
    ends = [end for _, end in _outlook(study, store, found)]
    if config.jobs.device == "cuda":
        plans = [jobs.pack(end.pending, config, 1) for end in ends]
        left, on_gpu = _seconds(plans, gpu=False), _seconds(plans, gpu=True)
    else:
        left, on_gpu = [sum(estimates.total_seconds(*work) for work in e.pending) for e in ends], []
        if found.estimated_seconds > 1:  # correct the model by how it has done so far
            left = [seconds * found.spent_seconds / found.estimated_seconds for seconds in left]
    counts = {
        kind: f"{found.done[kind]:,} done, "
        f"{_span(end.wanted[kind] - end.done[kind] for end in ends)} left"
        for kind in ("runs", "certificates")
    }
    outcomes = [f"{found.outcomes[name]:,} {name}" for name in OUTCOMES if found.outcomes[name]]
    others = _unasked(list(orphans(study, store, config.shared_settings(), config.versions)))
    others += _outdated(study, store, config)
    return (
        _lines(
            [
                ("Runs", counts["runs"]),
                ("Certified seeds", counts["certificates"]),
                ("Saved midway", f"{found.checkpoints:,}"),
                ("Outcomes", ", ".join(outcomes) or "none yet"),
                ("CPU time spent", duration(found.spent_seconds)),
                ("CPU time left", f"about {_span(left, duration)}" if any(left) else "none"),
                *[("GPU time left", f"about {_span(on_gpu, duration)}")] * any(on_gpu),
                *_searches(study),
            ]
        )
        + others
    )


def _outdated(study: Study, store: Store, config: Config) -> str:
    count = outdated(study, store, config.versions) if (store.root / "code").is_dir() else 0
    return (
        f"\n\nThe store also has {count:,} results of other versions of your plugins. Their code "
        f"is in {store.root / 'code'}, and restoring it brings them back."
    ) * bool(count)


def _flow(entry: Mapping[str, Any]) -> str:
    return yaml.safe_dump(dict(entry), default_flow_style=True, sort_keys=False, width=1e9).strip()


def _unasked(entries: Sequence[tuple[int, Mapping[str, Any]]]) -> str:
    if not entries:
        return ""
    total, more = sum(count for count, _ in entries), len(entries) - _MOST_ENTRIES
    lines = [
        f"\n\nThe store also has {total:,} results that the config does not ask for. "
        "To show them, add under `sweeps`:",
        *(f"  - {_flow(entry)}  # {count:,}" for count, entry in entries[:_MOST_ENTRIES]),
        *[f"  # and {more:,} more entries, which appear once these are added"] * (more > 0),
    ]
    return "\n".join(lines)


def merged(folder: Path, result: Merged, damaged: Mapping[Path, str]) -> str:
    names = {"certificates": "certified seeds", "checkpoints": "runs saved midway"}
    added, known = (
        ", ".join(f"{count:,} {names.get(kind, kind)}" for kind, count in counts.items() if count)
        for counts in (result.added, result.known)
    )
    lines = [f"{folder}: added {added or 'nothing'}" + f"; {known} were here already" * bool(known)]
    lines += [f"  Left out: {path} {why}" for path, why in damaged.items()]
    if result.conflicts:
        lines.append(f"  {len(result.conflicts):,} results disagree, and ours are kept:")
    for spec, ours, theirs in result.conflicts[:_MOST_ENTRIES]:
        block = Block([ours["n"]] if spec.training else [], [ours["seed"]], certify=True)
        entry = entry_of(spec, block) | {"seeds": [ours["seed"]]}
        here, there = (
            ", ".join(f"{name} {row[name]}" for name in row if row[name] != other[name])
            for row, other in [(ours, theirs), (theirs, ours)]
        )
        lines.append(f"  - {_flow(entry)}: {here} here; {there} there")
    return "\n".join(lines)
