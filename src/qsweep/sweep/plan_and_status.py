"""The texts that the commands `qsweep plan`, `qsweep status` and `qsweep merge` print."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from qsweep._util.cores_and_memory import available_cores
from qsweep.engines.settings import OUTCOMES
from qsweep.engines.solver_choice import WHAT_A_GPU_TAKES
from qsweep.plugins.slow_call_watchdog import naming_slow_calls
from qsweep.store.merging import Merged
from qsweep.store.seed_and_size_sets import Block
from qsweep.store.shards import Store
from qsweep.store.study_definition import Study, entry_of
from qsweep.sweep import jobs, search_replay
from qsweep.sweep.config import Config
from qsweep.sweep.costs import estimates
from qsweep.sweep.former_defaults import warn_of_former_defaults
from qsweep.sweep.jobs import checked_study
from qsweep.sweep.orphaned_runs import count_outdated, orphans
from qsweep.sweep.pending_work import Survey, survey
from qsweep.sweep.search_forecast import forecast

_MAX_LISTED = 30  # the most searches, sweep entries or conflicts that are listed


def duration(seconds: float) -> str:
    """Format a number of seconds in days, hours, minutes or seconds, as in "4.5 h"."""
    for unit, length in [("days", 86400), ("h", 3600), ("min", 60)]:
        if seconds >= 3 * length:
            return f"{seconds / length:,.1f} {unit}"
    return f"{seconds:.1f} s"


def _format_bytes(size: float) -> str:
    """Format a number of bytes in GB or, below one gigabyte, in MB."""
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"


def _format_rows(rows: Sequence[tuple[str, object]]) -> str:
    """Format (name, value) pairs as lines of "name: value", with the values aligned."""
    return "\n".join(f"{name + ':':<17}{value}" for name, value in rows)


def _total_seconds(plans: Sequence[Sequence[jobs.Job]], gpu: bool) -> list[float]:
    """Return, for each list of jobs, the estimated seconds of its GPU jobs or of its CPU jobs."""
    return [sum(job.seconds for job in plan if bool(job.gpu_bytes) == gpu) for plan in plans]


def _gpu_rows(plans: Sequence[Sequence[jobs.Job]]) -> list[tuple[str, str]]:
    """Return the (name, text) rows of `qsweep plan` that give the GPU time and GPU memory.

    `plans` holds a list of jobs for each way in which the study may end, with the largest last.
    """
    sizes = [job.gpu_bytes for job in plans[-1] if job.gpu_bytes]
    if not sizes:
        return [("GPU time", f"none: {WHAT_A_GPU_TAKES}, and certificates, if they are large")]
    time = _format_range(_total_seconds(plans, gpu=True), duration)
    return [
        ("GPU time", f"about {time} of an H100, in {len(sizes):,} of the jobs"),
        ("GPU memory", f"about {_format_bytes(max(sizes))} for the largest job"),
    ]


def _format_range(values: Iterable[float], show: Callable[[float], str] = "{:,}".format) -> str:
    """Format the values as a range, "low to high", or as one figure if they are shown alike."""
    return " to ".join(dict.fromkeys(map(show, sorted(values))))


def _possible_studies(study: Study, store: Store, current: Survey) -> list[tuple[Study, Survey]]:
    """Return the studies that this one may grow into, each with a survey of its pending work.

    If every search for a precision has ended, the result is the study itself with its `current`
    survey. Otherwise it is a low and a high forecast of what the searches will ask for.
    """
    if study.is_settled:
        return [(study, current)]
    forecasts = [forecast(study, store, most) for most in (False, True)]
    return [(possible, survey(possible, store)) for possible in forecasts]


def _search_rows(study: Study) -> list[tuple[str, str]]:
    """Return the (name, text) row on each search's progress, in a list that may be empty."""
    if not study.searches:
        return []
    lines, ended = (
        search_replay.reports(study),
        sum(search.progress.ended for _, search in study.searches),
    )
    more = [f"and {len(lines) - _MAX_LISTED:,} more"] * (len(lines) > _MAX_LISTED)
    heading = f"{ended:,} of {len(lines):,} ended"
    return [("Searches", "\n  ".join([heading, *lines[:_MAX_LISTED], *more]))]


@naming_slow_calls()
def plan(config: Config) -> str:
    """Return the text of `qsweep plan`: a study's size, and the time, memory and disk it needs."""
    study, store = checked_study(config), Store(Path(config.output))
    current = survey(study := search_replay.so_far(study, store), store)
    warn_of_former_defaults(study, store, current)
    outlook = _possible_studies(study, store, current)
    plans = [jobs.pack(possible.pending, config, available_cores()) for _, possible in outlook]
    packed, largest = plans[-1], outlook[-1][0]
    longest = max((job.seconds for job in packed), default=0.0)
    memory = max((job.memory_bytes for job in packed), default=0.0) + estimates.WORKER_BYTES
    disk = sum(estimates.disk_bytes(spec, grid) for spec, grid in largest.work)
    counts = {
        kind: f"{_format_range(possible.wanted[kind] for _, possible in outlook)} "
        f"({current.done[kind]:,} stored)"
        for kind in ("runs", "certificates")
    }
    job_summary = f"{len(packed):,} to run, the longest about {duration(longest)}"
    return _format_rows(
        [
            ("Output", config.output),
            ("Groups", f"{len(study.groups):,}"),
            ("Runs", counts["runs"]),
            ("Certified seeds", counts["certificates"]),
            (
                "Jobs",
                job_summary if study.is_settled else "in rounds, as the searches ask for them",
            ),
            ("CPU time", f"about {_format_range(_total_seconds(plans, gpu=False), duration)}"),
            ("Memory", f"about {_format_bytes(memory)} for the largest job"),
            *(_gpu_rows(plans) if config.jobs.device == "cuda" else []),
            ("Disk", f"about {_format_bytes(disk)} in all"),
            *_search_rows(study),
        ]
    )


