"""The limit d → ∞: our conjecture for it, and extrapolating measurements to it."""

from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special, stats
from studies import sweep, table

from qsweep import QsweepError, fit_limit
from qsweep.analysis.fit_settings import Fit
from qsweep.analysis.large_d_fit import Thresholds
from qsweep.analysis.large_d_table import Family
from qsweep.figures.large_d_figure import _draw
from qsweep.figures.page_layout import Sheet
from qsweep.figures.panel_grouping import Panel
from qsweep.sweep import report_stages
from qsweep.theory.thresholds import limit, predicted_samples, statistical_dimension

D = np.array([16, 32, 64, 128, 256])


def form(d):
    return 3.3 - 5.2 * d**-0.4 + 4 * d**-0.8


@pytest.mark.parametrize(
    ("r", "value"), [(1, 3.3077), (2, 6.1827), (3, 9.1277), (4, 12.0974), (8, 24.049)]
)
def test_the_conjectured_limit(r, value):
    assert limit(r) == pytest.approx(value, abs=3e-4)


def test_the_conjecture_against_a_plain_solve():
    """Gauss rules, bisection for y and SciPy's root finder, at a rank that is not listed above."""
    r = 5
    nodes, radial = special.roots_genlaguerre(80, r / 2 - 1)
    h, normal = special.roots_hermitenorm(60)
    s, weights = np.sqrt(2 * nodes)[:, None], np.outer(radial / radial.sum(), normal / normal.sum())

    def misses(unknowns):
        t, mu, nu, alpha = unknowns
        low, high = np.full(weights.shape, -1.0), np.full(weights.shape, 1e3)
        for _ in range(60):
            y = (low + high) / 2
            rising = h * s - t * s * s * y + mu * s * s + nu / (1 + y) ** 2 > 0
            low, high = np.where(rising, y, low), np.where(rising, high, y)
        terms = [s * s * y, y / (1 + y), h * s * y, (s * y) ** 2]
        centre, room, pull, size = ((weights * term).sum() for term in terms)
        return [centre, alpha * room - 1, pull - t * size, alpha * t * t * size - r]

    assert limit(r) == pytest.approx(optimize.fsolve(misses, [1, -1, 6, 15])[3], abs=1e-3)


def test_the_conjecture_tends_to_three_a_unit_and_is_capped():
    ratios = [limit(r) / (3 * r) for r in (1, 1.5, 2, 10, 100, 4096)]
    assert ratios == sorted(ratios, reverse=True)
    assert 1 < ratios[-1] < 1 + 1e-6
    assert predicted_samples(16, 4) / 16 == pytest.approx(4.968, abs=1e-3)
    assert predicted_samples(8, 8) == predicted_samples(8, 20) == 36


@pytest.mark.parametrize("m_star", [0, -1, np.nan, np.inf, "one", None])
def test_a_bad_width_is_refused(m_star):
    with pytest.raises(QsweepError, match="m_star"):
        limit(m_star)


def test_an_exact_form():
    for copies in (1, 3):
        fit = fit_limit({"d": np.tile(D, copies), "alpha": form(np.tile(D, copies))})
        assert (fit.status, fit.points) == ("ok", 5)
        assert (fit.ci_low, fit.alpha_limit, fit.ci_high) == pytest.approx([3.3] * 3)
        assert 2.9 < fit.form_low < 3.2 < 3.35 < fit.form_high < 3.7


def test_the_statistical_dimension_extrapolates_to_its_known_limit():
    fit = fit_limit({"d": D, "alpha": [statistical_dimension(d, 1) / d for d in D.tolist()]})
    assert fit.alpha_limit == pytest.approx(3, abs=0.04)
    assert fit.form_low < 3 < fit.form_high


def test_one_row_for_each_d_is_least_squares():
    alpha = form(D) + np.random.default_rng(0).normal(0, 0.01, 5)
    best, covariance = optimize.curve_fit(
        lambda d, c, a, b: c + a * d**-0.4 + b * d**-0.8, D, alpha
    )
    fit = fit_limit({"d": D, "alpha": alpha}, confidence=0.9)
    assert fit.alpha_limit == pytest.approx(best[0], abs=1e-5)
    half = stats.t.ppf(0.95, 2) * covariance[0, 0] ** 0.5
    assert fit.ci_high - fit.alpha_limit == pytest.approx(half, rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seeds", "widest"), [([400, 200, 100, 40, 16], 0.3), ([5] * 5, 1.5), ([50, 50, 20, 3, 1], 1.2)]
)
def test_the_interval_covers_a_known_limit(seeds, widest):
    rng, d = np.random.default_rng(0), np.repeat(D, seeds)
    skewed = (rng.gamma(9, size=(400, len(d))) - 9) / 3
    tables = ({"d": d, "alpha": form(d) + 0.55 * d**-0.3 * noise} for noise in skewed)
    fits = [fit for table in tables if (fit := fit_limit(table, convex=True)).status != "grows"]
    assert len(fits) >= 396
    assert 0.92 <= np.mean([fit.ci_low <= 3.3 <= fit.ci_high for fit in fits]) <= 0.98
    assert np.median([fit.ci_high - fit.alpha_limit for fit in fits]) < widest


def drift(d):
    return 0.2 + 0.8 * np.log(d)


