"""Two ways from cells to α_c: the paper's (section B.3), and one whose interval is calibrated."""

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

from qsweep._util.array_types import Array
from qsweep.analysis.cells import Cells
from qsweep.analysis.fit_settings import Fit
from qsweep.analysis.power_law import MIN_POINTS, PURE, Correction, PowerLaws, fit_power_laws

# The prior on b in T ∝ (α − α_c)^−θ·α^b: its mean is halfway between the pure law and b = θ, at
# which T levels off far from α_c. Descent on our model has b ≈ 0.75·θ. Good data overrule it.
PRIOR_SHARE, PRIOR_SPREAD = 0.5, 1.0
RESAMPLES = 400
_PILOT_RESAMPLES = 40
_COARSE = 3  # rounds that find a resample's α_c to a thousandth of its gap
_PAPERS_SHARE = Fit.model_fields["min_recovered"].default


class Plain:
    """The pure law through the α at which `min_recovered` of the seeds recovered."""

    prior = PURE

    def __init__(self, cells: Cells, least_share: float) -> None:
        self.cells, self._least_share = cells, least_share
        self.precision = np.ones(len(cells.alpha))
        self.used = self.usable(cells.medians, cells.shares)

    def usable(self, medians: Array, shares: Array) -> NDArray[np.bool_]:
        return (shares >= self._least_share - 1e-12) & (medians > 0) & np.isfinite(medians)

    def fit(self, used: NDArray[np.bool_]) -> PowerLaws:
        """A law for each row of `used`."""
        medians = np.broadcast_to(self.cells.medians, used.shape)
        return fit_power_laws(self.cells.alpha, medians, used * self.precision, self.prior)

    def resampled(self, count: int) -> Array:
        """α_c for resamples of the seeds. One at a bound counts: leaving it out would narrow
        the interval."""
        rng, estimates = np.random.default_rng(1), [np.zeros(0)]
        for medians, shares in self.cells.resample(count):
            used = self.usable(medians, shares)
            # Drawing the prior's mean too makes the spread cover what the data leave open of b.
            spread = PRIOR_SPREAD if self.prior.variance else 0.0
            prior = self.prior._replace(offset=rng.normal(0, spread, len(used)))
            laws = fit_power_laws(self.cells.alpha, medians, used * self.precision, prior, _COARSE)
            estimates.append(laws.alpha_c[used.sum(axis=1) >= MIN_POINTS - 1])
        return np.concatenate(estimates)

    def half_width(self, alpha_c: float, theta: float, confidence: float) -> float:
        """Student's t on the model linearised at the optimum: points − 3 degrees of freedom."""
        from statsmodels.regression.linear_model import OLS

        gap = self.cells.alpha[self.used] - alpha_c
        design = np.column_stack([np.ones_like(gap), -np.log(gap), theta / gap])
        regression = OLS(np.log(self.cells.medians[self.used]), design).fit()
        low, high = regression.conf_int(1 - confidence)[2]
        return float(high - low) / 2


class Calibrated(Plain):
    """The corrected law through every finite median, each weighted by its sampling error."""

    def __init__(self, cells: Cells, least_share: float) -> None:
        # The weights do the work of the paper's cut, so only a stricter one is applied.
        super().__init__(cells, least_share if least_share > _PAPERS_SHARE else 0.5)
        variances = cells.log_variances()
        known = np.flatnonzero(variances > 0)
        # Each variance is itself noisy, so it is pooled with its neighbours'. A cell that enters
        # only in resamples, or whose runs tie, takes theirs.
        logs = np.convolve(np.pad(np.log(variances[known]), 1, "edge"), [1 / 3] * 3, "valid")
        self.precision = np.exp(-np.interp(cells.alpha, cells.alpha[known], logs))
        self.prior = Correction(PRIOR_SHARE, PRIOR_SPREAD**2 / self._scatter())

    @staticmethod
    def applies(cells: Cells) -> bool:
        """Whether seeds show the sampling error: most finite medians have a spread of runs."""
        variances = cells.log_variances()
        return cells.seeds > 1 and (variances > 0).sum() > np.isfinite(variances).sum() / 2

    def _scatter(self) -> float:
        """The share of a median's variance that roughens the curve, and so blurs b.

        The rest, which comes of shared seeds, moves the curve as a whole.
        """
        ratios = []
        for medians, shares in self.cells.resample(_PILOT_RESAMPLES):
            used = self.usable(medians, shares)
            free = Correction(variance=1e8 / self.precision.min())
            laws = fit_power_laws(self.cells.alpha, medians, used * self.precision, free, 6)
            freedom = used.sum(axis=1) - 4
            # A resample has the sample's noise and as much again of its own.
            ratios += list(laws.misfit[freedom > 0] / freedom[freedom > 0] / 2)
        return max(float(np.median(ratios)), 1e-12) if ratios else 1.0

    def half_width(self, alpha_c: float, theta: float, confidence: float) -> float:
        """Student's t on the spread over resamples, with seeds − 1 degrees of freedom."""
        freedom = max(np.median(self.cells.runs[self.used]) - 1, 1)
        spread = self.resampled(RESAMPLES).std(ddof=1)
        return float(stdtrit(freedom, (1 + confidence) / 2) * spread)
