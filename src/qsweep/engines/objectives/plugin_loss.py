"""A user's loss, as an objective takes it."""

import numpy as np

from qsweep._util.array_types import Array
from qsweep.plugins import return_checks
from qsweep.plugins.plugin_registry import PluginUse

_PAIR = "a pair: ℓ and ∂ℓ/∂prediction"
_FAR = 1e3  # a prediction this many times the largest label belongs to a run that diverges


class PluginLoss:
    def __init__(self, use: PluginUse) -> None:
        self._use = use

    def __call__(self, predictions: Array, labels: Array) -> tuple[Array, Array]:
        """At a student's predictions, where a slope may be NaN only once the run has diverged."""
        values, slopes = self.anywhere(predictions, labels)
        if np.isnan(slopes).any() and np.abs(predictions).max() < _FAR * np.abs(labels).max():
            k = int(np.isnan(slopes).argmax())
            raise self._use.fault(f"has a slope of NaN at {_at(predictions[k], labels[k])}")
        return values, slopes

    def anywhere(self, predictions: Array, labels: Array) -> tuple[Array, Array]:
        """At any numbers, which may be outside the loss's domain."""
        use, shape = self._use, labels.shape
        found = use.call(return_checks.read_only(predictions), return_checks.read_only(labels))
        if not (isinstance(found, tuple | list) and len(found) == 2):
            raise use.fault(f"must return {_PAIR}, for each sample")
        values = return_checks.shaped(use, found[0], "ℓ for each sample", shape)
        slopes = return_checks.shaped(use, found[1], "∂ℓ/∂prediction for each sample", shape)
        return values.copy(), slopes.copy()  # the piece may fill the same arrays again

    def check(self, predictions: Array, labels: Array) -> None:
        """Its slopes against differences, on the way from these predictions to the labels."""
        self._use.check_once(lambda: self._check(predictions, labels))

    def _check(self, start: Array, labels: Array) -> None:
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
        """At a kink, any slope between those on its two sides will do."""
        nudge = 1e-6 * (np.abs(predictions) + 1e-3 * np.abs(labels).mean()) + 1e-150
        with np.errstate(all="ignore"):
            sides = [
                (self.anywhere(predictions + h, labels)[0] - values) / h for h in (nudge, -nudge)
            ]
        low, high = np.minimum(*sides), np.maximum(*sides)
        slack = (
            1e-3 * np.abs(slopes) + 1e-5 * np.abs(slopes).mean() + 1e-14 * np.abs(values) / nudge
        )
        if (wrong := (slopes < low - slack) | (slopes > high + slack)).any():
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
    return f"the prediction {prediction:.6g} and the label {label:.6g}"