@pytest.mark.parametrize(
    ("law", "seeds", "spread", "status"),
    [
        (form, 200, 0.15, "ok"),
        (lambda d: 3 - 8 / d, 50, 0.2, "ok"),
        (lambda d: 3 + 0 * d, 50, 0.2, "ok"),
        (drift, 100, 0.3, "grows"),
        (np.sqrt, 20, 0.3, "grows"),
        (form, 4, 0.5, "not constrained"),
    ],
)
def test_the_status_tells_a_limit_from_a_drift_and_from_noise(law, seeds, spread, status):
    rng, d = np.random.default_rng(0), np.repeat(D, seeds)
    fits = [fit_limit({"d": d, "alpha": law(d) + rng.normal(0, spread, len(d))}) for _ in range(40)]
    assert np.mean([fit.status == status for fit in fits]) >= 0.9


def test_a_drift_has_a_slope_and_no_limit():
    alpha = drift(D) + np.random.default_rng(0).normal(0, 0.005, 5)
    line = stats.linregress(np.log(D), alpha)
    ends = line.slope + stats.t.ppf([0.025, 0.5, 0.975], 3) * line.stderr
    fit = fit_limit({"d": D, "alpha": alpha})
    assert (fit.status, fit.alpha_limit, fit.ci_low, fit.note) == ("grows", None, None, None)
    assert [fit.log_slope_low, fit.log_slope, fit.log_slope_high] == pytest.approx(ends)
    assert fit_limit({"d": D, "alpha": drift(D)}, convex=True).status == "grows"


def test_only_theory_lends_its_exponent_in_silence():
    assert "borrowed" in fit_limit({"d": D, "alpha": form(D)}).note
    assert fit_limit({"d": D, "alpha": form(D)}, convex=True).note is None


@pytest.mark.parametrize("count", range(4))
def test_too_few_d_give_no_limit(count):
    d = np.repeat(D[:count], 50)
    fit = fit_limit({"d": d, "alpha": form(d) + np.random.default_rng(0).normal(0, 0.1, len(d))})
    assert (fit.status, fit.points, fit.alpha_limit, fit.ci_low) == ("too few d", count, None, None)


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        ({"alpha": [2]}, "column 'd'"),
        ({"d": [8, 9], "alpha": [2]}, "equal length"),
        ({"d": [8], "alpha": [None]}, "alpha must be"),
        ({"d": [0], "alpha": [2]}, "d must be"),
        ({"d": [8, 8], "alpha": [2, 3], "m_star": [1, 2]}, "several m_star"),
    ],
)
def test_bad_tables_are_refused(rows, words):
    with pytest.raises(QsweepError, match=words):
        fit_limit(rows)


@pytest.mark.slow
def test_a_study_has_a_limit_for_each_family_and_source(tmp_path):
    grids = [
        {"d": [4, 5, 6, 8], "seeds": 20, "learning_rate": "auto"},
        {"d": 12, "seeds": 20, "learning_rate": "auto", "train": False},
        {"d": [4, 5, 6, 8], "m": 2, "n": 9, "seeds": 1, "certify": False},
        {"d": [4, 5, 6, 8], "m_star": 2, "seeds": 3, "train": False},  # too near full rank
    ]
    sweep(tmp_path, grids)
    report_stages.fit(tmp_path, Fit(bootstrap=0))
    limits = table(tmp_path, "limits")
    assert limits[["m_star", "source", "status", "points"]].to_numpy().tolist() == [
        [1, "fit", "too few d", 0],
        [1, "certificates", "too few d", 0],
        [1, "half", "too few d", 0],
        [1, "fit", "not constrained", 4],
        [1, "certificates", "not constrained", 5],
        [1, "half", "not constrained", 5],
        [2, "fit", "too few d", 0],
        [2, "certificates", "too few d", 1],
        [2, "half", "too few d", 0],
    ]
    assert limits["m"].tolist() == pytest.approx([2, 2, 2, *[np.nan] * 6], nan_ok=True)
    expected = np.repeat([np.nan, limit(1), limit(2)], 3)
    assert limits["alpha_conjectured"].tolist() == pytest.approx(expected, nan_ok=True)
    own = table(tmp_path, "certificates").query("m_star == 1")
    direct = fit_limit({"d": own["d"], "alpha": (own["n_unique"] - 0.5) / own["d"]}, convex=True)
    assert limits.loc[4, ["alpha_limit", "ci_high"]].tolist() == pytest.approx(
        [direct.alpha_limit, direct.ci_high]
    )
    assert f"{direct.ci_high:.2f}" in report_stages.summary(tmp_path)


@pytest.mark.parametrize("law", [form, np.log])
@pytest.mark.parametrize(
    "sizes", [2 ** np.arange(4, 13), 2 ** np.arange(3, 10), np.arange(1000, 4001, 250)]
)
def test_the_figures_labels_of_d_stand_apart(law, sizes):
    d = np.repeat(sizes, 20).astype(float)
    points = Thresholds.of_seeds(d, law(d) + np.random.default_rng(0).normal(0, 1e-3, len(d)))
    groups = pd.DataFrame([{"m_star": 1, "field": "real", "note": None, "warning": None}])
    family = Family(groups, {"certificates": points})
    dealt = [Panel("", None, groups)]
    sheet = Sheet.of(dealt, lambda axes, panel: _draw(axes, family, 0.95), width=5.6, height=4)
    figure = sheet.figure()
    figure.draw_without_rendering()
    labels = figure.axes[0].get_xticklabels()
    boxes = [label.get_window_extent() for label in labels]
    assert len(labels) >= 3
    assert str(sizes[-1]) in [label.get_text() for label in labels]
    assert all(right.x0 - left.x1 > 0.3 * left.height for left, right in pairwise(boxes))
