"""`ok` means that a number can be quoted, and a doubt is shown wherever its number is."""

import warnings

import numpy as np
import pandas as pd
import pytest
from studies import PLUGIN, sweep, table

import qsweep
from qsweep import Instance, fit_limit, fit_threshold, train
from qsweep.analysis.fit_settings import Fit
from qsweep.analysis.large_d_fit import Thresholds
from qsweep.analysis.large_d_table import Family
from qsweep.plugins.source_bundle import Bundle
from qsweep.sweep import report_stages


def results_of(folder, sweeps, **sections):
    sweep(folder, sweeps, **sections)
    report_stages.fit(folder, Fit(bootstrap=0))
    return qsweep.load(folder)


def runs_with(failure, slowest=None):
    """T = 100/(α − 1)², but all 16 seeds fail at α = 1.5."""
    rng, alpha = np.random.default_rng(0), np.repeat([1.5, 2, 2.5, 3, 4, 6], 16)
    time = 100 / (alpha - 1) ** 2 * rng.lognormal(0, 0.1, len(alpha))
    time[16] = slowest or time[16]
    runs = pd.DataFrame({"alpha": alpha, "seed": np.tile(range(16), 6), "time": time})
    runs.loc[alpha == 1.5, "time"] = np.nan
    return runs.assign(outcome=np.where(alpha == 1.5, failure, "recovered"))


@pytest.mark.parametrize(
    ("failure", "slowest", "status"),
    [
        ("overfit", None, "contradicted"),
        ("stalled", None, "trapped"),
        ("unfinished", 1e4, "contradicted"),  # the budget was ample
        ("unfinished", None, "ok"),  # it may have been too short
    ],
)
def test_there_is_no_estimate_that_the_outcomes_exclude(failure, slowest, status):
    fit = fit_threshold(runs_with(failure, slowest))
    assert fit.status == status
    assert (fit.alpha_c is None) == (fit.alpha_c_plain is None) == (status != "ok")
    assert 1.5 < fit.alpha_half < 2


def test_the_thresholds_of_one_neuron_have_no_limit():
    """Those of config/landscape.yaml."""
    d, alpha = 2.0 ** np.arange(4, 10), np.array([2.32, 3.17, 3.72, 4.23, 5.0, 4.71])
    variance = (np.array([1.05, 0.69, 1.2, 0.47, 1.77, 0.33]) / 3.92) ** 2
    groups = pd.DataFrame({"d": d, "m_star": 1, "field": "real", "note": "narrow", "warning": None})
    family = Family(groups, {"half": Thresholds(d, alpha, variance, np.full(6, 1e6), 1 / variance)})
    fit = family.extrapolate("half", 0.95)
    assert (fit.status, fit.alpha_limit) == ("not constrained", None)
    assert fit_limit({"d": d, "alpha": alpha}).status == "not constrained"


def labels_of(figure):
    legends = [*figure.legends, *filter(None, (axes.get_legend() for axes in figure.axes))]
    return " ".join(text.get_text() for legend in legends for text in legend.get_texts())


@pytest.mark.slow
def test_unstable_runs_are_named_beside_every_number(tmp_path):
    results = results_of(tmp_path, {"d": [5, 6, 7, 8], "seeds": 12, "learning_rate": 0.025})
    last = results.thresholds.iloc[-1]
    assert last["status"] != "ok"
    assert last["warning"].endswith("use learning_rate: auto")
    assert last["warning"] in repr(results)
    assert last["warning"] in results._repr_html_()
    assert "To check, use learning_rate: auto." in report_stages.summary(tmp_path)
    assert "ok" not in results.limits.query("source != 'certificates'")["status"].tolist()
    for figure in (
        qsweep.plot.phase_diagram(results),
        qsweep.plot.recovery(results),
        qsweep.plot.compare(results, x="d", y="alpha_half"),
    ):
        assert "unstable runs may have raised this" in labels_of(figure)


def test_an_optimiser_with_no_learning_rate_is_advised_none(tmp_path):
    grid = {"d": 4, "n": [8, 20], "seeds": 3, "engine": "fixed_step", "step": 1.0}
    results = results_of(tmp_path, grid, plugins=[PLUGIN])
    assert set(results.runs["outcome"]) == {"diverged"}
    assert results.runs["stable_learning_rate"].isna().all()
    assert "unstable runs" in repr(results)
    assert "learning_rate" not in repr(results) + report_stages.summary(tmp_path)
    with warnings.catch_warnings(action="error"):
        assert train(Instance.draw(4, 1, 8), "fixed_step", step=1.0).outcome == "diverged"


def test_one_with_a_rate_is_promised_no_stability_and_no_auto(tmp_path):
    grid = {"d": 4, "n": [8, 20], "seeds": 3, "engine": "heavy_ball", "learning_rate": 1}
    results = results_of(tmp_path, grid, plugins=[PLUGIN])
    text = repr(results) + report_stages.summary(tmp_path)
    assert "try a lower learning_rate" in text
    assert "auto" not in text
    assert "should be stable" not in text


def test_the_advice_on_a_budget_names_the_one_that_was_given(tmp_path):
    results = results_of(tmp_path, {"d": 4, "seeds": 8, "engine": "flow", "max_time": 2000})
    assert results.thresholds["warning"][0].endswith("raise max_time")


def test_an_estimated_loss_is_named_when_results_are_printed(tmp_path):
    Bundle.read([PLUGIN])
    grid = {"d": 3, "n": 12, "seeds": 1, "inputs": "student_t"}
    assert "estimated on fresh samples" in repr(results_of(tmp_path, grid, plugins=[PLUGIN]))


def test_the_theory_of_extensive_width_is_not_given_for_few_units(tmp_path):
    grid = {"d": 30, "m_star": [1, 15], "alpha": 0.8, "engine": "amp", "seeds": 1, "certify": False}
    cells = results_of(tmp_path, grid | {"max_steps": 2}).cells
    assert cells["mse_bayes"].notna().tolist() == [False, True]


def test_a_comparison_keeps_a_setting_that_is_left_out_and_ones_that_are_close(tmp_path):
    grid = {"d": 3, "n": [6, 9], "seeds": 2, "engine": "sgd", "max_steps": 20, "certify": False}
    grid |= {"batch_size": [None, 2, 4], "weight_decay": [0.1, 0.1000001]}
    results = results_of(tmp_path, grid)
    (axes,) = qsweep.plot.compare(results, x="batch_size", n=9, weight_decay=0.1).axes
    assert [text.get_text() for text in axes.get_xticklabels()] == ["2", "4", "none"]
    means = table(tmp_path).query("n == 9 and weight_decay == 0.1")
    means = means.groupby("batch_size", dropna=False)["mse"].mean()
    assert axes.collections[0].get_offsets()[:, 1].tolist() == pytest.approx(means.tolist())
    (axes,) = qsweep.plot.compare(results, x="n", batch_size=2).axes
    assert [text.get_text() for text in axes.get_legend().get_texts()] == ["0.1", "0.1000001"]
