"""The objective of a complex run in its real form, with one row of weights for each hidden unit."""

from functools import cached_property

from qsweep._util.array_types import Array
from qsweep.engines.objectives.constraints import Sphere
from qsweep.engines.objectives.few_units_products import FewUnitsProducts
from qsweep.engines.objectives.objective import Batch, Point
from qsweep.engines.objectives.sharpness_and_rates import top_eigenpair
from qsweep.engines.objectives.structured_objective import StructuredObjective
from qsweep.model.complex_field import paired_weights, unpaired_weights
from qsweep.model.low_rank import ThinMatrix
from qsweep.model.sensing import RankOne


class ComplexObjective(StructuredObjective):
    """The objective under `RankTwo` sensing, whose students are those of the paired weights."""

    _pairs_products: FewUnitsProducts | None = None  # made for the first call of `descend`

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

    def descend(self, weights: Array, rate: float, count: int) -> Array:
        """Take the steps of few units in the real kernels, which read each input once.

        A step of the paired weights on the single rows, paired again, is the complex step.
        """
        if not (self.few_units and self.is_square):
            return super().descend(weights, rate, count)
        if self._pairs_products is None:
            rows = Batch(RankOne(self.sensing.inputs, "gaussian"), self.data.labels)
            size = self.constraint.size if isinstance(self.constraint, Sphere) else 0.0
            self._pairs_products = FewUnitsProducts(rows, 2 * len(weights), self.decay, size, True)
        return unpaired_weights(self._pairs_products.descend(paired_weights(weights), rate, count))
