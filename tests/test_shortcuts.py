"""What makes a small study quick changes none of its results."""

import re
import sys
import zlib

from studies import checkout, contents, run, snakemake

CONFIG = {"sweeps": {"d": 4, "n": [6, 9], "seeds": 2, "engine": "flow"}}
DRAW = r"""
from pathlib import Path
from matplotlib.backends.backend_pdf import PdfPages
from qsweep.figures import pdf, style

def page():
    figure, cells = style.grid(2, 3, 3)
    for axes in cells:
        axes.loglog([1, 1e4], [1e-6, 1])
        axes.set(xlabel=r"$\alpha_c$, AV fit", title="résultats")
    style.explain(cells[0], [style.key("$E_n$")])
    return figure

with style.themed(), PdfPages("plain.pdf") as file:
    file.savefig(page())
pdf.save(Path("ours.pdf"), (page() for _ in "1"))
"""


def test_a_page_has_the_marks_that_matplotlib_gives_it(tmp_path):
    def marks(name):
        first = re.search(rb"stream\n(.*?)endstream", (tmp_path / name).read_bytes(), re.DOTALL)
        return zlib.decompressobj().decompress(first[1])

    run([sys.executable, "-c", DRAW], tmp_path)
    assert marks("ours.pdf") == marks("plain.pdf")
    assert marks("ours.pdf").count(b"BT") > 10


def test_stages_give_the_same_files_if_the_standby_dies_and_kernels_are_compiled_once(tmp_path):
    one, other = (checkout(tmp_path / name, CONFIG) for name in "ab")
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys\n"
        "if 'qsweep.sweep.standby' in sys.orig_argv and 'DIE' in os.environ: os._exit(1)\n"
        # In one write, or two stages that start together would share a line
        "line = ' '.join(['a process of its own:', *sys.orig_argv, '\\n'])\n"
        "if 'stage' in sys.orig_argv: os.write(1, line.encode())\n"
    )
    env = {"PYTHONPATH": str(tmp_path)}
    forked = snakemake(one, "--cores", "2", env=env)
    assert not re.search("its own:.* (aggregate|fit|report) ", forked)
    apart = snakemake(other, "--cores", "2", env=env | {"DIE": "1"})
    assert len(re.findall("its own:.* (aggregate|fit|report) ", apart)) == 6
    assert "Compiling" not in apart

    def reports(folder):
        found = contents(folder / "results").items()
        return {path.name: data for path, data in found if path.suffix in (".pdf", ".md", ".csv")}

    assert reports(one) == reports(other)
    assert "losses.pdf" in reports(one)


def test_a_forked_stage_fails_once_with_its_reason(tmp_path):
    checkout(tmp_path, {"sweeps": {"d": 4, "train": False, "seeds": 2}})
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\n"
        "if 'qsweep.sweep.standby' in sys.orig_argv:\n"
        "    from qsweep import QsweepError\n"
        "    from qsweep.sweep import reports\n"
        "    def fit(*_): raise QsweepError('no room')\n"
        "    reports.fit = fit\n"
    )
    env = {"PYTHONPATH": str(tmp_path)}
    log = snakemake(tmp_path, "results/cells.parquet", "--cores", "1", env=env, ok=False)
    assert log.count("Error: no room") == 1
    assert "no room" in (tmp_path / "results/logs/fit.log").read_text()
    assert not (tmp_path / "results/cells.parquet").exists()
