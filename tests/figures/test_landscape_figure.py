"""The figure `landscape`, and the theory of a single neuron wherever it is drawn."""

import numpy as np
import pytest
from matplotlib.legend import Legend
from studies import ROOT, study_of, sweep

import qsweep
from qsweep import QsweepError, plot
from qsweep.analysis.fit_settings import Fit
from qsweep.analysis.single_neuron_theory import hessian_transition, start_overlap
from qsweep.figures import figure_registry, panel_grouping
from qsweep.sweep import report_stages
from qsweep.sweep.config import load_config
from qsweep.sweep.jobs import checked_study
from qsweep.theory.landscape import hessian_threshold, spectral_overlap

ONE = {"d": 8, "m": 1, "init": "gaussian", "engine": "flow", "certify": False}
START = ONE | {"alpha": [1, 2, 3], "seeds": 2, "max_steps": 0}
HELD = {"loss": "normalised", "constraint": "sphere"}
SWEEPS = [
    START | {"init": ["spectral", "optimal-spectral"]},
    START | HELD | {"loss_offset": [0.1, 1, 2], "record": "hessian"},
    START | {"init": "optimal-spectral", "max_steps": 50, "record": "overlap", "seeds": 3},
    ONE | {"alpha": [2, 8], "seeds": 8},
    ONE | {"alpha": 2, "seeds": 5, "record": "hessian", "record_times": [0.001, 0.1, 0.3]},
]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    sweep(folder := tmp_path_factory.mktemp("landscape"), SWEEPS)
    report_stages.fit(folder, Fit(bootstrap=0))
    return qsweep.load(folder)


@pytest.fixture(scope="module")
def page(results):
    return plot.landscape(results)


def words(figure):
    return [text.get_text() for legend in figure.findobj(Legend) for text in legend.get_texts()]


def uprights(axes):
    lines = (line for line in axes.lines if line.get_transform() == axes.get_xaxis_transform())
    return [line.get_xdata()[0] for line in lines]


def test_both_starts_are_drawn_over_theory_whatever_follows_them(results, page):
    axes = page.axes[0]
    assert words(axes) == ["optimal-spectral", "spectral"]
    along = results.trajectories.query("time == 0").dropna(subset="overlap")
    expected = along.groupby("alpha")["overlap"].mean().reset_index().to_numpy()
    assert axes.containers[0][0].get_xydata() == pytest.approx(expected)
    (theory,) = (line for line in axes.lines if "theory" in line.get_label())
    assert theory.get_ydata() == pytest.approx(spectral_overlap(theory.get_xdata()))
    assert uprights(axes) == [0.5, 1, 1.13]
    assert not any("theory" in text for text in words(plot.landscape(results, init="spectral")))


def test_each_offset_with_a_theory_has_its_transition(results, page):
    axes = page.axes[1]
    assert words(axes) == ["0.1", "1", "2"]
    assert uprights(axes) == pytest.approx(hessian_threshold([0.1, 1]))
    means = results.trajectories.query("loss_offset == 2").groupby("n")["hessian_overlap"].mean()
    assert axes.containers[2][0].get_ydata().tolist() == pytest.approx(means.tolist())


def test_each_recorded_run_has_a_line_in_the_colour_of_its_outcome(results, page):
    *_, axes = page.axes
    along = results.trajectories.query("max_steps > 50").merge(
        results.runs[["group", "n", "seed", "outcome"]]
    )
    runs = [run for _, run in along.groupby(["outcome", "seed"])]
    assert (len(page.axes), len(runs), len(axes.lines)) == (3, 5, 6)
    pairs = set()
    for line, run in zip(axes.lines, runs, strict=False):
        assert line.get_ydata().tolist() == [values[0] for values in run["hessian"]]
        pairs.add((line.get_color(), run["outcome"].iloc[0]))
    assert len(pairs) == len(dict(pairs)) == 2
    assert [text.split(":")[0] for text in words(axes)] == ["recovered", "stalled"]


def test_compare_draws_the_theory_at_the_start_and_only_there(results):
    def theory(**asked):
        figure = plot.compare(results, "alpha", "overlap", init="optimal-spectral", **asked)
        return [
            list(line.get_ydata()) for line in figure.axes[0].lines if line.get_linestyle() == ":"
        ]

    expected = [pytest.approx(spectral_overlap([1, 2, 3]))]
    assert theory(max_steps=0) == theory(max_steps=50, time=0) == expected
    assert theory(max_steps=50) == theory(max_steps=50, time=0.1) == []
    (axes,) = plot.compare(results, "n", "hessian_overlap", time=0, max_steps=0).axes
    assert uprights(axes) == pytest.approx(8 * hessian_threshold([0.1, 1]))
    with pytest.raises(QsweepError, match="or a time, as in time=0"):
        plot.compare(results, "n", "hessian")


def test_compare_follows_the_lowest_eigenvalue(results):
    (axes,) = plot.compare(results, "time", "hessian", max_steps=10**15, seed=0).axes
    along = results.trajectories.query("max_steps > 50 and seed == 0")
    assert axes.lines[0].get_ydata() == pytest.approx(np.stack(along["hessian"])[:, 0])


@pytest.mark.parametrize(
    "change",
    [
        *({}, {"m": 2}, {"m_star": 2}, {"label_noise": 0.1}, {"inputs": "rademacher"}),
        *({"covariance_exponent": 1}, {"init": "spectral"}, {"init": "warm", "init_overlap": 0.5}),
    ],
    ids=str,
)
def test_the_theory_is_for_one_neuron_on_clean_gaussian_data(change):
    def settings(entry):
        (group,) = study_of(START | entry | change).groups
        return group.ensemble, group.training

    assert bool(start_overlap(*settings({"init": "optimal-spectral"}))) == (not change)
    assert bool(hessian_transition(*settings(HELD))) == (not change)
    for other in [{"loss": "square"}, {"constraint": "none"}, {"sensing": "centred"}]:
        assert hessian_transition(*settings(HELD | other)) is None


def test_groups_that_take_no_step_are_kept_apart(results):
    for name in ("phase_diagram", "final_loss", "losses", "trajectories"):
        titles = [drawing.title for drawing in figure_registry.sheet(name, results).drawings]
        assert titles
        assert not any("normalised" in title for title in titles)
    text = report_stages.summary(results.folder)
    before, starts = text.split("The mean `overlap` at the start")
    assert "normalised" not in before
    assert f"({spectral_overlap(2):.2f})" in starts
    assert f"| {hessian_threshold(0.1):.2f} " in starts


def test_a_long_title_leaves_out_the_defaults():
    few = [("d", "8"), ("loss", "square"), ("engine", "flow")]
    more = [("threshold", "1e-05"), ("max_steps", "1e+15"), ("temperature", "0")]
    assert "square" in panel_grouping.title(few)
    assert panel_grouping.title(few + more) == panel_grouping.title(few[::2])


def test_the_shipped_study_records_the_hessian_on_few_runs():
    work = checked_study(load_config([ROOT / "config/landscape.yaml"])).work
    recorded = sum(grid.total for _, grid in work if grid.recording.record)
    assert 0 < 10 * recorded < sum(grid.total for _, grid in work)
