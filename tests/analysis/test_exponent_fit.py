"""`fit_exponent` on synthetic curves, and logarithmic ranges."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from studies import study_of

from qsweep import QsweepError, fit_exponent
from qsweep.analysis.varied_settings import is_geometric
from qsweep.sweep import sample_sizes

N = np.geomspace(10, 1000, 7)


def table_of(values):
    seeds = len(values)
    return pd.DataFrame(
        {"n": np.tile(N, seeds), "seed": np.repeat(range(seeds), len(N)), "mse": values.ravel()}
    )


def nested(rng, curve, seeds, size=0.05):
    """Each seed has its own level, and its errors carry over from one n to the next."""
    steps = rng.standard_normal((seeds, len(N))) * [6, *[1] * (len(N) - 1)]
    return curve * np.exp(size * steps.cumsum(axis=1))


def test_with_seeds_it_is_the_t_interval_of_their_slopes_and_without_that_of_a_line():
    values = nested(np.random.default_rng(0), 3 * N**-0.7, seeds=5)
    slopes = np.polyfit(np.log(N), np.log(values.T), 1)[0]
    table = table_of(values)
    fit = fit_exponent(table.sample(frac=1, random_state=0), confidence=0.9)
    expected = stats.t.interval(0.9, 4, slopes.mean(), stats.sem(slopes))
    assert (fit.status, fit.points) == ("ok", 7)
    assert (fit.ci_low, fit.ci_high) == pytest.approx(expected)
    line = stats.linregress(np.log(table["n"]), np.log(table["mse"]))
    fit = fit_exponent({"m": table["n"], "E": table["mse"]}, "m", "E")
    assert (fit.exponent, fit.amplitude) == pytest.approx((line.slope, np.exp(line.intercept)))
    assert fit.ci_high - fit.exponent == pytest.approx(stats.t.ppf(0.975, 33) * line.stderr)


def test_the_interval_covers_with_shared_seeds_and_missing_rows():
    rng = np.random.default_rng(1)
    tables = (table_of(nested(rng, N**-0.5, seeds=6)) for _ in range(150))
    fits = [fit_exponent(table[rng.random(len(table)) > 0.1]) for table in tables]
    assert 0.9 <= np.mean([fit.ci_low < -0.5 < fit.ci_high for fit in fits]) < 1
    assert np.mean([fit.status == "ok" for fit in fits]) > 0.95


@pytest.mark.parametrize(
    "curve", [np.exp(-N / 200), 1 / N + 0.01, 1 / N * (1 + 3 * np.exp(-(np.log(N / 100) ** 2)))]
)
def test_other_curves_are_no_power_laws(curve):
    noisy = table_of(nested(np.random.default_rng(2), curve, seeds=6))
    assert fit_exponent(noisy).status == "not a power law"
    assert fit_exponent({"n": N, "mse": curve}).status == "not a power law"


def test_an_exact_law_and_a_slight_bend_pass():
    fit = fit_exponent(table_of(np.outer([1, 2], N**1.5)))
    assert fit.status == "ok"
    assert fit.ci_low < 1.5 < fit.ci_high < 1.5 + 1e-9
    assert fit_exponent({"n": N, "mse": 1 / N + 2e-5}).status == "ok"
    assert fit_exponent({"n": N, "mse": 1 / N, "seed": 3}).exponent == pytest.approx(-1)


def test_rows_with_no_result_are_left_out_and_float32_sizes_are_the_same():
    table = table_of(nested(np.random.default_rng(3), 1 / N, seeds=4)).assign(outcome="stalled")
    clean = fit_exponent(table.iloc[2:])
    table.loc[0, "mse"], table.loc[1, ["mse", "outcome"]] = np.nan, (np.inf, "diverged")
    table.loc[14:, "n"] = table["n"].astype(np.float32).astype(float)
    fit = fit_exponent(table)
    assert (fit.points, fit.exponent, fit.ci_low) == pytest.approx(
        (7, clean.exponent, clean.ci_low)
    )
    few = fit_exponent(table[table["n"] < 25])
    assert (few.status, few.exponent, few.points) == ("too few points", None, 2)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"mse": 0}, "mse must be positive"),
        ({"n": -1}, "n must be positive"),
        ({"mse": "low"}, "must hold numbers"),
        ({"seed": 0}, "repeats n = 10.0 with seed 0; fit each"),
        ({"seed": None}, "seed must be given"),
    ],
)
def test_a_bad_table_is_refused(change, reason):
    with pytest.raises(QsweepError, match=reason):
        fit_exponent(table_of(np.ones((2, 7))).assign(**change))


def test_a_logarithmic_range_gives_whole_numbers_where_they_are_needed():
    decays = {"start": 0.01, "stop": 1, "per_decade": 2}
    entry = {"d": 9, "n": {"start": 10, "stop": 1e3, "per_decade": 4}, "weight_decay": decays}
    groups = study_of(entry).groups
    assert groups[0].blocks[0].sizes == [10, 18, 32, 56, 100, 178, 316, 562, 1000]
    assert [g.training.weight_decay for g in groups] == pytest.approx(np.logspace(-2, 0, 5), 1e-11)
    later = study_of(entry | {"weight_decay": decays | {"start": 0.1}}).groups
    assert [group.key for group in later] == [group.key for group in groups[2:]]
    dense = {"start": 1, "stop": 5, "per_decade": 10}
    study = study_of({"d": dense, "m": dense, "m_star": dense, "n": dense, "seeds": 2})
    assert (len(study.groups), study.groups[0].grid().total) == (4**3, 8)


@pytest.mark.parametrize(
    ("given", "reason"),
    [
        ({"start": 0}, "start > 0"),
        ({"per_decade": 0}, "per_decade > 0"),
        ({"step": 1}, "step or per_decade, not both"),
        ({"per_decade": 1e9}, "at most 100,000"),
    ],
)
def test_a_bad_range_is_refused(given, reason):
    with pytest.raises(QsweepError, match=reason):
        study_of({"d": 4, "n": {"start": 1, "stop": 10, "per_decade": 2} | given})


def test_which_grids_are_geometric():
    assert all(map(is_geometric, [[4, 8, 16], [1, 2, 5, 10], [0, 0.01, 0.1, 1], [1, 9, 23, 400]]))
    linear = [
        range(1, 100),
        [1, 10],
        [2, 3, 4],
        sample_sizes.AUTO,
        sample_sizes.AUTO + sample_sizes.AUTO_NARROW,
    ]
    assert not any(map(is_geometric, linear))
