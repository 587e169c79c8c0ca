"""The fit, figures and summary of studies of every shape."""

import itertools
import re

import numpy as np
import pandas as pd
import pytest
from matplotlib.contour import ContourSet
from matplotlib.text import Text
from studies import sweep, table

import qsweep
from qsweep.analysis.fit_settings import Fit
from qsweep.figures import figure_registry, panel_grouping, phase_diagram_figure
from qsweep.figures.figure_registry import FIGURES, PAPER_FIGURES
from qsweep.store.result_tables import Results
from qsweep.sweep import report_stages
from qsweep.theory.thresholds import paper_samples

# name: (sweeps, words on the phase diagram, words in the summary)
SHAPES = {
    "widths": (
        {"d": 3, "m_star": [1, 2, 4]},
        ["no recovery", "1/t^2", "exponential", "(A.16)", "measured boundary", "10^{-5}"],
        "E ~ 1/t²",
    ),
    "one width": ({"d": [3, 5]}, ["input dimension"], "(A.16) is within"),
    "one cell": ({"d": 4, "n": 9, "seeds": 1}, ["too few points"], "too few points"),
    "orthonormal": (
        {"d": 3, "m_star": [1, 3], "teacher": "orthonormal"},
        ["no training"],
        "time 0",
    ),
    "certificates": ({"d": [4, 8], "train": False}, ["certified"], "The certified threshold"),
    "narrow": ({"d": 4, "m": [1, 4]}, ["student width"], "narrower than d"),
    "trapped": (
        {"d": [6, 8], "m": 1, "init": "gaussian", "alpha": [0.5, 1, 2, 4, 8]},
        ["half of the seeds recover"],
        "| half recover   | its interval   | transition width   | α_c ",
    ),
    "noise": ({"d": 3, "n": [9, 30], "label_noise": [0.1, 1]}, ["median final pop"], "α = 10"),
    "rademacher": (
        {"d": 4, "inputs": "rademacher"},
        ["measured"],
        "only through its trace",
    ),
    "diverged": ({"d": [3, 4], "learning_rate": 100}, ["(A.16)"], "should be stable"),
    "unstable": ({"d": [3, 4], "learning_rate": 0.07}, ["unstable runs may"], "may have raised"),
    "rates": ({"d": 3, "learning_rate": ["auto", 0.003]}, ["auto", "0.003"], "| auto "),
    "limit": ({"d": [4, 5, 6, 7]}, ["(A.16)"], "α as d → ∞"),
    "small start": (
        {"d": 8, "n": [13, 14], "init_scale": [1, 1e-8], "seeds": 20},
        ["init_scale"],
        "recovered from a small start (init_scale = 1e-08)",
    ),
    "one step": ({"d": 3, "n": [4, 9], "max_steps": 1}, ["final population loss"], "unfinished"),
    "no threshold": ({"d": 3, "threshold": 0}, ["final population loss"], "threshold is 0"),
}


def words(figures):
    return " ".join(text.get_text() for figure in figures for text in figure.findobj(Text))


