"""The objective of a complex run in its real form, with one row of weights for each hidden unit."""

from functools import cached_property

import numpy as np

from qsweep._util.array_types import Array
from qsweep.engines.objectives.few_units_products import FewUnitsProducts
from qsweep.engines.objectives.objective import Batch, Point
from qsweep.engines.objectives.sharpness_and_rates import top_eigenpair
from qsweep.engines.objectives.structured_objective import StructuredObjective
from qsweep.model.complex_field import complex_rows, paired_weights, unpaired_weights
from qsweep.model.low_rank import ThinMatrix
from qsweep.model.sensing import RankOne


class ComplexObjective(StructuredObjective):
    """The objective under `RankTwo` sensing, whose students are those of the paired weights."""

    def student_factor(self, weights: Array) -> Array:
        return paired_weights(weights)

    @cached_property
    def _thin_teacher(self) -> ThinMatrix | None:
        """The teacher as a factor of few rows, or None if the student or the teacher has many."""
        return None if self._teacher_rows is None else ThinMatrix(self._teacher_rows)

    def population_of(self, point: Point) -> float:
        if self._thin_teacher is None or not point.has_weights:
            return super().population_of(point)
        return self.sensing.product_loss(*self._thin_teacher.excess(paired_weights(point.weights)))

    def top_of_curvature(self, measured: Array, slopes: Array) -> float | None:
        if not self.few_units:
            return super().top_of_curvature(measured, slopes)
        product = self.sensing.times_adjoint(2 * measured + slopes)
        return top_eigenpair(product, (1, self.instance.d))[0]

    _pairs_products: FewUnitsProducts | None = None

    def descend(self, weights: Array, rate: float, count: int) -> Array:
        """Take the steps of few units in the real kernels, which read each input once.

        A step of the paired weights on the single rows, paired again, is the complex step.
        """
        if not (self.few_units and self.is_square):
            return super().descend(weights, rate, count)
        if self._pairs_products is None:
            rows = Batch(RankOne(self.sensing.inputs, "gaussian"), self.data.labels)
            self._pairs_products = FewUnitsProducts(rows, 2 * len(weights), self.decay, 0.0)
        pairs = paired_weights(weights)
        units, turned = complex_rows(pairs)[::2], complex_rows(pairs)[1::2]
        for _ in range(count):
            stepped = complex_rows(self._pairs_products.descend(pairs, rate, 1))
            np.multiply(stepped[::2] - 1j * stepped[1::2], 0.5, out=units)
            np.multiply(units, 1j, out=turned)
            pairs[:] = self.constraint.retract(pairs)
        return unpaired_weights(pairs)
