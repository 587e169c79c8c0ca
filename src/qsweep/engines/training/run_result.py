"""How a run ended."""

import functools
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from qsweep._util.array_types import Array
from qsweep.engines.state.history import spectrum_of
from qsweep.engines.state.initial_factor import Factor

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False)
class Run:
    """How a run ended, as `qsweep.train` returns it.

    Attributes:
        outcome: "recovered", "overfit", "stalled", "oscillating", "diverged" or "unfinished".
            With no teacher, a run whose training loss falls to rounding is "fitted".
        time: The convergence time T, or None unless the run recovered.
        final_time: When the run ended: η × steps, or iterations for an engine with no clock.
        train_loss: The final E_n.
        population_loss: The final E. With no teacher it is the test set's, or NaN with none.
        stable_learning_rate: A rate to try if the run oscillated or diverged, else None.
        student: The final A, d × d.
        curve: Rows of (time, train_loss, population_loss), 8 to a decade of time.
        learning_rate: The rate that was used, which is what `auto` chose if it was that.
        mse: ‖A − A*‖²/d, or None with no teacher.
        overlap: tr(AA*)/(‖A‖·‖A*‖), or None with no teacher.
        optimal: Whether A is a global minimum of E_n + λ·tr A, at any width. None at a
            stationary point of a loss that is not convex, or where the inputs' columns are too
            nearly dependent to tell.
    """

    outcome: str
    time: float | None
    final_time: float
    train_loss: float
    population_loss: float
    stable_learning_rate: float | None
    student: Array = field(repr=False)
    curve: Array = field(repr=False)
    learning_rate: float = field(default=0.003, repr=False)
    mse: float | None = None
    overlap: float | None = None
    optimal: bool | None = False
    _samples: dict[str, Array] = field(default_factory=dict, repr=False)  # a row for each time
    _weights: tuple[Factor, Array] | None = field(default=None, repr=False)
    _beyond_float64: bool = field(default=False, repr=False)  # `student` is, and `weights` not

    @functools.cached_property
    def weights(self) -> Array | None:
        """The final W, m × d, with A = WᵀW. None for an estimator, or a mean over starts."""
        return None if self._weights is None else Factor.weights(*self._weights)

    @property
    def spectrum(self) -> Array:
        """The final student's eigenvalues, largest first."""
        return spectrum_of(self.student, self._weights and self._weights[1])

    @property
    def best_loss(self) -> float | None:
        """The least population loss on `curve`, which early stopping would give; None with none."""
        return self._best(column=2)

    @property
    def best_time(self) -> float | None:
        """The first time at which `curve` has that loss."""
        return self._best(column=0)

    def _best(self, column: int) -> float | None:
        rows = self.curve[np.isfinite(self.curve[:, 2])]
        return float(rows[rows[:, 2].argmin(), column]) if len(rows) else None

    @functools.cached_property
    def trajectory(self) -> "pd.DataFrame":
        """A DataFrame with `time`, and what was recorded. Arrays stand whole in their cells."""
        import pandas as pd

        columns = self._samples or {"time": np.zeros(0)}
        return pd.DataFrame({k: v if v.ndim == 1 else list(v) for k, v in columns.items()})
