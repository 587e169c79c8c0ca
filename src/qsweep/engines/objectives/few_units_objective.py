"""The objective for students of few hidden units, whose steps and checks form no d × d matrix.

Every product with the data goes through the m × d weights W, at about 4ndm flops. See "Few units"
in docs/science/methods.md.
"""

import math
from collections.abc import Callable
from functools import cache, cached_property
from typing import Self

import numpy as np

from qsweep._util.array_types import Array
from qsweep.engines.objectives.constraints import Sphere
from qsweep.engines.objectives.few_units_products import FewUnitsProducts
from qsweep.engines.objectives.objective import Batch, Fit, Objective, Point
from qsweep.engines.objectives.sharpness_and_rates import top_eigenpair
from qsweep.model.low_rank import ThinMatrix, most_rows, thin_factor
from qsweep.model.sensing import RankOne


class FewUnitsPoint(Point):
    """A student of few units, whose losses and velocity are computed from its weights alone.

    The d × d matrices `student` and `neg_grad` are still available, at their usual cost.
    """

    objective: "FewUnits"

    def __init__(self, objective: "FewUnits", weights: Array) -> None:
        super().__init__(objective, weights)
        self.products = objective.products_for(len(weights))

    @cached_property
    def _pass_results(self) -> tuple[Array, Array | None]:
        """The results of one pass over the inputs X: the activations WXᵀ, and WG or None.

        G is the negative gradient of the training loss in A = WᵀW. The pass gives WG only under the
        square loss.
        """
        if self.objective.is_square:
            return self.products.square_loss_pass(self.weights)
        return self.products.activations(self.weights), None

    @property
    def activations(self) -> Array:
        """The m × n matrix WXᵀ, of each hidden unit's dot product with each input."""
        return self._pass_results[0]

    @cached_property
    def predictions(self) -> Array:
        return self.products.measure(self.weights, self.activations)

    @cached_property
    def slopes(self) -> Array:
        """The derivative of each sample's loss with respect to its prediction."""
        return self.objective.slopes(self.predictions, self.objective.data.labels)

    @cached_property
    def neg_weight_grad(self) -> Array:
        activations, from_pass = self._pass_results
        return (
            self.products.adjoint_product(self.weights, activations, -self.slopes)
            if from_pass is None
            else from_pass
        )

    @cached_property
    def population(self) -> float:
        objective = self.objective
        if objective.thin_teacher is None:
            return objective.population_loss(self.difference)
        return objective.sensing.product_loss(*objective.thin_teacher.excess(self.weights))

    @cached_property
    def fit(self) -> Fit:
        objective, slopes, labels = self.objective, self.slopes, self.objective.data.labels
        train = misfit = float(slopes @ slopes) / (2 * len(slopes))
        slope = math.sqrt(2 * train)
        if not objective.is_square:
            slope = objective.slope_size(self.predictions, slopes)
            train = float(np.mean(objective.loss(self.predictions, labels)[0]))
            misfit = objective.misfit(self.predictions)
        return Fit(
            train=train,
            misfit=misfit,
            slope=slope,
            neg_grad=lambda: objective.sensing.adjoint(-slopes),
            times_neg_grad=lambda rows: objective.adjoint_product(rows, -slopes),
        )

    def second_order(
        self, slopes: Array, second_derivatives: Array | float
    ) -> Callable[[Array], Array]:
        return self.products.second_order(
            self.weights, self.activations, slopes, second_derivatives
        )


class FewUnits(Objective):
    """An objective that equals the objective `dense`, but is computed without d × d matrices.

    It is for students of few hidden units, under `rank-one` sensing, or `centred` sensing of
    isotropic inputs.

    Attributes:
        thin_teacher: The teacher as a factor of few rows, or None if its rank is too high.
        products_for: Gives the `FewUnitsProducts` for a number of rows, and caches them.
    """

    few_units = True
    sensing: RankOne

    def __init__(self, dense: Objective) -> None:
        super().__init__(dense.instance, dense.decay, dense.loss, dense.sensing)
        self._dense, self.constraint, self.is_square = dense, dense.constraint, dense.is_square
        factor = thin_factor(self.teacher)
        self.thin_teacher = None if factor is None else ThinMatrix(factor)
        self.data = dense.data = data = Batch(self.sensing, self.instance.labels)
        squared_norm = self.constraint.size if isinstance(self.constraint, Sphere) else 0.0
        self.products_for = cache(lambda m: FewUnitsProducts(data, m, dense.decay, squared_norm))

    def for_many_products(self) -> Self:
        return self

    def at(self, weights: Array) -> Point:
        thin = len(weights) <= most_rows(self.instance.d)
        return FewUnitsPoint(self, weights) if thin else self._dense.at(weights)

    def factor_of(self, student: Array) -> Array:
        factor = thin_factor(student)
        return super().factor_of(student) if factor is None else factor

    def adjoint_product(self, rows: Array, values: Array) -> Array:
        """Return rows·(1/n) Σ values[k]·M_k, without summing the samples' matrices M_k."""
        products = self.products_for(len(rows))
        return products.adjoint_product(rows, products.activations(rows), values)

    def top_of_curvature(self, measured: Array, slopes: Array) -> float | None:
        if self.sensing.zero_mean:
            return None
        values = 2 * measured + slopes
        return top_eigenpair(lambda row: self.adjoint_product(row, values), (1, self.instance.d))[0]

    def change_loss(self, weights: Array, move: Array) -> float:
        return self.sensing.product_loss(weights, 2 * move)

    def gradient(self, weights: Array, batch: Batch) -> Array:
        if batch is not self.data:
            return super().gradient(weights, batch)
        return self.decay * weights - self.at(weights).neg_weight_grad

    def descend(self, weights: Array, rate: float, count: int) -> Array:
        if not self.is_square:
            return super().descend(weights, rate, count)
        return self.products_for(len(weights)).descend(weights, rate, count)

    def velocity_near(self, point: Point, move: Array, rough: bool) -> Array:
        return self.at(point.weights + move).velocity

    def misfit(self, predictions: Array) -> float:
        return self._dense.misfit(predictions)

    def slopes(self, predictions: Array, labels: Array) -> Array:
        return self._dense.slopes(predictions, labels)

    def second_derivatives(self, predictions: Array) -> Array | float:
        return self._dense.second_derivatives(predictions)

    def sharpness_everywhere(self, batch: int) -> float | None:
        return self._dense.sharpness_everywhere(batch)

    def is_above_tangent(self, point: Point) -> bool:
        return self._dense.is_above_tangent(point)