@naming_slow_calls()
def status(config: Config) -> str:
    """Return the text of `qsweep status`: the work done and left, outcomes, and CPU time.

    The text ends with notes on stored results that the config does not ask for.
    """
    study, store = checked_study(config), Store(Path(config.output))
    current = survey(study := search_replay.so_far(study, store), store, details=True)
    warn_of_former_defaults(study, store, current)
    surveys = [possible for _, possible in _possible_studies(study, store, current)]
    if config.jobs.device == "cuda":
        plans = [jobs.pack(possible.pending, config, 1) for possible in surveys]
        left, on_gpu = _total_seconds(plans, gpu=False), _total_seconds(plans, gpu=True)
    else:
        left, on_gpu = (
            [
                sum(estimates.total_seconds(*work) for work in possible.pending)
                for possible in surveys
            ],
            [],
        )
        if current.estimated_seconds > 1:  # scale by measured over estimated time so far
            left = [seconds * current.spent_seconds / current.estimated_seconds for seconds in left]
    counts = {
        kind: f"{current.done[kind]:,} done, "
        f"{_format_range(possible.wanted[kind] - possible.done[kind] for possible in surveys)} left"
        for kind in ("runs", "certificates")
    }
    outcomes = [f"{current.outcomes[name]:,} {name}" for name in OUTCOMES if current.outcomes[name]]
    notes = _orphans_note(list(orphans(study, store, config.shared_settings(), config.versions)))
    notes += _outdated_note(study, store, config)
    return (
        _format_rows(
            [
                ("Runs", counts["runs"]),
                ("Certified seeds", counts["certificates"]),
                ("Saved midway", f"{current.checkpoints:,}"),
                ("Outcomes", ", ".join(outcomes) or "none yet"),
                ("CPU time spent", duration(current.spent_seconds)),
                (
                    "CPU time left",
                    f"about {_format_range(left, duration)}" if any(left) else "none",
                ),
                *[("GPU time left", f"about {_format_range(on_gpu, duration)}")] * any(on_gpu),
                *_search_rows(study),
            ]
        )
        + notes
    )


def _outdated_note(study: Study, store: Store, config: Config) -> str:
    """Return a note that counts the stored results of other plugin versions, or "" if none."""
    count = count_outdated(study, store, config.versions) if (store.root / "code").is_dir() else 0
    return (
        f"\n\nThe store also has {count:,} results of other versions of your plugins. Their code "
        f"is in {store.root / 'code'}, and restoring it brings them back."
    ) * bool(count)


def _inline_yaml(entry: Mapping[str, Any]) -> str:
    """Format a sweep entry as one line of YAML, such as `{d: 8, m_star: 1}`."""
    return yaml.safe_dump(dict(entry), default_flow_style=True, sort_keys=False, width=1e9).strip()


def _orphans_note(entries: Sequence[tuple[int, Mapping[str, Any]]]) -> str:
    """Return a note on stored results that the config does not ask for, or "" if there are none.

    The note lists the sweep entries that would include those results. `entries` holds each such
    entry after its number of results.
    """
    if not entries:
        return ""
    total, more = sum(count for count, _ in entries), len(entries) - _MAX_LISTED
    lines = [
        f"\n\nThe store also has {total:,} results that the config does not ask for. "
        "To show them, add under `sweeps`:",
        *(f"  - {_inline_yaml(entry)}  # {count:,}" for count, entry in entries[:_MAX_LISTED]),
        *[f"  # and {more:,} more entries, which appear once these are added"] * (more > 0),
    ]
    return "\n".join(lines)


def merge_report(folder: Path, result: Merged, damaged: Mapping[Path, str]) -> str:
    """Return the text that `qsweep merge` prints about one source folder.

    Args:
        folder: The output folder whose store was merged.
        result: What was added, what was stored already, and which results disagree.
        damaged: The files that were left out, each with the reason.
    """
    names = {"certificates": "certified seeds", "checkpoints": "runs saved midway"}
    added, known = (
        ", ".join(f"{count:,} {names.get(kind, kind)}" for kind, count in counts.items() if count)
        for counts in (result.added, result.known)
    )
    lines = [f"{folder}: added {added or 'nothing'}" + f"; {known} were here already" * bool(known)]
    lines += [f"  Left out: {path} {why}" for path, why in damaged.items()]
    if result.conflicts:
        lines.append(f"  {len(result.conflicts):,} results disagree, and ours are kept:")
    for spec, ours, theirs in result.conflicts[:_MAX_LISTED]:
        block = Block([ours["n"]] if spec.training else [], [ours["seed"]], certify=True)
        entry = entry_of(spec, block) | {"seeds": [ours["seed"]]}
        here, there = (
            ", ".join(f"{name} {row[name]}" for name in row if row[name] != other[name])
            for row, other in [(ours, theirs), (theirs, ours)]
        )
        lines.append(f"  - {_inline_yaml(entry)}: {here} here; {there} there")
    return "\n".join(lines)
