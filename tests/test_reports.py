"""The fit, figures and summary of studies of every shape."""

import numpy as np
import pandas as pd
import pytest
from matplotlib.contour import ContourSet
from matplotlib.text import Text
from studies import sweep, table

from qsweep.analysis.settings import Fit
from qsweep.figures import panels, paper, phase
from qsweep.store.results import Results
from qsweep.sweep import outputs, reports

# name: (sweeps, words on the phase diagram, words in the summary)
SHAPES = {
    "widths": (
        {"d": 3, "m_star": [1, 2, 4]},
        ["no recovery", "1/t^2", "exponential", "(A.16)", "conjecture", "certified"],
        "E ~ 1/t²",
    ),
    "one width": ({"d": [3, 5]}, ["input dimension"], "(A.16) is within"),
    "one cell": ({"d": 4, "n": 9, "seeds": 1}, ["too few points"], "too few points"),
    "orthonormal": (
        {"d": 3, "m_star": [1, 3], "teacher": "orthonormal"},
        ["no training"],
        "time 0",
    ),
    "certificates": ({"d": [4, 8], "train": False}, ["certified"], "not trained"),
    "narrow": ({"d": 4, "m": [1, 4]}, ["student width"], "narrower than d"),
    "noise": ({"d": 3, "n": [9, 30], "label_noise": [0.1, 1]}, ["label_noise"], "no certificates"),
    "rademacher": ({"d": 4, "inputs": "rademacher"}, ["measured"], "only through its trace"),
    "diverged": ({"d": [3, 4], "learning_rate": 100}, ["(A.16)"], "should be stable"),
    "unstable": ({"d": [3, 4], "learning_rate": 0.07}, ["unstable runs may"], "may have raised"),
    "rates": ({"d": 3, "learning_rate": ["auto", 0.003]}, ["auto", "0.003"], "| auto "),
    "limit": ({"d": [4, 5, 6, 7]}, ["conjecture"], "α as d → ∞"),
    "small start": (
        {"d": 8, "n": [13, 14], "init_scale": [1, 1e-8], "seeds": 20},
        ["init_scale"],
        "recovered from a small start (init_scale = 1e-08)",
    ),
    "no threshold": ({"d": 3, "threshold": 0}, ["threshold is 0"], "threshold is 0"),
}


def words(figures):
    return " ".join(text.get_text() for figure in figures for text in figure.findobj(Text))


@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_of_study_is_reported(tmp_path, shape):
    grid, drawn, written = SHAPES[shape]
    sweep(tmp_path, {"seeds": 8} | grid)
    reports.fit(tmp_path, Fit(bootstrap=20))
    reports.phase_diagram(tmp_path)
    reports.figures(tmp_path)
    reports.summary(tmp_path)
    results = Results(tmp_path)
    text = words(phase.phase_diagram(results.thresholds, results.cells))
    assert [word for word in drawn if word not in text] == []
    assert written in (tmp_path / "summary.md").read_text()
    assert {path.stem for path in (tmp_path / "figures").iterdir()} == set(outputs.FIGURES)


def test_the_map_shades_only_what_was_measured(tmp_path):
    grids = [{"d": [4, 8], "alpha": [1.5, 2, 2.5]}, {"d": 16, "train": False}]
    sweep(tmp_path, [{"seeds": 8} | grid for grid in grids])
    reports.fit(tmp_path, Fit())
    results = Results(tmp_path)
    (figure,) = phase.phase_diagram(results.thresholds, results.cells)
    (shading,) = figure.findobj(ContourSet)
    corners = np.concatenate([path.vertices for path in shading.get_paths()])
    assert [*corners.min(axis=0), *corners.max(axis=0)] == pytest.approx([2, 1.5, 3, 2.5])


def test_ten_curves_are_parted_into_readable_panels():
    groups = pd.DataFrame({"m_star": range(1, 11)})
    parts = panels.Panel("", "m_star", groups).thinned(4)
    assert [list(part.groups["m_star"]) for part in parts] == [[1, 4, 7, 10], [2, 5, 8], [3, 6, 9]]


def test_theory_is_left_out_where_it_does_not_apply(tmp_path):
    sweep(tmp_path, {"d": 3, "n": 9, "seeds": 2, "m": [1, 3], "weight_decay": [0, 0.1]})
    reports.fit(tmp_path, Fit())
    groups = table(tmp_path, "thresholds")
    assert groups["alpha_paper"].notna().tolist() == [False, False, True, False]
    assert groups["note"].isna().tolist() == [False, False, True, False]
    assert [panel.variable for panel in panels.deal(groups)] == ["m", "m"]


def test_the_papers_figures(tmp_path):
    grids = [
        {"d": [3, 4]},
        {"d": 3, "m_star": [1, 2], "teacher": "orthonormal"},
        {"d": 5, "m_star": 4, "n": [10, 30], "threshold": 0, "max_steps": 1e6},
        {"d": 4, "n": 7, "threshold": 0, "max_steps": [1e4, 1e5]},
    ]
    sweep(tmp_path, [{"seeds": 8} | grid for grid in grids])
    reports.fit(tmp_path, Fit(bootstrap=0))
    pages = {
        name: list(figures) for name, figures in paper.paper_figures(Results(tmp_path)).items()
    }
    assert tuple(pages) == outputs.PAPER_FIGURES
    assert all(pages.values())
    assert "10,000 steps" in words(pages["figure_b3"])
