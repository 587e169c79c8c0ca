"""Whether E may have dipped below the threshold between two points at which it was above.

A method that finds them too close to it looks at points in between; see `stopping.may_dip`.
"""

from typing import NamedTuple

from qsweep._jit import linalg
from qsweep._jit.aligned_arrays import allocate
from qsweep._jit.compiler import helper, shared
from qsweep._util.array_types import Array
from qsweep.engines.objectives import compiled_operator as sensing
from qsweep.engines.state import stopping
from qsweep.engines.state.compiled_problem import Problem

too_close = shared(stopping.may_dip)


class Watch(NamedTuple):
    threshold: float
    anchor: Array  # D at the last point up to which E is known to have stayed above
    chord: Array  # scratch

    @classmethod
    def build(cls, p: Problem, threshold: float) -> "Watch":
        return cls(threshold, **allocate(anchor=p.teacher.shape, chord=p.teacher.shape))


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
