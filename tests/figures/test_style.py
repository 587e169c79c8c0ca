"""A matplotlibrc changes none of a sweep's figures, and breaks none of `qsweep.plot`."""

import io
import sys

import matplotlib
import pytest
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from studies import ROOT, run

import qsweep
from qsweep.figures import figure_registry, pdf_output, style

TABLES = ROOT / "tests/data/tables-1"
RC = """\
backend: TkAgg
interactive: True
text.usetex: True
text.parse_math: False
text.color: white
font.family: No Such Font
font.size: 40
mathtext.fontset: cm
axes.facecolor: black
axes.grid: True
axes.prop_cycle: cycler(color='rg', linestyle=['--', ':'])
figure.facecolor: black
figure.autolayout: True
lines.marker: x
savefig.bbox: tight
savefig.dpi: 10
savefig.format: svg
savefig.transparent: True
pdf.fonttype: 3
pdf.use14corefonts: True
"""
DRAW = """\
import sys, pathlib, matplotlib, qsweep
from qsweep.figures import figure_registry, pdf_output

assert matplotlib.rcParams["text.usetex"]
sheet = figure_registry.sheet("phase_diagram", qsweep.load(sys.argv[1]))
pdf_output.save(pathlib.Path("styled.pdf"), sheet.pages(), partial=True)
"""


@pytest.fixture(scope="module")
def results():
    return qsweep.load(TABLES)


@pytest.fixture
def styled(tmp_path, monkeypatch):
    """On a machine with no LaTeX."""
    (tmp_path / "matplotlibrc").write_text(RC)
    monkeypatch.setenv("PATH", str(tmp_path))
    found = matplotlib.rc_params_from_file(tmp_path / "matplotlibrc", use_default_template=False)
    return {key: found[key] for key in found if key != "backend"}  # a context would not restore it


@pytest.mark.slow
def test_a_sweeps_figure_has_the_same_bytes(results, styled, tmp_path):
    assert run([sys.executable, "-c", DRAW, TABLES], tmp_path) == ""
    pages = figure_registry.sheet("phase_diagram", results).pages()
    pdf_output.save(tmp_path / "plain.pdf", pages, partial=True)
    assert (tmp_path / "styled.pdf").read_bytes() == (tmp_path / "plain.pdf").read_bytes()


def test_each_font_is_embedded_once_as_truetype(tmp_path):
    pdf_output.save(tmp_path / "page.pdf", [style.notice(r"α − 1, $\alpha x$")])
    assert (tmp_path / "page.pdf").read_bytes().count(b"/FontFile2") == 2  # upright and oblique


@pytest.mark.parametrize("own_axes", [False, True])
def test_a_plot_keeps_the_style_and_needs_no_latex(results, styled, own_axes):
    if not own_axes:
        del styled["axes.prop_cycle"]
    with matplotlib.rc_context(styled):
        ax = Figure(figsize=(20, 20)).subplots() if own_axes else None
        figure = qsweep.plot.losses(results, ax=ax, m_star=2)
        figure.savefig(io.BytesIO(), format="png")
        assert matplotlib.rcParams["text.usetex"]
    axes = figure.axes[0]
    assert (axes.xaxis.label.get_size(), axes.get_facecolor()) == (40, (0, 0, 0, 1))
    assert axes.yaxis.label.get_parse_math()
    colours = {line.get_color() for line in axes.lines}
    if own_axes:
        assert colours == {"r", "g", "white"}
    else:
        assert min(sum(to_rgb(colour)) for colour in colours) > 1  # they show on black
