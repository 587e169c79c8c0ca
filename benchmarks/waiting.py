"""How long a user waits for whole commands on two cores, beside an earlier commit.

The environment variable QSWEEP_BEFORE names that commit. The two take turns, and keep their best.
"""

import compileall
import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import qsweep
from benchmarks.timing import python, report
from qsweep.figures.figure_registry import FIGURES

BEFORE = os.environ.get("QSWEEP_BEFORE", "785eb67")
ROOT = Path(__file__).parents[1]
SMALL = {"d": 6, "m_star": [1, 2], "seeds": 10}
TRAIN = "import qsweep; qsweep.train(qsweep.Instance.draw(d=8, m_star=1, n=24))"
PAGE = (
    "from pathlib import Path; from qsweep.sweep import report_stages as r; r.page(Path('results'))"
)


class Version:
    """One commit of qsweep, with a study folder and a cache of its own."""

    def __init__(self, source, folder):
        self.folder, self.is_current = folder, source == ROOT
        self.variables = {"PYTHONPATH": f"{source}/src", "NUMBA_CACHE_DIR": f"{folder}/cache"}
        compileall.compile_dir(source / "src", quiet=1)  # as an install does
        folder.mkdir()
        self.python("-m", "qsweep", "init", ".")

    def python(self, *arguments):
        return python(*arguments, folder=self.folder, **self.variables)

    def forget(self, name):
        shutil.rmtree(self.folder / name, ignore_errors=True)

    def study(self, *flags):
        self.forget("results")
        return self.python("-m", "snakemake", "--cores", 2, *flags)

    def stage(self, *arguments, cores=None):
        given = [cores] * bool(cores and self.is_current)
        return self.python("-m", "qsweep", "stage", "--log", os.devnull, *arguments, *given).wall

    def first_train(self):
        self.forget("cache")
        return self.python("-c", TRAIN).wall

    def default_study(self):
        return self.study().cpu

    def chain(self):
        """The slowest kernel, the tables, the fit, and the slowest process that draws.

        Figures that are drawn side by side are timed one at a time, each with all its imports.
        """
        self.forget("cache")
        seconds = max(self.stage("compile", f"{name}.rank-one") for name in ("flow", "gd-exact"))
        study = qsweep.load(self.folder).about("runs")["settings"]
        (self.folder / "study.json").write_text(json.dumps(study))
        (self.folder / "fit.json").write_text("{}")
        seconds += self.stage("aggregate", "results", "study.json")
        seconds += self.stage("fit", "results", "fit.json", cores=2)
        drawn = ["phase_diagram", *(FIGURES["figures"] if self.is_current else ["figures"])]
        times = [self.stage("report", "results", name, cores=1) for name in drawn]
        return seconds + max(times + [self.python("-c", PAGE).wall for _ in range(self.is_current)])

    def small_study(self):
        return self.study("--config", f"sweeps={SMALL}").wall

    def small_tables(self):
        self.forget("results")
        option = ", figures=False" * self.is_current
        call = f"qsweep.run({{'sweeps': {SMALL}}}, 2, progress=False{option})"
        return self.python("-c", f"import qsweep; {call}").wall


# In this order, each finds the cache and the results that it needs.
WORK = [
    ("The first call of `qsweep.train`, with an empty cache", Version.first_train, 1),
    ("A small study by `snakemake`", Version.small_study, 4),
    ("Its tables by `qsweep.run`, now with `figures=False`", Version.small_tables, 3),
    ("The default study's CPU time", Version.default_study, 2),
    ("Its longest chain of rules but training, with an empty cache", Version.chain, 1),
]

with tempfile.TemporaryDirectory() as name:
    root = Path(name)
    subprocess.run(["git", "archive", BEFORE, "--output", root / "old.tar"], cwd=ROOT, check=True)
    shutil.unpack_archive(root / "old.tar", root / "old")
    versions = Version(root / "old", root / "before"), Version(ROOT, root / "now")
    rows = []
    for what, measure, rounds in WORK:
        turns = [[measure(version) for version in versions] for _ in range(rounds)]
        before, now = map(min, zip(*turns, strict=True))
        rows.append([what, f"{now:.3g} s", f"{before:.3g} s", f"{now / before:.2f}"])
report("Waiting", ["Work", "Now", f"At {BEFORE}", "Ratio"], rows)
