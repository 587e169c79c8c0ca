"""The wrapper that lets an objective call a user's loss plugin, and checks what it returns."""

from typing import Any

import numpy as np

from qsweep._util.array_types import Array
from qsweep.model.instance import Instance
from qsweep.plugins import return_checks
from qsweep.plugins.plugin_registry import PluginUse

_PAIR = "a pair: ℓ and ∂ℓ/∂prediction"
# Once a prediction is this many times the largest label, the run is taken to be diverging, and a
# NaN is not blamed on the plugin. The factor is a heuristic.
_FAR = 1e3
# The slopes of up to this many of a sample's outputs are checked, each by two more calls.
_MOST_OUTPUTS = 64


class PluginLoss:
    """A user's loss plugin, wrapped as a function of predictions and labels that checks its output.

    It returns each sample's loss ℓ, and the slope ∂ℓ/∂prediction for each of the sample's outputs.
    """

    def __init__(self, use: PluginUse) -> None:
        self._use = use

    def __call__(self, predictions: Array, labels: Array) -> tuple[Array, Array]:
        """Return each sample's loss and its derivative, at a student's predictions.

        A derivative of NaN raises a PluginError, unless the run has already diverged.
        """
        values, slopes = self.anywhere(predictions, labels)
        if np.isnan(slopes).any() and np.abs(predictions).max() < _FAR * np.abs(labels).max():
            raise self._use.fault(
                f"has a slope of NaN {_at(np.isnan(slopes), predictions, labels)}"
            )
        return values, slopes

    def anywhere(self, predictions: Array, labels: Array) -> tuple[Array, Array]:
        """Return each sample's loss and its derivative, checking only the shapes of the results.

        The predictions may lie outside the loss's domain, so NaN is allowed.
        """
        use, shape = self._use, labels.shape
        returned = use.call(return_checks.read_only(predictions), return_checks.read_only(labels))
        if not (isinstance(returned, tuple | list) and len(returned) == 2):
            raise use.fault(f"must return {_PAIR}, for each sample")
        values = return_checks.numbers(use, returned[0], "ℓ for each sample")
        by_sample = shape[:1] if values.ndim == 1 else shape
        values = return_checks.shaped(use, values, "ℓ for each sample", by_sample)
        slopes = return_checks.shaped(use, returned[1], "∂ℓ/∂prediction for each sample", shape)
        # Both are new arrays, since the plugin may reuse its own in the next call.
        return values.reshape(len(values), -1).sum(axis=1), slopes.copy()

    def check(self, instance: Instance) -> None:
        """Raise a PluginError unless the loss is finite and its derivative matches its values.

        The derivative is compared with finite differences, at the outputs of the instance's initial
        student and on the way from them to the labels. A plugin that has passed with the same
        arguments, on samples of the same shape, is not checked again.
        """
        sensing = instance.operator
        self._use.check_once(lambda: self._check(instance), str((sensing.shape, sensing.has_link)))

    def _check(self, instance: Instance) -> None:
        """Check the loss at the initial student's outputs, and at two points nearer the labels."""
        sensing, units, labels = instance.operator, instance.weights, instance.labels
        start = sensing.link(sensing.predict(units) / len(units))
        for share in (1.0, 0.3, 0.03):
            predictions = start if share == 1 else np.abs(share * start + (1 - share) * labels)
            values, slopes = self.anywhere(predictions, labels)
            if not (finite := np.isfinite(values + slopes.T).T).all():
                raise self._use.fault(f"is not finite {_at(~finite, predictions, labels)}")
            outputs = list(np.ndindex(labels.shape[1:]))
            for output in outputs[:: len(outputs) // _MOST_OUTPUTS + 1]:
                self._check_slopes(predictions, labels, (slice(None), *output))

    def _check_slopes(self, predictions: Array, labels: Array, output: tuple[Any, ...]) -> None:
        """Raise a PluginError if the slopes for one output are not the derivatives of the loss.

        `output` indexes that output of every sample. Each slope must lie between the forward and
        the backward difference, within a tolerance. So at a kink, any slope between those of its
        two sides is accepted.
        """
        values, all_slopes = self.anywhere(predictions, labels)
        slopes, step = all_slopes[output], np.zeros(labels.shape)
        nudge = 1e-6 * (np.abs(predictions[output]) + 1e-3 * np.abs(labels).mean()) + 1e-150
        step[output] = nudge
        with np.errstate(all="ignore"):
            sides = [
                (self.anywhere(predictions + sign * step, labels)[0] - values) / (sign * nudge)
                for sign in (1, -1)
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
                "has a slope that is not the derivative of its ℓ: "
                f"{_at(wrong, predictions[output], labels[output])} it returns {slopes[k]:.6g}, "
                f"and differences give {(low[k] + high[k]) / 2:.6g}"
            )


def _at(wrong: np.ndarray, predictions: Array, labels: Array) -> str:
    """Return the words that name the first prediction and label at which `wrong` is true."""
    return f"at the prediction {predictions[wrong][0]:.6g} and the label {labels[wrong][0]:.6g}"
