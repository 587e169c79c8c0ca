"""The time and the memory that a job asks for."""

import math
from dataclasses import dataclass

# Allowed for starting up, and for compiling on a node with a CPU of its own.
START_SECONDS, SPARE_MB = 240.0, 900.0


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
