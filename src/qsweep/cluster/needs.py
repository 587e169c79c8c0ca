"""The time and the memory that a job asks for."""

import math
from dataclasses import dataclass

from qsweep.sweep import cost
from qsweep.sweep.jobs import Job
from qsweep.sweep.study import Study

# Allowed for starting up, and for compiling on a node with a CPU of its own.
START_SECONDS, SPARE_MB = 240.0, 900.0
# Beyond any of these, the tables and figures are too much for a login node.
LIGHT_RESULTS, LIGHT_GROUPS, LIGHT_BYTES = 50_000, 60, 3e8


@dataclass
class Needs:
    """They grow only by `more_time` and `more_memory`, and never past their caps."""

    name: str
    seconds: float  # as estimated
    least_mb: float
    most_minutes: float
    most_mb: float
    doublings: int = 0
    raises: int = 0

    @property
    def minutes(self) -> int:
        wanted = (3 * self.seconds + START_SECONDS) / 60 * 2**self.doublings
        return math.ceil(min(wanted, self.most_minutes))

    @property
    def megabytes(self) -> int:
        return int(min((1.3 * self.least_mb + SPARE_MB) * 1.5**self.raises, self.most_mb))

    def more_time(self) -> bool:
        room = self.minutes < self.most_minutes
        self.doublings += room
        return room

    def more_memory(self) -> bool:
        room = self.megabytes < int(self.most_mb)
        self.raises += room
        return room


def of_job(job: Job) -> tuple[float, float]:
    """Seconds and megabytes."""
    return job.seconds, (cost.WORKER_BYTES + job.memory_bytes) / 1e6


def _size(study: Study) -> tuple[int, float]:
    disk = sum(cost.disk_bytes(subject, grid, study.recording) for subject, grid in study.work)
    return sum(grid.total for _, grid in study.work), disk


def of_report(study: Study) -> tuple[float, float]:
    """Likewise, for any stage from aggregation on."""
    results, disk = _size(study)
    return 20 + 0.3 * len(study.groups) + disk / 5e7, 400 + 5e-4 * results


def is_heavy(study: Study) -> bool:
    results, disk = _size(study)
    return results > LIGHT_RESULTS or len(study.groups) > LIGHT_GROUPS or disk > LIGHT_BYTES
