import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats

from qsweep import QsweepError, fit_threshold
from qsweep.analysis.groups import median_interval

ALPHA = np.array([2.2, 2.35, 2.5, 2.75, 3, 3.5, 4, 5, 6])


def law(alpha):
    return 1000 * (np.asarray(alpha, float) - 2) ** -2


def noisy(rng, seeds, sigma):
    alpha = np.repeat(ALPHA, seeds)
    time = law(alpha) * np.exp(sigma * rng.normal(size=len(alpha)))
    return pd.DataFrame({"alpha": alpha, "time": time, "seed": np.tile(range(seeds), len(ALPHA))})


def test_an_exact_power_law():
    alpha = [2.5, 3, 4, 5, 6]
    fit = fit_threshold(pd.DataFrame({"alpha": alpha, "time": law(alpha)}))
    assert (fit.status, fit.points, fit.bootstrap_low) == ("ok", 5, None)
    assert (fit.alpha_c, fit.theta, fit.amplitude) == pytest.approx((2, 2, 1000), rel=1e-6)
    assert (fit.ci_low, fit.ci_high, fit.window_low) == pytest.approx((2, 2, 2), abs=1e-5)


def test_estimate_and_interval_match_scipy():
    table = noisy(np.random.default_rng(0), 1, 0.1)
    best, covariance = optimize.curve_fit(
        lambda a, c, theta, critical: c - theta * np.log(a - critical),
        table["alpha"], np.log(table["time"]), [7, 2, 2],
    )  # fmt: skip
    half = stats.t.ppf(0.95, len(ALPHA) - 3) * np.sqrt(covariance[2, 2])
    fit = fit_threshold(table, confidence=0.9)
    assert (fit.ci_low, fit.alpha_c, fit.ci_high) == pytest.approx(
        best[2] + half * np.array([-1, 0, 1]), abs=1e-4
    )


def test_the_t_interval_covers_95_percent():
    rng = np.random.default_rng(0)
    fits = [fit_threshold(noisy(rng, 9, 0.3), bootstrap=0) for _ in range(1000)]
    assert 0.92 <= np.mean([fit.ci_low <= 2 <= fit.ci_high for fit in fits]) <= 0.98


def test_the_bootstrap_covers_when_cells_share_seeds():
    rng, hits = np.random.default_rng(0), []
    for _ in range(60):
        table = noisy(rng, 60, 0.0)
        own = rng.normal(2, 0.05, 60)[table["seed"]]
        table["time"] = 1000 / (table["alpha"] - own) ** 2
        fit = fit_threshold(table, bootstrap=200)
        hits.append(fit.bootstrap_low <= 2 <= fit.bootstrap_high)
    assert np.mean(hits) >= 0.85


def test_censored_runs_do_not_bias_the_estimate_as_dropping_them_would():
    table = noisy(np.random.default_rng(0), 4000, 1.5)
    finished = table["time"] < 60_000
    censored = fit_threshold(table.assign(time=table["time"].where(finished)), bootstrap=0)
    dropped = fit_threshold(table[finished], bootstrap=0)
    assert (
        censored.alpha_c == fit_threshold(table, bootstrap=0).alpha_c == pytest.approx(2, abs=0.02)
    )
    assert dropped.alpha_c < 1.9


def test_medians_and_the_share_that_must_recover():
    time = [1, 2, 4, np.nan, 1, 2, np.inf, np.nan, 5, 6, 7, 8]
    fit = fit_threshold({"alpha": np.repeat([2, 1, 3], 4), "time": time})
    assert fit.cells["median_time"].tolist() == [np.inf, 3, 6.5]
    assert fit.cells["fitted"].tolist() == [False, True, True]


def test_row_order_does_not_matter():
    table = noisy(np.random.default_rng(1), 12, 0.5)
    assert (
        fit_threshold(table).record()
        == fit_threshold(table.sample(frac=1, random_state=0)).record()
    )


@pytest.mark.parametrize(
    ("alpha", "time", "status"),
    [
        ([3, 4, 5], law([3, 4, 5]), "too few points"),
        ([], [], "too few points"),
        (ALPHA, [np.nan] * 9, "too few points"),
        ([5, 5.1, 5.2, 5.3, 5.4], [100] * 5, "no divergence"),
        ([5, 5.1, 5.2, 5.3, 5.4], [101, 99, 100, 102, 98], "no divergence"),
        (ALPHA, ALPHA**2, "no divergence"),
        (ALPHA, np.exp(-3 * ALPHA), "optimum at a bound"),
        (ALPHA, [1e9] + [10] * 8, "optimum at a bound"),
        (ALPHA, [0] * 9, "recovered at time 0"),
    ],
)
def test_no_estimate_comes_with_a_reason(alpha, time, status):
    fit = fit_threshold({"alpha": alpha, "time": time})
    assert (fit.status, fit.alpha_c, fit.ci_low, fit.theta) == (status, None, None, None)


@pytest.mark.parametrize(
    ("table", "words"),
    [
        ({"alpha": [1]}, "column 'time'"),
        ({"alpha": [np.nan], "time": [1]}, "alpha must be"),
        ({"alpha": [1], "time": [-1]}, "time must be"),
        ({"alpha": [1], "time": ["slow"]}, "numbers"),
        ({"alpha": [1, 1], "time": [1, 2], "seed": [0, 0]}, "repeats"),
    ],
)
def test_bad_tables_are_refused(table, words):
    with pytest.raises(QsweepError, match=words):
        fit_threshold(table)


def test_the_interval_of_a_median():
    assert median_interval(np.arange(1.0, 101), 0.95) == (50.5, 40, 61)
    assert median_interval(np.arange(5.0), 0.95) == (2, None, None)
