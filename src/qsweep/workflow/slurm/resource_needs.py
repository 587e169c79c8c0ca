"""The time and the memory that a job asks for."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

# Allowed for starting up, and for compiling on a node with a CPU of its own.
START_SECONDS, SPARE_MB = 240.0, 900.0


class Amounts(NamedTuple):
    """What a job asks for, or the most that a partition gives one."""

    megabytes: float = math.inf  # 0 where Slurm does not deal out memory
    minutes: float = math.inf
    cores: float = math.inf

    def __str__(self) -> str:
        return f"{self.megabytes:,.0f} MB, {self.minutes:,.0f} min and {self.cores:,.0f} core(s)"

    def excess_over(self, limits: "Amounts") -> str:
        """The first amount that passes its limit, in words, or ""."""
        for asked, most, unit in zip(self, limits, ["MB", "min", "cores"], strict=True):
            if asked > most:
                return f"{asked:,.0f} {unit}, over the limit of {most:,.0f}"
        return ""


@dataclass
class Needs:
    """A request grows by `more_time` and `more_memory`, within its caps and its partitions'."""

    name: str
    seconds: float  # as estimated
    least_mb: float
    most_minutes: float
    most_mb: float
    partitions: Sequence[Amounts] = (Amounts(),)  # any one of them will do
    doublings: int = 0
    raises: int = 0

    def _request(self) -> tuple[int, int]:
        """What the partition that grants most would grant. Memory counts first: time is resumed."""
        minutes = (3 * self.seconds + START_SECONDS) / 60 * 2 ** min(self.doublings, 20)
        megabytes = (1.3 * self.least_mb + SPARE_MB) * 1.5**self.raises
        roomy = [own for own in self.partitions if not 0 < own.megabytes < self.least_mb]
        # If none seems to hold the job, it asks in full, and Slurm decides.
        return max(
            (
                int(min(megabytes, self.most_mb, own.megabytes if roomy else math.inf)),
                math.ceil(min(minutes, self.most_minutes, own.minutes)),
            )
            for own in roomy or self.partitions
        )

    @property
    def megabytes(self) -> int:
        return self._request()[0]

    @property
    def minutes(self) -> int:
        return self._request()[1]

    def more_time(self) -> bool:
        """Whether there was room."""
        before = self.minutes
        self.doublings += 1
        return self.minutes > before

    def more_memory(self) -> bool:
        """Whether there was room."""
        before = self.megabytes
        self.raises += 1
        return self.megabytes > before

    def less_time(self) -> None:
        self.most_minutes = max(self.minutes // 2, 1)

    def less_memory(self) -> None:
        """Only the margin is given up."""
        self.most_mb = min(self.most_mb, max(0.9 * self.megabytes, math.ceil(self.least_mb)))
