"""The wrapper that lets an objective call a user's loss plugin, and checks what it returns."""

import numpy as np

from qsweep._util.array_types import Array
from qsweep.plugins import return_checks
from qsweep.plugins.plugin_registry import PluginUse

_PAIR = "a pair: ℓ and ∂ℓ/∂prediction"
# Once a prediction is this many times the largest label, the run is taken to be diverging, and a
# NaN is not blamed on the plugin. The factor is a heuristic.
_FAR = 1e3


class PluginLoss:
    """A user's loss plugin, wrapped as a function of predictions and labels that checks its output.

    It returns each sample's loss ℓ, and each sample's slope ∂ℓ/∂prediction.
    """

    def __init__(self, use: PluginUse) -> None:
        self._use = use

    def __call__(self, predictions: Array, labels: Array) -> tuple[Array, Array]:
        """Return each sample's loss and its derivative, at a student's predictions.

        A derivative of NaN raises a PluginError, unless the run has already diverged.
        """
        values, slopes = self.anywhere(predictions, labels)
        if np.isnan(slopes).any() and np.abs(predictions).max() < _FAR * np.abs(labels).max():
            k = int(np.isnan(slopes).argmax())
            raise self._use.fault(f"has a slope of NaN at {_at(predictions[k], labels[k])}")
        return values, slopes

    def anywhere(self, predictions: Array, labels: Array) -> tuple[Array, Array]:
        """Return each sample's loss and its derivative, checking only the shapes of the results.

        The predictions may lie outside the loss's domain, so NaN is allowed.
        """
        use, shape = self._use, labels.shape
        returned = use.call(return_checks.read_only(predictions), return_checks.read_only(labels))
        if not (isinstance(returned, tuple | list) and len(returned) == 2):
            raise use.fault(f"must return {_PAIR}, for each sample")
        values = return_checks.shaped(use, returned[0], "ℓ for each sample", shape)
        slopes = return_checks.shaped(use, returned[1], "∂ℓ/∂prediction for each sample", shape)
        return values.copy(), slopes.copy()  # the plugin may reuse its arrays in the next call

    def check(self, predictions: Array, labels: Array) -> None:
        """Raise a PluginError unless the loss is finite and its derivative matches its values.

        The derivative is compared with finite differences, at `predictions` and on the way from
        them to the labels. A plugin that has passed with the same arguments is not checked again.
        """
        self._use.check_once(lambda: self._check(predictions, labels))

    def _check(self, start: Array, labels: Array) -> None:
        """Check the loss at the predictions `start`, and at two points nearer to the labels."""
        for share in (1.0, 0.3, 0.03):
            predictions = start if share == 1 else np.abs(share * start + (1 - share) * labels)
            values, slopes = self.anywhere(predictions, labels)
            if not (np.isfinite(values).all() and np.isfinite(slopes).all()):
                k = int(np.argmin(np.isfinite(values + slopes)))
                raise self._use.fault(f"is not finite at {_at(predictions[k], labels[k])}")
            self._check_slopes(predictions, labels, values, slopes)

    def _check_slopes(
        self, predictions: Array, labels: Array, values: Array, slopes: Array
    ) -> None:
        """Raise a PluginError if the plugin's `slopes` are not the derivatives of its `values`.

        Each slope must lie between the forward and the backward difference, within a tolerance. So
        at a kink, any slope between those of its two sides is accepted.
        """
        nudge = 1e-6 * (np.abs(predictions) + 1e-3 * np.abs(labels).mean()) + 1e-150
        with np.errstate(all="ignore"):
            sides = [
                (self.anywhere(predictions + h, labels)[0] - values) / h for h in (nudge, -nudge)
            ]
        low, high = np.minimum(*sides), np.maximum(*sides)
        tolerance = (
            1e-3 * np.abs(slopes) + 1e-5 * np.abs(slopes).mean() + 1e-14 * np.abs(values) / nudge
        )
        if (wrong := (slopes < low - tolerance) | (slopes > high + tolerance)).any():
            if np.array_equal(values, values.astype(np.float32)):
                raise self._use.fault(
                    "computes in float32, whose precision is too low for the differences that "
                    "qsweep takes of it; use float64, as with jax_enable_x64 in JAX"
                )
            k = int(wrong.argmax())
            raise self._use.fault(
                "has a slope that is not the derivative of its ℓ: at "
                f"{_at(predictions[k], labels[k])} it returns {slopes[k]:.6g}, and differences "
                f"give {(low[k] + high[k]) / 2:.6g}"
            )


def _at(prediction: float, label: float) -> str:
    """Return the words that name a prediction and a label in an error message."""
    return f"the prediction {prediction:.6g} and the label {label:.6g}"
