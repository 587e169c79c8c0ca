"""The trial of a sensing plugin, which checks its methods against each other on random matrices."""

import math

import numpy as np
from numpy.linalg import norm

from qsweep._util.array_types import Array
from qsweep.model.sensing import Sensing
from qsweep.plugins.plugin_registry import PluginUse

_TOLERANCE = 1e-5  # relative, which leaves room for a plugin that computes in float32
# Up to this d, `visible` is checked to keep all that the samples see. That takes d² calls.
_VISIBLE_TO = 32


def _differ(found: Array, wanted: Array) -> bool:
    """Return whether two arrays differ by more than rounding, or are not finite."""
    return found.shape != wanted.shape or not norm(found - wanted) <= _TOLERANCE * norm(wanted)


def _check_measure(
    use: PluginUse, sensing: Sensing, one: Array, other: Array, values: Array
) -> None:
    """Check that `measure` is finite and linear, and that `adjoint` is its adjoint."""
    measured = sensing.measure(one)
    if not np.isfinite(measured).all():
        raise use.fault("returned NaN or infinite values from measure", use.place_of("measure"))
    if _differ(sensing.measure(one - 2 * other) + 2 * sensing.measure(other), measured):
        raise use.fault(
            "must measure linearly, as tr(M·matrix), and does not; put any nonlinear part in link",
            use.place_of("measure"),
        )
    for weights in (values, np.abs(values) * np.sign(measured)):
        wanted = np.vdot(weights, measured)
        found = len(values) * np.vdot(sensing.adjoint(weights), one)
        if not abs(found - wanted) <= _TOLERANCE * norm(measured) * norm(weights):
            raise use.fault(
                f"has an adjoint that does not match its measure: Σ value·measure(A) is "
                f"{wanted:.6g}, and tr(adjoint(values)·A) is {found:.6g}. It must be "
                "Σ value·M, with no 1/n, and repeated samples must add up",
                use.place_of("adjoint"),
            )


def _check_weights_methods(use: PluginUse, sensing: Sensing, weights: Array, values: Array) -> None:
    """Check `measure_weights` against `measure`, and `adjoint_weights` against `adjoint`."""
    m = len(weights)
    if _differ(sensing.predict(weights), sensing.measure(weights.T @ weights)):
        raise use.fault(
            f"has a measure_weights that disagrees with its measure, for m = {m}. It must equal "
            "measure(samples, weights.T @ weights)",
            use.place_of("measure_weights"),
        )
    if _differ(sensing.adjoint_product(weights, values), weights @ sensing.adjoint(values)):
        raise use.fault(
            f"has an adjoint_weights that disagrees with its adjoint, for m = {m}. It must equal "
            "weights @ (S + S.T) / 2, where S is adjoint(samples, values)",
            use.place_of("adjoint_weights"),
        )


def _check_link(use: PluginUse, sensing: Sensing, scores: Array, rng: np.random.Generator) -> None:
    """Check that `link` keeps the samples apart, and `link_adjoint` against its differences."""
    n, outputs = len(scores), sensing.link(scores)
    if not np.isfinite(outputs).all():
        raise use.fault("returned NaN or infinite values from link", use.place_of("link"))
    if _differ(sensing.link(scores[: n // 2 + 1]), outputs[: n // 2 + 1]):
        raise use.fault(
            "has a link that mixes the samples, which lie along the first axis; use another axis",
            use.place_of("link"),
        )
    values, nudge = rng.standard_normal(outputs.shape), scores * rng.normal(0, 1e-6, scores.shape)
    change = (sensing.link(scores + nudge) - sensing.link(scores - nudge)) / 2
    terms = values * change, sensing.link_adjoint(scores, values) * nudge, np.abs(values * outputs)
    wanted, found, sizes = (term.reshape(n, -1).sum(axis=1) for term in terms)
    tolerance = 1e-3 * np.abs(wanted) + 1e-5 * np.abs(wanted).mean() + 1e-14 * sizes
    # A few samples may be nudged across a kink of the link.
    if (wrong := ~(np.abs(found - wanted) <= tolerance)).sum() > n // 200:
        k = int(wrong.argmax())
        raise use.fault(
            "has a link_adjoint that does not match its link: along one direction it gives the "
            f"slope {1e6 * found[k]:.6g}, and differences of link give {1e6 * wanted[k]:.6g}. It "
            "must be the gradient of Σ values·link(scores) in the scores, in float64",
            use.place_of("link_adjoint"),
        )


def _check_visible(
    use: PluginUse, sensing: Sensing, one: Array, other: Array, gradient: Array
) -> None:
    """Check that `visible` is linear, and that it drops no part of a `gradient` of the outputs."""
    place = use.place_of("visible")

    def visible(matrix: Array) -> Array:
        return np.ravel(np.asarray(sensing.visible(matrix)))

    seen = visible(one)
    if not seen.any() or _differ(visible(one - 2 * other) + 2 * visible(other), seen):
        raise use.fault("must return from visible a part of the matrix, linear in it", place)
    if len(one) > _VISIBLE_TO:
        return
    units = np.eye(len(one))
    basis = [np.outer(u, v) + np.outer(v, u) for k, u in enumerate(units) for v in units[: k + 1]]
    parts = np.array([visible(matrix) for matrix in basis])
    slopes = np.array([np.vdot(gradient, matrix) for matrix in basis])
    if _differ(parts @ np.linalg.lstsq(parts, slopes)[0], slopes):
        raise use.fault("has a visible that leaves out a part which its samples measure", place)


def check(use: PluginUse, sensing: Sensing, d: int) -> None:
    """Raise a PluginError, which names the method's line, if a sensing plugin is inconsistent.

    Args:
        use: The plugin.
        sensing: The plugin's operator, on any samples.
        d: The dimension.
    """
    rng = np.random.default_rng(0)
    one, other = (m + m.T for m in rng.standard_normal((2, d, d)))
    values = rng.standard_normal((len(sensing.inputs), *sensing.shape))
    _check_measure(use, sensing, one, other, values)
    for m in (1, 3) if sensing.on_weights else ():
        _check_weights_methods(use, sensing, rng.standard_normal((m, d)), values)
    if sensing.has_link:
        scores = sensing.predict(rng.standard_normal((2, d)))
        for scale in (0.5, 0.005):  # a link may be flat at either
            _check_link(use, sensing, scale * scores, rng)
        pulls = rng.standard_normal(sensing.link(scores).shape)
        values = sensing.link_adjoint(0.005 * scores, pulls)
    if "visible" in use.traits:
        _check_visible(use, sensing, one, other, sensing.adjoint(values))
    if "population_loss" in use.traits:
        size, twice = sensing.population_loss(one), sensing.population_loss(-2 * one)
        if not (0 < size < math.inf and math.isclose(twice, 4 * size, rel_tol=_TOLERANCE)):
            raise use.fault(
                "must have a population_loss that is positive, and quadratic in A − A*",
                use.place_of("population_loss"),
            )
