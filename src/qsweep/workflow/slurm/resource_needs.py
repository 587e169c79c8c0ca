"""The time and the memory that a job requests from Slurm, and how retries adjust them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

# The seconds and megabytes that are added to every request. They allow for starting Python, and for
# compiling the kernels again on a node with another kind of CPU. Both are heuristics: larger
# requests fail less often, and may wait longer in the queue.
START_SECONDS, SPARE_MB = 240.0, 900.0


class Amounts(NamedTuple):
    """Memory, time and cores: either a job's request, or a partition's limits for one job."""

    megabytes: float = math.inf  # 0 if the cluster does not allocate memory to jobs
    minutes: float = math.inf
    cores: float = math.inf

    def __str__(self) -> str:
        return f"{self.megabytes:,.0f} MB, {self.minutes:,.0f} min and {self.cores:,.0f} core(s)"

    def excess_over(self, limits: "Amounts") -> str:
        """Return a phrase that names the first amount above its limit, or "" if all amounts fit."""
        for asked, limit, unit in zip(self, limits, ["MB", "min", "cores"], strict=True):
            if asked > limit:
                return f"{asked:,.0f} {unit}, over the limit of {limit:,.0f}"
        return ""


@dataclass
class Needs:
    """A job's estimated time and memory, from which its Slurm request is computed and adjusted.

    The first request is 3 times the estimated time plus `START_SECONDS`, and 1.3 times the
    estimated memory plus `SPARE_MB`. These factors are heuristic margins for error in the
    estimates. A request never exceeds the job's caps, and is cut to fit one of its partitions.

    Attributes:
        name: The job's name in messages.
        seconds: The estimated running time.
        estimated_mb: The estimated memory, without any margin.
        most_minutes: The cap on the time request.
        max_mb: The cap on the memory request.
        partitions: The limits of each partition in which the job may run. Fitting one is enough.
        doublings: How many times the time request has been doubled.
        raises: How many times the memory request has been multiplied by 1.5.
    """

    name: str
    seconds: float
    estimated_mb: float
    most_minutes: float
    max_mb: float
    partitions: Sequence[Amounts] = (Amounts(),)
    doublings: int = 0
    raises: int = 0

    def _request(self) -> tuple[int, int]:
        """Return the megabytes and minutes to request, cut to the most generous partition.

        Partitions are ranked by memory first, because a job that runs out of time can resume from
        its checkpoint.
        """
        minutes = (3 * self.seconds + START_SECONDS) / 60 * 2 ** min(self.doublings, 20)
        megabytes = (1.3 * self.estimated_mb + SPARE_MB) * 1.5**self.raises
        large_enough = [
            limits for limits in self.partitions if not 0 < limits.megabytes < self.estimated_mb
        ]
        # If no partition seems to have enough memory, request it in full and let Slurm decide.
        return max(
            (
                int(min(megabytes, self.max_mb, limits.megabytes if large_enough else math.inf)),
                math.ceil(min(minutes, self.most_minutes, limits.minutes)),
            )
            for limits in large_enough or self.partitions
        )

    @property
    def megabytes(self) -> int:
        """The memory to request from Slurm, in MB."""
        return self._request()[0]

    @property
    def minutes(self) -> int:
        """The time limit to request from Slurm, in minutes."""
        return self._request()[1]

    def more_time(self) -> bool:
        """Double the time request within its limits, and return whether the request grew."""
        before = self.minutes
        self.doublings += 1
        return self.minutes > before

    def more_memory(self) -> bool:
        """Raise the memory request by half within its limits, and return whether it grew."""
        before = self.megabytes
        self.raises += 1
        return self.megabytes > before

    def less_time(self) -> None:
        """Halve the time request, to no less than one minute, by lowering its cap."""
        self.most_minutes = max(self.minutes // 2, 1)

    def less_memory(self) -> None:
        """Lower the memory request by a tenth, but not below the job's estimated memory."""
        self.max_mb = min(self.max_mb, max(0.9 * self.megabytes, math.ceil(self.estimated_mb)))
