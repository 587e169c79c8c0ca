"""The proximal scheme of the paper's Proposition A.1, an implicit discretisation of the flow."""

import numpy as np
from scipy.optimize import minimize

from qsweep._util.array_types import Array
from qsweep._util.errors import QsweepError
from qsweep._util.python_values import plain_arguments
from qsweep.model.instance import Instance


@plain_arguments
def proximal_flow(instance: Instance, tau: float, steps: int) -> Array:
    """Run the proximal scheme on the training loss E_n, and return the student after each step.

    The students are A_p = B_pB_pᵀ for p = 0 to `steps`, stacked along the first axis. B_p minimises
    ‖B − B_{p−1}‖²/τ + E_n(BBᵀ), and is found by L-BFGS. A_p approximates the gradient flow's A(pτ),
    with an error of first order in τ. With the coefficient 2/τ that the paper prints in (A.4), it
    would approximate A(pτ/2).

    Args:
        instance: The data, and the start B_0.
        tau: The step τ, above 0.
        steps: How many steps to take.
    """
    if not (tau > 0 and steps >= 0):
        raise QsweepError(f"need tau > 0 and steps ≥ 0 (got tau = {tau}, steps = {steps})")
    operator, labels = instance.operator, instance.labels
    factor = instance.weights.T / np.sqrt(len(instance.weights))

    def objective(move: Array, last: Array) -> tuple[float, Array]:
        """Return the objective of one proximal step from the factor `last`, and its gradient.

        The variable `move` is (B − last)/√τ, flattened, which makes the Hessian close to 2I.
        """
        weights = (last + np.sqrt(tau) * move.reshape(last.shape)).T
        residuals = labels - operator.predict(weights)
        neg_grad = operator.adjoint_product(weights, residuals).T
        return move @ move + np.mean(residuals**2) / 2, 2 * (move - np.sqrt(tau) * neg_grad.ravel())

    students = [factor @ factor.T]
    for _ in range(steps):
        options = {"ftol": 1e-15, "gtol": 1e-10}
        best = minimize(
            objective, np.zeros(factor.size), (factor,), "L-BFGS-B", jac=True, options=options
        )
        factor = factor + np.sqrt(tau) * best.x.reshape(factor.shape)
        students.append(factor @ factor.T)
    return np.array(students)
