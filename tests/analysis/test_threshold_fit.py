import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats

from qsweep import QsweepError, fit_threshold
from qsweep.analysis.power_law import Correction, fit_power_laws
from qsweep.analysis.thresholds_table import median_interval
from qsweep.sweep.sample_sizes import AUTO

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


@pytest.mark.slow
def test_the_papers_interval_covers_95_percent_where_cells_are_independent():
    rng = np.random.default_rng(0)
    fits = [fit_threshold(noisy(rng, 9, 0.3).drop(columns="seed")) for _ in range(300)]
    assert 0.92 <= np.mean([fit.ci_low <= 2 <= fit.ci_high for fit in fits]) <= 0.98
    assert np.median([fit.ci_high - fit.alpha_c for fit in fits]) < 0.08


def with_own_thresholds(rng, seeds, correction):
    """Each seed diverges at a threshold of its own, and their median is 2."""
    alpha, seed = np.meshgrid(2 * np.array(AUTO), np.arange(seeds))
    gap = alpha - rng.normal(2, 0.25, (seeds, 1))
    time = 1000 * alpha**correction / gap**2 * np.exp(0.3 * rng.normal(size=gap.shape))
    columns = {"alpha": alpha, "seed": seed, "time": np.where(gap > 0, time, np.nan)}
    return pd.DataFrame({name: values.ravel() for name, values in columns.items()})


@pytest.mark.slow
@pytest.mark.parametrize("correction", [0, 2])
def test_the_calibrated_interval_covers_when_cells_share_seeds(correction):
    rng = np.random.default_rng(0)
    fits = [
        fit_threshold(with_own_thresholds(rng, 100, correction), bootstrap=0) for _ in range(50)
    ]
    fits = pd.DataFrame([fit.record() for fit in fits])
    assert ((fits["ci_low"] <= 2) & (fits["ci_high"] >= 2)).mean() >= 0.88
    assert ((fits["ci_plain_low"] <= 2) & (fits["ci_plain_high"] >= 2)).mean() < 0.7
    assert fits["alpha_c"].mean() == pytest.approx(2, abs=0.02)
    assert fits["correction"].median() == pytest.approx(correction, abs=0.3)
    half = (fits["ci_high"] - fits["alpha_c"]).median()
    assert half == pytest.approx(2 * fits["alpha_c"].std(), rel=0.4)


def test_a_corrected_law_is_found_exactly_if_seeds_only_scale_it():
    table = noisy(np.random.default_rng(0), 10, 0.0)
    table["time"] *= (table["alpha"] / 2) ** 1.5 * 1.1 ** (table["seed"] - 4.5)
    fit = fit_threshold(table)
    assert (fit.alpha_c, fit.theta, fit.correction) == pytest.approx((2, 2, 1.5), abs=1e-3)
    assert fit.amplitude == pytest.approx(1000, rel=0.01)
    assert fit.alpha_c_plain > 2.05


def test_the_prior_is_a_penalty_in_least_squares():
    rng = np.random.default_rng(0)
    times, weights = law(ALPHA) * np.exp(rng.normal(0, 0.1, 9)), rng.uniform(10, 100, 9)

    def residuals(unknowns):
        c, theta, critical, b = unknowns
        misses = np.log(times) - c + theta * np.log(ALPHA - critical) - b * np.log(ALPHA)
        return [*(np.sqrt(weights) * misses), (b - 0.5 * theta - 0.2) / 0.7]

    best = optimize.least_squares(residuals, [7, 2, 2, 0], xtol=1e-12, ftol=1e-12)
    ours = fit_power_laws(ALPHA, times[None], weights[None], Correction(0.5, 0.49, 0.2))
    found = np.ravel([ours.intercept, ours.theta, ours.alpha_c, ours.correction, ours.misfit])
    assert found == pytest.approx([*best.x, 2 * best.cost], abs=1e-4)


def test_the_papers_recipe_stands_beside_ours_and_alone_without_seeds():
    table = with_own_thresholds(np.random.default_rng(1), 40, 2)
    both, alone = fit_threshold(table), fit_threshold(table.drop(columns="seed"))
    plain = (both.alpha_c_plain, both.ci_plain_low, both.ci_plain_high)
    assert plain == (alone.alpha_c, alone.ci_low, alone.ci_high)
    assert plain == (alone.alpha_c_plain, alone.ci_plain_low, alone.ci_plain_high)
    assert both.alpha_c != alone.alpha_c
    assert both.points > alone.points == (alone.cells["recovered"] >= 0.7).sum()
    strict = fit_threshold(table, min_recovered=1)
    assert strict.points == (strict.cells["recovered"] == 1).sum()


def test_trendless_noise_gives_no_estimate():
    rng, alpha = np.random.default_rng(0), np.arange(2.5, 6.1, 0.5)
    noise = np.exp(rng.normal(5, 0.5, (200, len(alpha))))
    assert sum(fit_threshold({"alpha": alpha, "time": t}).status == "ok" for t in noise) <= 4


def test_unstable_runs_are_named_if_they_can_have_moved_the_fit():
    table = with_own_thresholds(np.random.default_rng(0), 20, 0).assign(outcome="recovered")
    table.loc[table["time"].isna(), "outcome"] = "overfit"
    table.loc[0, ["time", "outcome"]] = np.nan, "diverged"  # where next to none recover anyway
    assert fit_threshold(table).warning is None
    table.loc[[14, 15], ["time", "outcome"]] = np.nan, "oscillating"
    assert "2 unstable runs" in fit_threshold(table).warning


def test_where_half_recover():
    time = [np.nan] * 4 + [9, np.nan, np.nan, np.nan] + [5] * 4
    fit = fit_threshold({"alpha": np.repeat([1, 2, 5], 4), "time": time})
    assert fit.alpha_half == pytest.approx(3)  # a third of the way from 1/4 to 1
    assert fit_threshold({"alpha": [1, 2], "time": [5, 4]}).alpha_half is None


def test_the_bootstrap_covers_when_cells_share_seeds():
    rng, hits = np.random.default_rng(0), []
    for _ in range(40):
        table = noisy(rng, 60, 0.0)
        own = rng.normal(2, 0.05, 60)[table["seed"]]
        table["time"] = 1000 / (table["alpha"] - own) ** 2
        fit = fit_threshold(table, bootstrap=200)
        hits.append(fit.bootstrap_low <= 2 <= fit.bootstrap_high)
        assert fit.bootstrap_high - fit.bootstrap_low < 0.07
    assert np.mean(hits) >= 0.85


def test_censored_runs_do_not_bias_the_estimate_as_dropping_them_would():
    table = noisy(np.random.default_rng(0), 4000, 1.5)
    finished = table["time"] < 60_000
    censored = fit_threshold(table.assign(time=table["time"].where(finished)), bootstrap=0)
    dropped = fit_threshold(table[finished], bootstrap=0)
    assert censored.alpha_c == fit_threshold(table, bootstrap=0).alpha_c
    assert 1.85 < censored.ci_low < 2 < censored.ci_high < 2.15
    assert censored.alpha_c_plain == pytest.approx(2, abs=0.02)
    assert max(dropped.alpha_c, dropped.alpha_c_plain) < 1.9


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
        (np.arange(2.5, 6.1, 0.5), [233, 156, 102, 94, 118, 166, 90, 134], "no divergence"),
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
        ({"alpha": [1, 2], "time": [1]}, "equal length"),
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
