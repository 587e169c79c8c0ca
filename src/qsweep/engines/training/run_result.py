"""The class `Run`, which holds the result of one training run."""

import functools
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from qsweep._util.array_types import Array
from qsweep.engines.state.history import spectrum_of
from qsweep.engines.state.initial_weights import Factor

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False)
class Run:
    """The result of one training run, as `qsweep.train` returns it.

    A is the student matrix, A* the teacher matrix, η the learning rate and λ the weight decay.

    Attributes:
        outcome: "recovered", "overfit", "stalled", "oscillating", "diverged" or "unfinished".
            With no teacher, a run whose training loss falls to rounding error is "fitted".
        time: The convergence time T, at which the population loss fell below the threshold.
            None unless the run recovered.
        final_time: The time at which the run ended: η × steps, or the number of iterations for
            an engine with no learning rate, such as "erm".
        train_loss: The final training loss E_n.
        population_loss: The final population loss E. With no teacher it is the loss on the test
            set, or NaN if there is no test set.
        stable_learning_rate: A learning rate to try if the run oscillated or diverged, else None.
        student: The final student A, a d × d matrix. It is Hermitian for complex signals.
        curve: The loss curve: rows of (time, train_loss, population_loss), 8 to a decade of time.
        learning_rate: The learning rate that was used. Under `auto`, it is the rate chosen.
        mse: The final mean squared error ‖A − A*‖²/d, or None with no teacher. With your own
            sensing it is taken on the `visible` part, and is None if that part is not known.
        overlap: The final overlap tr(AA*)/(‖A‖·‖A*‖), on the same terms as `mse`.
        optimal: Whether A is a global minimum of E_n + λ·tr A among students of any width. None
            if that cannot be told: at a stationary point of a loss that is not convex, at a kink
            of the loss, under a sensing with a link, or where the inputs' columns are too nearly
            dependent.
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
    # The recorded observables and their times, by name. Each array has a row for each time.
    _samples: dict[str, Array] = field(default_factory=dict, repr=False)
    # The final rows that the solver trained, after the map that turns them into the full weights.
    _weights: tuple[Factor, Array] | None = field(default=None, repr=False)
    # Whether rounding `student` to float64 changes its predictions. `weights` still gives them.
    _beyond_float64: bool = field(default=False, repr=False)

    @functools.cached_property
    def weights(self) -> Array | None:
        """The final weights W, an m × d matrix with student = WᵀW, or WᴴW if complex.

        None for an engine that gives only the student matrix, and for a mean over several starts.
        """
        return None if self._weights is None else Factor.weights(*self._weights)

    @property
    def spectrum(self) -> Array:
        """The final student's eigenvalues, largest first."""
        return spectrum_of(self.student, self._weights and self._weights[1])

    @property
    def best_loss(self) -> float | None:
        """The lowest population loss on `curve`, which ideal early stopping would give.

        None if the curve has no finite population loss.
        """
        return self._best(column=2)

    @property
    def best_time(self) -> float | None:
        """The first time at which `curve` has its lowest population loss; None if it has none."""
        return self._best(column=0)

    def _best(self, column: int) -> float | None:
        """Return `column` of the curve's row with the lowest finite population loss, or None."""
        rows = self.curve[np.isfinite(self.curve[:, 2])]
        return float(rows[rows[:, 2].argmin(), column]) if len(rows) else None

    @functools.cached_property
    def trajectory(self) -> "pd.DataFrame":
        """The recorded observables, as a DataFrame with a row for each recorded `time`.

        An observable that is an array, such as `eigenvalues`, has a whole array in each cell.
        """
        import pandas as pd

        columns = self._samples or {"time": np.zeros(0)}
        return pd.DataFrame({k: v if v.ndim == 1 else list(v) for k, v in columns.items()})
