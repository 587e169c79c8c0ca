"""The arrays that kernels work on: the problem, a run's resumable state, and scratch space.

The student is held as W = Bᵀ, with A = WᵀW and at most d rows. All sizes are padded with
zeros to multiples of 4, which changes no result and spares the kernels their remainders.
"""

import functools
import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from qsweep.engines.settings import MAX_STEPS, OUTCOMES, Training
from qsweep.machine import require_memory
from qsweep.model import losses
from qsweep.model.instance import Instance
from qsweep.model.losses import Array

# What a kernel returns: an outcome's index, or a reason to hand control to the driver.
RECOVERED, OVERFIT, STALLED, OSCILLATING, DIVERGED, UNFINISHED = range(len(OUTCOMES))
RUNNING, SMOOTH, SHARP, TOO_FAST = range(-1, -5, -1)

# Loss curves are sampled at step 0 and at 8 steps a decade, the same for every run.
SAMPLE_STEPS = np.unique(np.round([0, *10 ** np.arange(0, math.log10(MAX_STEPS) + 0.2, 1 / 8)]))

# Past this many entries in a product's right factor, BLAS's packing repays its overhead.
BLAS_ENTRIES = 128 * 128
# From this d on, exact steps gain from triangular inputs.
ROTATE_FROM = 16

PROGRESS = np.dtype(
    [
        ("time", "f8"),
        ("steps", "i8"),  # exact descent's position, kept up to date while not leaping
        ("samples", "i8"),  # rows of the curve filled so far
        ("rough_steps", "i8"),  # steps spent oscillating, or held at the edge of stability
        ("patience", "i8"),  # rough steps after which the run is `oscillating`
        ("leaping", "i8"),
        ("at_edge", "i8"),  # the last leap stopped because descent would turn unstable
        ("cleared", "i8"),  # the driver found the end of the proposed leap stable
        ("attempts", "i8"),  # Rosenbrock steps tried
        ("step_size", "f8"),
        ("clock_rate", "f8"),
    ]
)


class Problem(NamedTuple):
    n: int
    d: int
    m: int
    inputs: Array  # X
    columns: Array  # Xᵀ
    rotation: Array  # Q and Qᵀ, which make XQ lower triangular; empty, for Q = I
    step_columns: Array  # (XQ)ᵀ
    step_inputs: Array  # (η/n)·XQ
    labels: Array
    noise: Array
    teacher: Array
    curvature: Array  # (2/n) Σ y·xxᵀ, from which the Hessian is bounded
    loss_factor: float
    diagonal_weight: float
    scale: float  # the population loss of A = 0: the yardstick for rounding
    blow_up: float  # a population loss beyond return
    learning_rate: float
    weight_decay: float
    threshold: float
    max_steps: int
    may_leap: bool
    continuous: bool  # the flow itself, which no learning rate constrains


class State(NamedTuple):
    """All that a run's future depends on."""

    progress: Any  # one PROGRESS record
    weights: Array
    dual: Array  # the residuals as the stiff solver carries them; see `sensing`
    curve: Array  # rows of (time, training loss, population loss)


class Scratch(NamedTuple):
    wide: Array  # d × n
    residuals: Array
    difference: Array  # A* − A
    descent: Array  # G
    squares: Array  # 2 of d × d
    narrow: Array  # 4 of m × d
    pivots: Array


def padded(size: int) -> int:
    return -(-size // 4) * 4


@functools.lru_cache(maxsize=256)
def _layout(shapes: tuple[tuple[int, ...], ...]) -> list[int]:
    return [0, *itertools.accumulate(-(-8 * math.prod(shape) // 64) * 64 for shape in shapes)]


def allocate(*shapes: tuple[int, ...]) -> list[Array]:
    """Zeroed arrays, each starting on a cache line."""
    offsets = _layout(shapes)
    require_memory(offsets[-1], "this run")
    block = np.zeros(offsets[-1] + 64, np.uint8)
    start = -block.ctypes.data % 64
    return [np.ndarray(s, float, block, start + at) for s, at in zip(shapes, offsets, strict=False)]


def _initial_factor(weights: Array) -> Array:
    """Independent rows W with WᵀW = A(0). A(t) depends on the weights only through A(0)."""
    factor = weights[weights.any(axis=1)] / math.sqrt(len(weights))
    if np.count_nonzero(factor) == np.count_nonzero(factor.diagonal()):
        return factor
    rank = np.linalg.matrix_rank(factor)
    if rank == len(factor):
        return factor
    _, values, directions = np.linalg.svd(factor, full_matrices=False)
    return values[:rank, None] * directions[:rank]


def prepare(instance: Instance, training: Training, rate: float) -> tuple[Problem, State, Scratch]:
    """Lay an instance out for the kernels, with the state at time 0."""
    start = _initial_factor(instance.weights)
    n, d, m = instance.n, instance.d, len(start)
    rows, side, units = padded(n), padded(d), padded(m)
    inputs, columns, step_inputs, labels, noise, teacher, curvature, weights, dual = allocate(
        *[(rows, side), (side, rows), (rows, side), (rows,), (rows,)],
        *[(side, side), (side, side), (units, side), (rows,)],
    )
    inputs[:n, :d] = instance.inputs
    columns[:] = inputs.T
    rotation, step_columns = np.zeros((0, 0, 0)), columns
    if training.engine != "flow" and side >= ROTATE_FROM and inputs.size <= BLAS_ENTRIES:
        rotation, step_columns = allocate((2, side, side), (side, rows))
        rotation[0], step_columns[:] = np.linalg.qr(columns, mode="complete")
        rotation[1] = rotation[0].T
    np.multiply(step_columns.T, rate / n, out=step_inputs)
    labels[:n], noise[:n] = instance.labels, instance.noise
    teacher[:d, :d] = instance.teacher
    np.matmul(columns * (2 / n * labels), inputs, out=curvature)
    weights[:m, :d] = start
    scale = losses.population_loss(instance.teacher, instance.distribution)
    initial = losses.population_loss(start.T @ start, instance.distribution)
    problem = Problem(
        *(n, d, m, inputs, columns, rotation, step_columns, step_inputs),
        *(labels, noise, teacher, curvature),
        *losses.population_weights(instance.distribution, d),
        scale=scale or initial,
        blow_up=1e16 * (scale + initial + float(noise @ noise)),
        learning_rate=rate,
        weight_decay=training.weight_decay,
        threshold=training.threshold,
        max_steps=training.budget(d),
        may_leap=training.engine != "gd-exact",
        continuous=training.engine == "flow",
    )
    state = State(np.zeros(1, PROGRESS), weights, dual, np.zeros((len(SAMPLE_STEPS) + 1, 3)))
    scratch = allocate(
        *[(side, rows), (rows,), (side, side), (side, side)],
        *[(2, side, side), (4, units, side), (6, side)],
    )
    return problem, state, Scratch(*scratch)
