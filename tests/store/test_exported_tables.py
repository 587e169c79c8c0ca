"""`qsweep export`."""

import io
import shutil

import pandas as pd
import pytest
from markdown_it import MarkdownIt
from studies import run, sweep

import qsweep
from qsweep.analysis.fit_settings import Fit
from qsweep.sweep import report_stages

NAMES = ["a_b 5% $x$", r"[#1] {&} ~^\ <|> -- α é 中", "=1+1", "*b* `c` _d_"]
TABLES = ["thresholds", "cells", "limits", "runs", "certificates"]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder, rates = tmp_path_factory.mktemp("export"), [0.01, 0.02, 0.03, 0.3]
    grid = {"d": 4, "n": [5, 6, 7, 8, 10, 14], "seeds": 6}
    sweep(folder, [grid | {"name": x, "learning_rate": rates[k]} for k, x in enumerate(NAMES)])
    report_stages.fit(folder, Fit(bootstrap=0))
    return qsweep.load(folder)


@pytest.fixture
def export(command, results):
    return lambda table, style: command(
        "export", table, "--format", style, "--results", results.folder
    )


@pytest.mark.parametrize("name", TABLES)
def test_csv_has_what_varies_and_every_digit(export, results, name):
    table = pd.read_csv(io.BytesIO(export(name, "csv").encode()), engine="pyarrow")
    whole = results.read(name)
    assert len(table) == len(whole)
    assert not {"teacher", "group", "pieces"} & set(table)
    for column in table.select_dtypes("number").columns.intersection(
        whole.select_dtypes("number").columns
    ):
        pd.testing.assert_series_equal(
            table[column], whole[column], check_dtype=False, check_exact=True
        )
    if name == "thresholds":
        assert table["name"].tolist() == [*NAMES[:2], "'=1+1", NAMES[3]]


def test_markdown_keeps_names_as_text(export, results):
    text = export("thresholds", "markdown")
    cells = [token for token in MarkdownIt("js-default").parse(text) if token.type == "inline"]
    assert {child.type for token in cells for child in token.children} == {"text"}
    shown = [token.children[0].content for token in cells if token.children]
    assert set(NAMES) <= set(shown)
    assert f"{results.thresholds['alpha_half'][0]:.3f}" in shown


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
def test_latex_compiles(export, tmp_path):
    body = "\n\n".join(export(name, "latex") for name in TABLES)
    start = r"\documentclass{article}\usepackage{booktabs}\begin{document}"
    (tmp_path / "paper.tex").write_text(f"{start}\n{body}\n\\end{{document}}\n")
    log = run(["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "paper.tex"], tmp_path)
    assert "Output written" in log


def test_latex_escapes_names(export):
    text = export("thresholds", "latex")
    assert text.isascii()
    assert "\na\\_b 5\\% \\$x\\$ & $4$ & $1$ & " in text
    assert "\n{}[\\#1] " in text
