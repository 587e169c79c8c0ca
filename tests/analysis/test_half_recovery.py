"""`alpha_half`: its interval, the transition's width, and the warnings about it."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from qsweep import fit_threshold
from qsweep.analysis.half_recovery_point import Shares, Tally
from qsweep.analysis.times_by_alpha import Cells

D = 12


def runs_of(won, sizes, **more):
    """`won` has a row for each seed."""
    n, seed = np.meshgrid(sizes, np.arange(len(won)))
    columns = {"alpha": n / D, "seed": seed, "time": np.where(won, 1.0, np.nan)} | more
    return pd.DataFrame({name: values.ravel() for name, values in columns.items()}).assign(d=D)


def draw(rng, sizes, seeds, spread, shared):
    """The share is Φ((n − 45.5)/spread). A seed's luck at two n has the correlation `shared`."""
    luck = np.sqrt(shared) * rng.normal(size=(seeds, 1))
    luck = luck + np.sqrt(1 - shared) * rng.normal(size=(seeds, len(sizes)))
    return runs_of(np.array(sizes) > 45.5 + spread * luck, sizes)


def test_a_cells_bar_is_wilsons():
    won = np.arange(20)[:, None] < [0, 3, 10, 20]
    cells = fit_threshold(runs_of(won, [10, 20, 30, 40]), confidence=0.9).cells
    wanted = [stats.binomtest(k, 20).proportion_ci(0.9, "wilson") for k in (0, 3, 10, 20)]
    assert cells[["recovered_low", "recovered_high"]].to_numpy() == pytest.approx(np.array(wanted))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sizes", "seeds", "spread", "shared"),
    [
        (range(40, 52), 200, 3, 1),
        (range(30, 70, 3), 30, 3, 1),
        (range(20, 80, 6), 100, 12, 0.5),
        ([30, 43, 50, 70], 400, 2, 1),  # so coarse that a straight line is biased
    ],
)
def test_the_interval_covers_and_is_not_wasteful(sizes, seeds, spread, shared):
    rng = np.random.default_rng(0)
    tables = (draw(rng, sizes, seeds, spread, shared) for _ in range(150))
    half, low, high = D * np.array([Cells(t).recovery(0.95).crossing() for t in tables]).T
    assert ((low <= half) & (half <= high)).all()
    assert np.mean((low <= 45.5) & (high >= 45.5)) >= 0.91
    assert np.median(high - low) / 2 < 3 * np.sqrt(np.mean((half - 45.5) ** 2))


def test_it_agrees_with_resampling_whole_seeds():
    rng, sizes = np.random.default_rng(0), np.arange(36, 56, 2)
    table = draw(rng, sizes, 2000, 3, 1)
    won = table["time"].notna().to_numpy().reshape(2000, -1)
    halves = [np.interp(0.5, won[rng.choice(2000, 2000)].mean(0), sizes / D) for _ in range(1000)]
    fit = fit_threshold(table)
    ends = [fit.alpha_half_low, fit.alpha_half_high]
    assert ends == pytest.approx(np.quantile(halves, [0.025, 0.975]), abs=0.002)
    assert fit.transition_width == pytest.approx(2 * stats.norm.ppf(0.75) * 3 / D, rel=0.08)
    assert fit_threshold(table.drop(columns="seed")).alpha_half_low == pytest.approx(ends[0], 1e-3)


def test_a_step_keeps_an_interval_and_a_gap_in_the_grid_widens_it():
    def ends(sizes, without=()):
        table = runs_of(np.tile(np.array(sizes) >= 36, (100, 1)), sizes).drop(columns=list(without))
        fit = fit_threshold(table)
        return [D * fit.alpha_half_low, D * fit.alpha_half_high]

    assert ends([35, 36]) == pytest.approx([35.48, 35.52], abs=0.005)
    assert ends([30, 40]) == pytest.approx([30.48, 39.52], abs=0.005)
    assert ends([35, 36], without=["d"]) == pytest.approx([35, 36], abs=0.005)


def test_an_end_is_open_until_some_cell_differs_from_one_half():
    fit = fit_threshold(runs_of(np.arange(20)[:, None] < [1, 12], [10, 20]))
    assert 10 / D < fit.alpha_half_low < fit.alpha_half
    assert (fit.alpha_half_high, fit.transition_width) == (None, None)


def test_a_cell_of_few_runs_gives_way_to_one_of_many():
    sure = [Tally(1, 1000, 400), Tally(2, 1000, 600)]
    assert Shares([*sure, Tally(3, 16, 7)], 0.95).crossing() == Shares(sure, 0.95).crossing()
    assert Shares([*sure, Tally(3, 16, 1)], 0.95).crossing().alpha is None


def test_certificates_give_what_runs_that_follow_them_would():
    n_unique, sizes = np.random.default_rng(0).integers(40, 50, 60), np.arange(38, 52)
    ran = Cells(runs_of(sizes >= n_unique[:, None], sizes)).recovery(0.95)
    assert Shares.of_thresholds(1.0 * n_unique, D, 0.95).record() == pytest.approx(ran.record())


def warning_with(failure):
    table = draw(np.random.default_rng(0), range(30, 70, 3), 100, 5, 1)
    outcome = np.where(table["time"].notna(), "recovered", failure(table))
    return fit_threshold(table.assign(outcome=outcome)).warning or ""


def test_outcomes_tell_of_trapped_and_unfinished_runs():
    def below(n, outcome):
        return lambda table: np.where(table["alpha"] < n / D, outcome, "overfit")

    assert "trapped" in warning_with(below(99, "stalled"))
    assert "unfinished runs" in warning_with(below(99, "unfinished"))
    assert warning_with(below(40, "stalled")) == ""
    assert warning_with(lambda t: np.where(t["seed"] == 0, "unfinished", "overfit")) == ""


def test_times_alone_tell_trapped_runs_from_slow_ones_under_any_budget():
    rng, sizes = np.random.default_rng(0), np.arange(24, 90, 3)
    gap, noise = sizes - rng.normal(45.5, 10, (200, 1)), rng.lognormal(0, 0.4, (200, len(sizes)))

    def warning(time, budget=np.inf):
        time = np.where((gap > 0) & (time < budget), time, np.nan)
        return fit_threshold(runs_of(gap > 0, sizes, time=time), bootstrap=0).warning

    assert "trapped" in warning(noise * 100 / (sizes - 20))
    assert [warning(noise * 1e4 / gap**2, budget) for budget in (np.inf, 1e3, 1e2)] == [None] * 3
