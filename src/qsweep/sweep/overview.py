"""The texts of `qsweep plan` and `qsweep status`."""

from collections.abc import Sequence
from pathlib import Path

from qsweep.engines.settings import OUTCOMES
from qsweep.machine import available_cores
from qsweep.store.shelves import Store
from qsweep.sweep import cost, jobs
from qsweep.sweep.config import Config
from qsweep.sweep.launch import checked_study
from qsweep.sweep.survey import survey


def duration(seconds: float) -> str:
    for unit, length in [("days", 86400), ("h", 3600), ("min", 60)]:
        if seconds >= 3 * length:
            return f"{seconds / length:,.1f} {unit}"
    return f"{seconds:.1f} s"


def _size(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"


def _lines(rows: Sequence[tuple[str, object]]) -> str:
    return "\n".join(f"{name + ':':<17}{value}" for name, value in rows)


def plan(config: Config) -> str:
    study = checked_study(config)
    found = survey(study, Store(Path(config.output)))
    packed = jobs.pack(found.pending, config, available_cores())
    longest = max((job.seconds for job in packed), default=0.0)
    memory = max((job.memory_bytes for job in packed), default=0.0) + cost.WORKER_BYTES
    disk = sum(cost.disk_bytes(subject, grid, study.recording) for subject, grid in study.work)
    counts = {
        k: f"{found.wanted[k]:,} ({found.done[k]:,} stored)" for k in ("runs", "certificates")
    }
    return _lines(
        [
            ("Output", config.output),
            ("Groups", f"{len(study.groups):,}"),
            ("Runs", counts["runs"]),
            ("Certified seeds", counts["certificates"]),
            ("Jobs", f"{len(packed):,} to run, the longest about {duration(longest)}"),
            ("CPU time", f"about {duration(sum(job.seconds for job in packed))}"),
            ("Memory", f"about {_size(memory)} for the largest job"),
            ("Disk", f"about {_size(disk)} in all"),
        ]
    )


def status(config: Config) -> str:
    found = survey(checked_study(config), Store(Path(config.output)), details=True)
    left = sum(cost.total_seconds(subject, grid) for subject, grid in found.pending)
    if found.estimated_seconds > 1:  # correct the model by how it has done so far
        left *= found.spent_seconds / found.estimated_seconds
    counts = {
        kind: f"{found.done[kind]:,} done, {found.wanted[kind] - found.done[kind]:,} left"
        for kind in ("runs", "certificates")
    }
    outcomes = [f"{found.outcomes[name]:,} {name}" for name in OUTCOMES if found.outcomes[name]]
    return _lines(
        [
            ("Runs", counts["runs"]),
            ("Certified seeds", counts["certificates"]),
            ("Saved midway", f"{found.checkpoints:,}"),
            ("Outcomes", ", ".join(outcomes) or "none yet"),
            ("CPU time spent", duration(found.spent_seconds)),
            ("CPU time left", f"about {duration(left)}" if found.pending else "none"),
        ]
    )
