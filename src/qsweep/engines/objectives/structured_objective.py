"""The objective for a sensing whose samples have many outputs, or that works on the weights.

Everything is computed from the student's predictions, through the sensing's own methods. So if the
student has few hidden units and the sensing works on the weights, no d × d matrix is formed.
"""

from functools import cached_property
from typing import Self

import numpy as np

from qsweep._util.array_types import Array
from qsweep.engines.objectives.objective import Batch, Fit, Objective, Point
from qsweep.model.low_rank import thin_factor
from qsweep.model.population_losses import half_square


class StructuredObjective(Objective):
    """An objective that equals the objective `plain`, for measurements of any shape.

    Args:
        plain: The objective of the run's loss, which is not asked for anything that involves the
            sensing.
        few_units: Whether the student has few hidden units, and the sensing works on them.
    """

    def __init__(self, plain: Objective, few_units: bool) -> None:
        super().__init__(plain.instance, plain.decay, plain.loss, plain.sensing)
        self._plain, self.constraint, self.is_square = plain, plain.constraint, plain.is_square
        self.few_units = few_units
        self.data = plain.data = Batch(self.sensing, self.instance.labels)

    def for_many_products(self) -> Self:
        return self

    @cached_property
    def _teacher_rows(self) -> Array | None:
        """A factor of the teacher with few rows, if the student has few units and there is one."""
        factor = thin_factor(self.teacher) if self.few_units else None
        return factor if factor is not None and len(factor) else None

    @cached_property
    def _held_out_labels(self) -> Array:
        """The teacher's outputs on the held-out samples."""
        return Point(self, self._teacher_rows, self.teacher).held_out_outputs

    def population_of(self, point: Point) -> float:
        if not self.sensing.held_out:
            return super().population_of(point)
        return half_square(point.held_out_outputs - self._held_out_labels)

    def distance(self, start: Point, end: Point) -> float:
        if not self.sensing.held_out:
            return super().distance(start, end)
        return half_square(end.held_out_outputs - start.held_out_outputs)

    @cached_property
    def teacher_size(self) -> float:
        return self.at(np.zeros((1, self.instance.d))).population

    def output_size(self, weights: Array) -> float:
        return self.change_loss(weights, weights / 2)

    def change_loss(self, weights: Array, move: Array) -> float:
        return self.sensing.product_loss(weights, 2 * move) * self._population_gain**2

    @property
    def _population_gain(self) -> float:
        """The link's gain if the population loss is taken on outputs, and 1 if it is a formula."""
        return self.link_gain if self.sensing.held_out else 1.0

    def probe(self) -> tuple[float, float, float]:
        """Measure four random matrices uvᵀ + vuᵀ, which are never formed; see `Objective.probe`."""
        pairs = np.random.default_rng(0).standard_normal((4, 2, 1, self.instance.d))
        misfit = sum(half_square(self.sensing.measure_product(u, 2 * v)) for u, v in pairs)
        norms = sum(2 * (np.vdot(u, u) * np.vdot(v, v) + np.vdot(u, v) ** 2) for u, v in pairs)
        population = sum(self.change_loss(u, v) for u, v in pairs)
        return misfit * self.link_gain**2, population, float(norms)

    def factor_of(self, student: Array) -> Array:
        if student is self.teacher and self._teacher_rows is not None:
            return self._teacher_rows
        return super().factor_of(student)

    def fit(self, point: Point) -> Fit:
        fit = super().fit(point)
        if self.sensing.on_weights:
            return fit
        return fit._replace(times_neg_grad=lambda rows: rows @ fit.neg_grad())

    def misfit(self, predictions: Array) -> float:
        return self._plain.misfit(predictions)

    def slopes(self, predictions: Array, labels: Array) -> Array:
        return self._plain.slopes(predictions, labels)

    def second_derivatives(self, predictions: Array) -> Array | float:
        return self._plain.second_derivatives(predictions)

    def sharpness_everywhere(self, batch: int) -> float | None:
        return self._plain.sharpness_everywhere(batch)

    def is_above_tangent(self, point: Point) -> bool:
        return self._plain.is_above_tangent(point)
