"""Figures define their symbols, tell their panels apart, and fit a journal's column."""

import itertools

import pandas as pd
import pytest
from matplotlib.figure import Figure
from matplotlib.legend import Legend
from studies import sweep

import qsweep
from qsweep import plot
from qsweep.analysis.fit_settings import Fit
from qsweep.figures import definitions, figure_registry
from qsweep.figures.page_layout import Drawing, Sheet
from qsweep.sweep import report_stages

SWEEPS = [
    {"d": 3, "m_star": [1, 2, 3, 4, 5], "seeds": 6},
    {"d": 4, "seeds": 6, "record": ["overlap", "mse"]},
    {"d": 5, "seeds": 6, "train": False},
]
ONE_PANEL = {
    "phase_diagram": {"d": 3},
    "recovery": {"d": 3},
    "final_loss": {"d": 3},
    **{name: {"d": 4} for name in ("extrapolation", "losses", "final_spectrum", "compare")},
}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    sweep(folder := tmp_path_factory.mktemp("readable"), SWEEPS)
    report_stages.fit(folder, Fit(bootstrap=0))
    return qsweep.load(folder)


def note_of(figure):
    return " ".join(" ".join(t.get_text() for t in figure.texts if t.get_gid()).split())


def entries(figure):
    return [text.get_text() for text in figure.legends[0].get_texts()]


def test_a_note_defines_the_symbols_in_use_and_those_in_its_own_sentences():
    groups = pd.DataFrame({"threshold": [0, 2.5e-4], "status": "ok"})
    note = definitions.note(["input dimension, $d$", "$T$"], groups)
    assert all(words in note for words in ["$T$:", "$t$:", "$E$:", r"$2.5 \times 10^{-4}$"])
    assert not any(words in note for words in ["$d$:", "$E_n$", "Certified"])
    assert definitions.note([r"costs \$d\$"], groups) == ""
    assert "$E$" not in definitions.note(["$T$"], None)


def test_only_a_page_of_our_own_gets_a_note_and_only_one(results):
    figure = plot.losses(results, d=4)
    plot.losses(results, ax=figure.axes[0], d=3, m_star=1)
    assert note_of(figure).count("$E_n$: training loss") == 1
    assert not plot.losses(results, ax=Figure().subplots(), d=4).texts


def test_the_phase_diagram_leads_with_the_boundary_and_the_paper(results):
    trained, mixed = plot.phase_diagram(results, d=3), plot.phase_diagram(results)
    for figure in (trained, mixed):
        labels = entries(figure)
        assert labels[0].startswith("measured boundary")
        assert labels[1] == "the paper's prediction (A.16)"
        assert not any("conjecture" in label or "statistical" in label for label in labels)
    assert ["certified" in " ".join(entries(f)) for f in (trained, mixed)] == [False, True]
    assert "$E$ < $10^{-5}$" in trained.axes[0].child_axes[0].get_ylabel()


@pytest.mark.parametrize(
    "name", ["phase_diagram", "extrapolation", "collapse", "trajectories", "figure_b7"]
)
def test_no_two_panels_have_the_same_title(results, name):
    pages = figure_registry.sheet(name, results).pages()
    titles = [axes.get_title() for page in pages for axes in page.axes]
    assert len(set(titles)) == len(titles) > 1
    assert all(title and "panel" not in title for title in titles)


def test_panels_that_nothing_else_tells_apart_are_numbered():
    figure = Sheet([Drawing("", lambda axes: [])] * 2).figure()
    assert [axes.get_title() for axes in figure.axes] == ["panel 1", "panel 2"]


@pytest.mark.parametrize("way", ["constrained", None, (3.4, 2.6), (3.4, 4.5)], ids=str)
@pytest.mark.parametrize("name", ONE_PANEL)
def test_nothing_is_covered_or_clipped_in_a_journals_column(results, name, way):
    resized = isinstance(way, tuple)
    ax = None if resized else Figure(figsize=(3.4, 2.6), layout=way).subplots()
    figure = getattr(plot, name)(results, ax=ax, **ONE_PANEL[name])
    if resized:
        figure.set_size_inches(way)
    figure.draw_without_rendering()
    (axes,) = figure.axes
    assert bool(note_of(figure)) == (way == (3.4, 4.5))
    artists = [axes.xaxis.label, axes.yaxis.label, axes.title, *figure.texts]
    boxes = [artist.get_window_extent() for artist in [*artists, *figure.findobj(Legend)]]
    assert not any(a.overlaps(b) for a, b in itertools.combinations([*boxes, axes.bbox], 2))
    page = figure.bbox.padded(1)
    assert all(page.contains(*box.min) and page.contains(*box.max) for box in boxes)
    assert min(axes.bbox.size) > 0.8 * figure.dpi
