"""Analysing one group of runs into its row of the table `thresholds` and its rows of `cells`."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from scipy.special import bdtr

from qsweep._util.array_types import Array
from qsweep.analysis import fit_warnings
from qsweep.analysis.fit_settings import Fit, Success
from qsweep.analysis.half_recovery_point import Shares
from qsweep.analysis.paper_claims import fails_ratio_test
from qsweep.analysis.power_law import OK
from qsweep.analysis.threshold_fit import fit_cells
from qsweep.analysis.times_by_alpha import Cells
from qsweep.engines.default_loss_threshold import expected_size, size_of_spectrum
from qsweep.engines.settings import Training
from qsweep.model.complex_field import REAL
from qsweep.model.model_settings import Ensemble
from qsweep.model.sensing import RANK_ONE
from qsweep.plugins.plugin_registry import PluginUse
from qsweep.theory.thresholds import (
    paper_samples,
    predicted_samples,
    statistical_dimension,
    unpinned_samples,
)

# The statuses of a group that has no runs, and of one whose runs cannot count as recovered.
NOT_TRAINED = "not trained"
NO_THRESHOLD = "threshold is 0"
# The columns of the table `runs` that `analyse_group` needs.
RUN_COLUMNS = [
    *["group", "d", "n", "alpha", "seed", "outcome", "time", "train_loss", "population_loss"],
    *["unique", "least_trace", "mse", "teacher_spectrum"],
]


def why_no_theory(ensemble: Ensemble, training: Training) -> str | None:
    """Return why the theory of thresholds does not apply to these settings, or None if it does.

    The theory says that training recovers the teacher exactly when the teacher is the only positive
    semidefinite matrix that fits the data. The reason goes into the column `note`.
    """
    parts = (ensemble.init, training.engine, training.loss)
    if (
        ensemble.has_custom_teacher
        or ensemble.has_custom_samples
        or any(type(part) is PluginUse for part in parts)
    ):
        return "the theory of thresholds is not known to hold for plugins or arrays of your own"
    if training.traits.bayesian:
        return "an estimate that knows the prior can recover where the fit is not unique"
    if not training.is_ordinary or ensemble.init == "warm":
        return "the theory of thresholds is for the square loss, free weights and a blind start"
    if training.online:
        return "online steps see fresh data, so n sets no limit"
    if ensemble.width < ensemble.d:
        return "a student narrower than d can be trapped even where the fit is unique"
    if training.decays:
        return "weight decay moves the minimum away from the teacher, if faint to the least trace"
    return ensemble.why_no_unique_fit()


def theory_lines(
    d: int, m_star: int, sensing: str = RANK_ONE, field: str = REAL
) -> dict[str, float]:
    """Return the thresholds in α = n/d that theory predicts, keyed by their column names.

    Rank-one sensing has three: the paper's (A.16), the statistical dimension and qsweep's
    conjecture. Centred and goe sensing have only `alpha_predicted`. The paper does not cover
    complex signals.
    """
    if sensing != RANK_ONE:
        return {"alpha_predicted": unpinned_samples(d, m_star) / d}
    return ({"alpha_paper": paper_samples(d, m_star) / d} if field == REAL else {}) | {
        "alpha_statistical": statistical_dimension(d, m_star, field) / d,
        "alpha_predicted": predicted_samples(d, m_star, field) / d,
    }


def median_interval(values: Array, confidence: float) -> tuple[float, float | None, float | None]:
    """Return the median of `values`, and the two ends of its distribution-free interval.

    The ends are order statistics. They are None if there are too few values for the level
    `confidence`.
    """
    ordered, count = np.sort(values), len(values)
    outside = int((2 * bdtr(np.arange(count // 2 + 1), count, 0.5) <= 1 - confidence).sum())
    if not outside:
        return float(np.median(ordered)), None, None
    return float(np.median(ordered)), float(ordered[outside - 1]), float(ordered[-outside])


def _describe_cells(runs: pd.DataFrame, d: int) -> pd.DataFrame:
    """Return a row of statistics for each sample size n in one group's `runs`.

    They are the shares of runs that did not overfit, that are certified unique and that diverged.
    Over the runs that did not diverge, they are the mean mse with its standard error, and the
    quartiles of the final population loss.
    """
    overfit = fails_ratio_test(runs, d)
    by_size = runs.assign(
        not_overfit=(runs["outcome"] == "recovered")
        | (~overfit & (runs["outcome"] == "unfinished")),
        unique=runs["unique"].astype(float),
        least_trace=runs["least_trace"].map({True: 1.0, False: 0.0}).astype(float),
        loss=runs["population_loss"].where(runs["outcome"] != "diverged"),
        diverged=runs["outcome"] == "diverged",
        mse=runs["mse"].where(runs["outcome"] != "diverged"),
    ).groupby("n")
    cells = by_size[["not_overfit", "unique", "least_trace", "diverged"]].mean()
    cells["mse_mean"], cells["mse_error"] = by_size["mse"].mean(), by_size["mse"].sem()
    for name, level in [("loss_q1", 0.25), ("loss_median", 0.5), ("loss_q3", 0.75)]:
        cells[name] = by_size["loss"].quantile(level)
    return cells.reset_index()


def _zero_student_loss(ensemble: Ensemble, custom_spectra: list[Array]) -> float:
    """Return the typical population loss of the student A = 0, which measures the teacher's size.

    For a user's own teacher it is the median over `custom_spectra`, that teacher's eigenvalues at
    several seeds. With a user's own inputs or sensing it is unknown, and 0 is returned.
    """
    if ensemble.has_custom_samples:
        return 0.0
    if not ensemble.has_custom_teacher:
        return expected_size(ensemble)
    return float(np.median([size_of_spectrum(ensemble, values) for values in custom_spectra]))


def _judged(runs: pd.DataFrame, success: Success) -> pd.DataFrame:
    """Return `runs` as if exactly those that meet the user's test had recovered, at the time 0."""
    diverged = (runs["outcome"] == "diverged").to_numpy(bool)
    met = success.met_by(runs[success.column].to_numpy(float), diverged)
    return runs.assign(
        time=np.where(met, 0.0, np.nan), outcome=runs["outcome"].mask(met, "recovered")
    )