COLLAPSED = {"one width", "certificates", "trapped", "limit"}
NOT_DRAWN = {
    "one step": ["extrapolation", "recovery"],
    "certificates": {"extrapolation", "recovery", "final_loss", "losses", "final_spectrum"},
    "diverged": {"extrapolation", "recovery", "final_loss", "losses", "final_spectrum"},
    **dict.fromkeys(["noise", "no threshold"], frozenset({"extrapolation", "recovery"})),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_of_study_is_reported(tmp_path, shape):
    grid, drawn, written = SHAPES[shape]
    sweep(tmp_path, {"seeds": 8} | grid)
    report_stages.fit(tmp_path, Fit(bootstrap=20))
    report_stages.summary(tmp_path)
    results, names = (
        Results(tmp_path),
        FIGURES["figures"],
    )
    pages = {
        name: list(figure_registry.sheet(name, results).pages())
        for name in ["phase_diagram", *names]
    }
    assert [word for word in drawn if word not in words(pages["phase_diagram"])] == []
    text = (tmp_path / "summary.md").read_text()
    assert written in text
    assert re.match(r"# Summary\n\n[A-Z\d][^\n|]*\.\n\n", text)  # the answer comes first
    assert not re.search(r"^## .*\n+(##|<!--)", text, re.M)  # and no section is empty
    listed = set(
        re.findall(r"^\| ([\w.]+) ", text.partition("## Settings")[2].split("##")[0], re.M)
    )
    given = grid.keys() - {"n", "train"} | {"Setting", "m_star", "fit.bootstrap"}
    assert listed | {"alpha", "seeds"} == given | {"alpha", "seeds"}
    absent = {"trajectories", *NOT_DRAWN.get(shape, []), *["limit"] * (shape != "limit")}
    absent |= set() if shape in COLLAPSED else {"collapse"}
    assert {name for name in names if not pages[name]} == absent | {"scaling", "landscape"}
    for figure in itertools.chain(*pages.values()):
        assert all(axes.has_data() for axes in figure.axes)
        assert not any(key in words([figure]) for key in results.thresholds["group"])


def test_diverged_runs_stay_out_of_medians_and_a_zero_is_marked(tmp_path):
    grid = {"d": 4, "n": 16, "seeds": 12, "label_noise": 0.5, "learning_rate": 0.15}
    sweep(
        tmp_path, [grid, {"d": 4, "m_star": [1, 4], "n": 16, "teacher": "orthonormal", "seeds": 3}]
    )
    report_stages.fit(tmp_path, Fit())
    results = Results(tmp_path)
    runs, (cell,) = (
        results.runs.query("label_noise > 0"),
        results.cells.query("label_noise > 0").itertuples(),
    )
    assert 0 < cell.diverged < 1
    assert cell.loss_median == runs.query("outcome != 'diverged'")["population_loss"].median()
    assert f"{cell.loss_median:.3g}‡" in report_stages.summary(tmp_path)
    figure = qsweep.plot.final_loss(results)
    assert "some runs diverged" in words([figure])
    assert "exactly 0" in words([figure])
    assert min(axes.get_ylim()[0] for axes in figure.axes) > 1e-7


def test_a_grid_in_n_over_d2_is_drawn_in_its_units(tmp_path):
    grid = {"d": [4, 6], "m_star": "0.5d", "n_over_d2": [0.25, 0.5, 1, 2], "seeds": 6}
    sweep(tmp_path, grid | {"delta": [0, 0.5]})
    report_stages.fit(tmp_path, Fit())
    results = Results(tmp_path)
    (axes,) = qsweep.plot.final_loss(results, d=6, delta=0.5).axes
    cells = results.cells.query("d == 6 and delta > 0")
    assert ("n/d^2" in axes.get_xlabel(), "mse" in axes.get_ylabel()) == (True, True)
    assert axes.lines[0].get_xydata() == pytest.approx(cells[["n_over_d2", "mse_mean"]].to_numpy())
    (axes,) = qsweep.plot.phase_diagram(results, d=6, delta=0).axes
    (line,) = (line for line in axes.lines if "(A.16)" in line.get_label())
    assert line.get_xdata()[0] == pytest.approx(paper_samples(6, 3) / 36)
    assert "mean mse" in report_stages.summary(tmp_path)


def test_the_map_shades_only_what_was_measured(tmp_path):
    grids = [{"d": [4, 8], "alpha": [1.5, 2, 2.5]}, {"d": 16, "train": False}]
    sweep(tmp_path, [{"seeds": 8} | grid for grid in grids])
    report_stages.fit(tmp_path, Fit())
    results = Results(tmp_path)
    (figure,) = phase_diagram_figure.phase_diagram(results.thresholds, results.cells).pages()
    (shading,) = figure.findobj(ContourSet)
    corners = np.concatenate([path.vertices for path in shading.get_paths()])
    assert [*corners.min(axis=0), *corners.max(axis=0)] == pytest.approx([2, 1.5, 3, 2.5])


def test_ten_curves_are_parted_into_readable_panels():
    groups = pd.DataFrame({"m_star": range(1, 11)})
    parts = panel_grouping.Panel("", "m_star", groups).thinned(4)
    assert [list(part.groups["m_star"]) for part in parts] == [[1, 4, 7, 10], [2, 5, 8], [3, 6, 9]]


def test_theory_is_left_out_where_it_does_not_apply(tmp_path):
    sweep(tmp_path, {"d": 3, "n": 9, "seeds": 2, "m": [1, 3], "weight_decay": [0, 0.1]})
    report_stages.fit(tmp_path, Fit())
    groups = table(tmp_path, "thresholds")
    assert groups["alpha_paper"].notna().tolist() == [False, False, True, False]
    assert groups["note"].isna().tolist() == [False, False, True, False]
    assert [panel.variable for panel in panel_grouping.split_into_panels(groups)] == ["m", "m"]


def test_the_papers_figures(tmp_path):
    grids = [
        {"d": [3, 4]},
        {"d": 3, "m_star": [1, 2], "teacher": "orthonormal"},
        {"d": 5, "m_star": 4, "n": [10, 30], "threshold": 0, "max_steps": 1e6},
        {"d": 4, "n": 7, "threshold": 0, "max_steps": [1e4, 1e5]},
    ]
    sweep(tmp_path, [{"seeds": 8} | grid for grid in grids])
    report_stages.fit(tmp_path, Fit(bootstrap=0))
    results = Results(tmp_path)
    pages = {name: [getattr(qsweep.plot, name)(results)] for name in PAPER_FIGURES}
    assert all(axes.has_data() for (figure,) in pages.values() for axes in figure.axes)
    assert "10,000 steps" in words(pages["figure_b3"])


def test_the_answer_gives_the_tables_numbers_and_their_warnings(tmp_path):
    def answer(grid):
        sweep(tmp_path, {"seeds": 8} | grid)
        report_stages.fit(tmp_path, Fit(bootstrap=0))
        return report_stages.summary(tmp_path).splitlines()[-1], Results(tmp_path).thresholds

    said, rows = answer({"d": 4})
    row = rows.iloc[0]
    assert f"is {row.alpha_c:.2f} (95% interval: {row.ci_low:.2f} to {row.ci_high:.2f})" in said
    said, rows = answer({"d": 6, "m_star": [1, 2, 3], "engine": "erm"})
    low, _, high = rows["alpha_half"]
    assert f"from {low:.2f} for (d = 6, m_star = 1) to {high:.2f} for (d = 6, m_star = 3)" in said
    assert "| α_c" not in (tmp_path / "summary.md").read_text()  # erm has no convergence times
    said, rows = answer({"d": 4, "learning_rate": 0.07})
    assert f"Beware: {rows['warning'][0]}" in said


def test_only_missing_figures_are_drawn_again(tmp_path):
    sweep(tmp_path, {"d": 3, "n": [5, 9], "seeds": 3, "label_noise": 0.1})
    report_stages.fit(tmp_path, Fit(bootstrap=0))
    report_stages.report(tmp_path, "limit")  # a page that says that there is nothing to show
    report_stages.report(tmp_path, "figures")
    drawn = {path.stem: path.stat().st_ino for path in tmp_path.glob("figures/*.pdf")}
    assert set(drawn) == {"final_loss", "losses", "final_spectrum"}
    (tmp_path / "figures/final_loss.pdf").unlink()
    report_stages.report(tmp_path, "figures")
    assert (tmp_path / "figures/final_loss.pdf").exists()
    assert (tmp_path / "figures/losses.pdf").stat().st_ino == drawn["losses"]
