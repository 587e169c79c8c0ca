"""Whether E may have dipped below the threshold between two points at which it was above.

√E is a norm of D = A* − A, so its least value on the chord between two students is known in
closed form. A method that finds the chord too close looks at points in between.
"""

from typing import NamedTuple

from qsweep.engines.native import linalg
from qsweep.engines.native.jit import helper, shared
from qsweep.engines.native.memory import allocate
from qsweep.engines.problem import Problem
from qsweep.engines.sensing import interface as sensing
from qsweep.model.losses import Array

# How far the path between two checks may stray from its chord, in lengths of the chord.
BEND = 0.5


class Watch(NamedTuple):
    threshold: float
    anchor: Array  # D at the last point up to which E is known to have stayed above
    chord: Array  # scratch

    @classmethod
    def build(cls, p: Problem, threshold: float) -> "Watch":
        return cls(threshold, **allocate(anchor=p.teacher.shape, chord=p.teacher.shape))


@shared
def too_close(first: float, last: float, length: float, share: float, threshold: float) -> bool:
    """From E at a chord's two ends, and of their difference."""
    along = min(max((first - last + length) / (2 * length + 1e-300), 0.0), 1.0)
    least = first + along * (last - first - length) + along * along * length
    return max(least, 0.0) ** 0.5 - BEND * share * length**0.5 < threshold**0.5


@helper
def anchor(watch: Watch, p: Problem) -> None:
    """Watch from the point whose E was last taken."""
    linalg.copy(watch.anchor, p.difference)


@helper
def may_dip(watch: Watch, p: Problem, share: float) -> bool:
    """From the anchor to the point whose E was last taken: `share` of the way between checks."""
    if watch.threshold == 0:
        return False
    linalg.copy(watch.chord, p.difference)
    linalg.add(watch.chord, -1.0, watch.anchor)
    first = sensing.population_loss(p.sensing, watch.anchor)
    last = sensing.population_loss(p.sensing, p.difference)
    length = sensing.population_loss(p.sensing, watch.chord)
    return too_close(first, last, length=length, share=share, threshold=watch.threshold)