def analyse_group(
    ensemble: Ensemble,
    training: Training,
    runs: pd.DataFrame,
    certified: Mapping[str, Array],
    settings: Fit,
) -> tuple[dict[str, str | float | None], pd.DataFrame]:
    """Return one group's row of the table `thresholds`, and its rows of the table `cells`.

    Neither includes the columns for the group's settings. If the group has no runs, its
    `alpha_half` is where half of the seeds are certified unique.

    Args:
        ensemble: The model's settings.
        training: The settings of training.
        runs: The group's rows of the table `runs`, with at least `RUN_COLUMNS` and any
            column that `settings.success` tests.
        certified: For "unique" and "least_trace", each certified seed's smallest n at which the
            teacher is the only such fit.
        settings: The settings of the fit.
    """
    # Imported here since it loads SciPy's solvers, which this module's other users do not need.
    from qsweep.analysis.predicted_errors import bayes_errors, custom_spectra, minimiser_errors

    success = settings.success
    judged = _judged(runs, success) if success else runs
    fit = fit_cells(Cells(judged), settings, training)
    record, spectra = fit.record(), custom_spectra(ensemble, runs)
    if runs.empty:
        record["status"] = NOT_TRAINED
        record |= Shares.of_thresholds(
            certified["unique"], ensemble.d, settings.confidence
        ).record()
    elif success:
        stopped = (runs["outcome"] == "recovered") & judged["time"].isna()
        early = fit_warnings.stopped_early(int(stopped.sum()), success.column)
        record |= {"success": str(success), "warning": fit_warnings.joined(early, fit.warning)}
    elif training.threshold == 0:
        record |= {"status": NO_THRESHOLD, "warning": None}
    elif loose := fit_warnings.loose(training.threshold, _zero_student_loss(ensemble, spectra)):
        record["warning"] = fit_warnings.joined(loose, fit.warning)
        record["status"] = fit_warnings.LOOSE_THRESHOLD if fit.status == OK else fit.status
    record["note"] = why_no_theory(ensemble, training)
    if success and len(runs):
        record["note"] = "the theory of thresholds is for exact recovery, and not for fit.success"
    if record["note"] is None:
        record |= theory_lines(ensemble.d, ensemble.m_star, str(ensemble.sensing), ensemble.field)
        record["note"] = ensemble.why_no_certificate()
    for criterion, sizes in certified.items():
        if len(sizes):
            names = [f"alpha_{criterion}{end}" for end in ("", "_low", "_high")]
            values = median_interval(sizes / ensemble.d, settings.confidence)
            record |= dict(zip(names, values, strict=True))
    cells = pd.concat([fit.cells, _describe_cells(runs, ensemble.d)], axis=1)
    sizes, seeds = cells["n"].to_numpy(float), np.unique(runs["seed"]).tolist()
    return record, cells.assign(
        n_over_d2=sizes / ensemble.d**2,
        delta=ensemble.noise_per_d,
        mse_bayes=bayes_errors(ensemble, training, sizes),
        mse_theory=minimiser_errors(ensemble, training, seeds, sizes, spectra),
    )
