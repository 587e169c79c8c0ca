"""A run's data in the form that compiled kernels take, and its losses at given weights.

The weights W have a row for each trained unit, and the student is A = WᵀW. All arrays are padded
with zeros.
"""

import math
from typing import Any, NamedTuple

from qsweep._jit import linalg
from qsweep._jit.aligned_arrays import padded
from qsweep._jit.compiler import helper, inline
from qsweep._jit.linalg import matmul
from qsweep._util.array_types import Array
from qsweep.engines.objectives import compiled_sensing_interface as sensing
from qsweep.engines.objectives.compiled_goe_sensing import CompiledGoe
from qsweep.engines.objectives.compiled_rank_one_sensing import CompiledRankOne
from qsweep.engines.state.training_task import Task


class Problem(NamedTuple):
    """A run's sizes, settings, data, teacher and scratch space, in the form that kernels take."""

    n: int  # the number of samples
    d: int  # the input dimension
    m: int  # the number of rows of the weights
    learning_rate: float  # for kernels only: each run assigns its own to its `Reference`
    weight_decay: float
    sensing: Any  # the compiled sensing operator, which holds the inputs
    teacher: Array
    labels: Array
    noise: Array  # the noise in each label
    # Scratch space, which `population_loss` and `observe` overwrite
    difference: Array  # the teacher minus the student, A* − A
    residuals: Array
    neg_grad: Array  # G = −∂E_n/∂A, the training loss's negative gradient

    @classmethod
    def load(cls, task: Task) -> "Problem":
        """Return the problem in the task's workspace, with the task's data copied into it."""
        instance, (m, d), n = task.instance, task.weights.shape, task.instance.n
        labels = task.objective.data.labels
        operator = (
            CompiledGoe.load(instance, padded(m), task.workspace)
            if task.objective.sensing.dense
            else CompiledRankOne.load(instance, labels, padded(m), task.workspace)
        )

        def build() -> Problem:
            row, square, allocate = (padded(n),), (padded(d), padded(d)), task.workspace.allocate
            return cls(
                n=n,
                d=d,
                m=m,
                learning_rate=math.nan,
                weight_decay=task.objective.decay,
                sensing=operator,
                **allocate(teacher=square, labels=row, noise=row),
                **allocate(difference=square, residuals=row, neg_grad=square),
            )

        self = task.workspace.keep(cls, build)
        self.teacher[:d, :d] = instance.teacher
        self.labels[:n], self.noise[:n] = labels, instance.noise
        return self


class Losses(NamedTuple):
    """The losses, residuals and negative gradient of one student, as `observe` returns them.

    The arrays are the problem's scratch space, so the next call of `observe` overwrites them.
    """

    train: float  # the training loss E_n
    population: float  # the population loss E
    residuals: Array
    neg_grad: Array  # G = −∂E_n/∂A


@inline
def teacher_minus_student(teacher: Array, weights: Array, out: Array) -> None:
    """Write the teacher minus the student, A* − WᵀW, to `out`, where W is `weights`."""
    linalg.copy(out, teacher)
    matmul(out, weights.T, weights, alpha=-1.0, beta=1.0)


@helper
def population_loss(problem: Problem, weights: Array) -> float:
    """Return the population loss at `weights`, and leave A* − A in `problem.difference`."""
    teacher_minus_student(problem.teacher, weights, problem.difference)
    return sensing.population_loss(problem.sensing, problem.difference)


@helper
def observe(problem: Problem, weights: Array) -> Losses:
    """Return the training and population losses, residuals and negative gradient at `weights`."""
    population = population_loss(problem, weights)
    linalg.copy(problem.residuals, problem.noise)
    sensing.measure(problem.sensing, problem.difference, problem.residuals)
    sensing.adjoint(problem.sensing, problem.residuals, problem.neg_grad)
    train = linalg.dot(problem.residuals, problem.residuals) / (2 * problem.n)
    return Losses(
        train=train, population=population, residuals=problem.residuals, neg_grad=problem.neg_grad
    )


@helper
def velocity(weights: Array, neg_grad: Array, decay: float, out: Array) -> None:
    """Write the gradient flow's velocity W(G − λ) to `out`.

    W is `weights`, G = −∂E_n/∂A is `neg_grad`, and λ is the weight `decay`.
    """
    linalg.copy(out, weights)
    matmul(out, weights, neg_grad, alpha=1.0, beta=-decay)
