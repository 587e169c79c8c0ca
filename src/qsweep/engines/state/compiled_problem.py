"""An instance as kernels see it, and its losses at given weights.

The student is held as W = Bᵀ, with A = WᵀW and at most d rows.
"""

from typing import Any, NamedTuple

from qsweep._jit import linalg
from qsweep._jit.aligned_arrays import allocate, padded
from qsweep._jit.compiler import helper, inline
from qsweep._jit.linalg import matmul
from qsweep._util.array_types import Array
from qsweep.engines.objectives import compiled_operator as sensing
from qsweep.engines.objectives.compiled_goe import CompiledGoe
from qsweep.engines.objectives.compiled_rank_one import CompiledRankOne
from qsweep.engines.state.task import Task


class Problem(NamedTuple):
    n: int
    d: int
    m: int
    learning_rate: float
    weight_decay: float
    sensing: Any  # a compiled operator
    teacher: Array
    labels: Array
    noise: Array
    # Scratch
    difference: Array
    residuals: Array
    neg_grad: Array

    @classmethod
    def build(cls, task: Task) -> "Problem":
        instance, (m, d), n = task.instance, task.weights.shape, task.instance.n
        row, square = (padded(n),), (padded(d), padded(d))
        operator = CompiledGoe if task.objective.sensing.dense else CompiledRankOne
        self = cls(
            n=n,
            d=d,
            m=m,
            learning_rate=task.rate,
            weight_decay=task.objective.decay,
            sensing=operator.build(instance, padded(m)),
            **allocate(teacher=square, labels=row, noise=row),
            **allocate(difference=square, residuals=row, neg_grad=square),
        )
        self.teacher[:d, :d] = instance.teacher
        self.labels[:n], self.noise[:n] = task.objective.data.labels, instance.noise
        return self


class Losses(NamedTuple):
    """At some weights. The arrays hold until the problem is next observed."""

    train: float  # E_n
    population: float  # E
    residuals: Array
    neg_grad: Array  # G


@inline
def shortfall(teacher: Array, weights: Array, out: Array) -> None:
    """out ← A* − A."""
    linalg.copy(out, teacher)
    matmul(out, weights.T, weights, alpha=-1.0, beta=1.0)


@helper
def population_loss(p: Problem, weights: Array) -> float:
    shortfall(p.teacher, weights, p.difference)
    return sensing.population_loss(p.sensing, p.difference)


@helper
def observe(p: Problem, weights: Array) -> Losses:
    population = population_loss(p, weights)
    linalg.copy(p.residuals, p.noise)
    sensing.measure(p.sensing, p.difference, p.residuals)
    sensing.adjoint(p.sensing, p.residuals, p.neg_grad)
    train = linalg.dot(p.residuals, p.residuals) / (2 * p.n)
    return Losses(train=train, population=population, residuals=p.residuals, neg_grad=p.neg_grad)


@helper
def velocity(weights: Array, neg_grad: Array, decay: float, out: Array) -> None:
    """out ← W(G − λ)."""
    linalg.copy(out, weights)
    matmul(out, weights, neg_grad, alpha=1.0, beta=-decay)
