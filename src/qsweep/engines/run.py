"""How a run ended."""

import functools
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from qsweep.model.instance import Instance
from qsweep.model.losses import Array

# How nearly an optimal student meets the conditions for a minimum, relative to the forces on it.
OPTIMAL_WITHIN = 1e-4


@dataclass(frozen=True, eq=False)
class Run:
    """How a run ended."""

    outcome: str
    time: float | None  # the convergence time T; None unless recovered
    final_time: float
    train_loss: float
    population_loss: float
    stable_learning_rate: float | None  # advice, if oscillating or diverged
    student: Array = field(repr=False)  # the final A
    curve: Array = field(repr=False)  # log-spaced rows of (time, train_loss, population_loss)
    learning_rate: float = field(default=0.003, repr=False)  # what `auto` chose, if it was that
    mse: float | None = None  # ‖A − A*‖²/d, if there is a teacher
    overlap: float | None = None  # tr(AA*)/(‖A‖·‖A*‖)
    optimal: bool = False  # whether A is a global minimum of E_n + λ·tr A, at any width
    _samples: dict[str, Array] = field(default_factory=dict, repr=False)  # a row for each time

    @property
    def spectrum(self) -> Array:
        """The final student's eigenvalues, largest first."""
        return spectrum_of(self.student)

    @functools.cached_property
    def trajectory(self) -> Any:
        """A DataFrame with `time`, and what was recorded. Arrays stand whole in their cells."""
        import pandas as pd

        columns = self._samples or {"time": np.zeros(0)}
        return pd.DataFrame({k: v if v.ndim == 1 else list(v) for k, v in columns.items()})


def spectrum_of(student: Array) -> Array:
    if not np.isfinite(student).all():
        return np.full(len(student), np.nan)
    return np.linalg.eigvalsh(student)[::-1].astype(float)


def closeness(student: Array, teacher: Array) -> dict[str, Any]:
    """`mse` and `overlap`, which is 0 if either matrix is."""
    with np.errstate(all="ignore"):  # a diverged student may overflow
        difference = student - teacher
        sizes = math.sqrt(np.vdot(student, student)) * math.sqrt(np.vdot(teacher, teacher))
        return {
            "mse": float(np.vdot(difference, difference)) / len(teacher),
            "overlap": float(np.vdot(student, teacher) / sizes) if sizes else 0.0,
        }


def is_optimal(
    instance: Instance, student: Array, *, descent: Array, train: float, decay: float, stopped: bool
) -> bool:
    """Whether G − λ ⪯ 0 and (G − λ)A = 0, which suffices since the objective is convex in A.

    At a perfect fit no force is left to compare with, but nothing can do better. The same goes
    for a close fit that was `stopped` at the threshold on its way there.
    """
    if not (np.isfinite(train) and np.isfinite(descent).all()):
        return False
    noise_loss = instance.noise @ instance.noise / (2 * instance.n)
    empty = instance.operator.population_loss(instance.teacher) + noise_loss
    fits = stopped and not (decay or instance.noise.any())
    if train + decay * student.trace() <= (OPTIMAL_WITHIN if fits else 1e-12) * empty:
        return True
    pull, slack = (
        descent - decay * np.eye(len(student)),
        OPTIMAL_WITHIN * ((2 * train) ** 0.5 + decay),
    )
    size = max(float(np.linalg.norm(student)), OPTIMAL_WITHIN * empty**0.5)
    return bool(
        np.linalg.norm(pull @ student) <= slack * size and np.linalg.eigvalsh(pull)[-1] <= slack
    )
