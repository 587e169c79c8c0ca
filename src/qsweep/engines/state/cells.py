"""What the runs of one cell share: the choice of a solver, and the arguments of its kernels.

A cell is the runs that differ only in their seeds. Setting up a small run from nothing takes longer
than training it, so the first run of a cell leaves its set-up for the others.
"""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from qsweep._jit.workspace import Workspace
from qsweep.engines.flop_counts import StepCosts
from qsweep.engines.settings import Training
from qsweep.engines.solver_choice import Choice, choose
from qsweep.model.instance import Instance

# The most memory that the workspaces of all cells may hold, and that of a single cell. Both are
# heuristics. A run that needs a larger workspace spends nearly all of its time in training.
_ALL_BYTES, _CELL_BYTES = 32e6, 2e6


class Cell(NamedTuple):
    """The set-up that the runs of one cell share.

    Attributes:
        choice: Which objective, solver and kernels the runs use.
        costs: The formulas for the cost of each kind of step.
        workspace: The arrays of the run in progress, and the kernels' arguments that point to them.
    """

    choice: Choice
    costs: StepCosts
    workspace: Workspace


class Cells:
    """The cells of a series of runs. Each run must end, or be dropped, before the next begins."""

    def __init__(self) -> None:
        self._cells: dict[Hashable, Cell] = {}
        self._bytes = 0.0

    def enter(self, instance: Instance, training: Training, rows: int, on_tensors: bool) -> Cell:
        """Return the cell of a run that is about to begin, with all its arrays set to zero.

        Args:
            instance: The run's data.
            training: The training settings.
            rows: The number of rows of the weights that the solver trains.
            on_tensors: Whether the run's arrays are PyTorch's tensors.
        """
        ensemble, n = instance._ensemble, instance.n
        shape = n, len(instance.weights), rows, instance._covariance is None, on_tensors
        if cell := self._cells.get(key := (ensemble, training, shape)):
            cell.workspace.clear()
            return cell
        choice, costs = choose(ensemble, training, instance, on_tensors), StepCosts.of(ensemble)
        costs = costs._replace(few_units=rows * choice.few_units)
        cell = Cell(choice, costs, Workspace())
        size = float(costs.kernel_bytes(n) + costs.matrix_bytes(np.array(n, float)))
        size += 100.0 * rows * ensemble.d
        if size <= _CELL_BYTES:
            if self._bytes + size > _ALL_BYTES:
                self._cells, self._bytes = {}, 0.0
            self._cells[key] = cell
            self._bytes += size
        return cell
