"""How long a user waits for whole commands, on two cores."""

import compileall
import tempfile
from pathlib import Path

import qsweep
from benchmarks.timing import python, report

TRAIN = "import qsweep; qsweep.train(qsweep.Instance.draw(d=8, m_star=1, n=24))"
SMALL = ["--config", "sweeps={d: 4, m_star: 1, seeds: 10}"]


def measure(root):
    def sweep(cache, *flags):
        folder = tempfile.mkdtemp(dir=root)
        python("-m", "qsweep", "init", folder)
        command = "-m", "snakemake", *flags, "--cores", 2
        return python(*command, folder=folder, NUMBA_CACHE_DIR=f"{root}/{cache}")

    yield "empty cache: the first `qsweep.train`", python("-c", TRAIN, NUMBA_CACHE_DIR=root)
    yield "empty cache: the table of 100 runs at d = 4", sweep("a", "results/runs.parquet", *SMALL)
    yield "those runs with their figures", min(sweep("a", *SMALL) for _ in range(3))
    yield "empty cache: the default study", sweep("b")


compileall.compile_dir(Path(qsweep.__file__).parent, quiet=1)  # as an install does
with tempfile.TemporaryDirectory() as folder:
    rows = [[what, f"{used.wall:.3g} s", f"{used.cpu:.3g} s"] for what, used in measure(folder)]
report("Whole commands", ["what", "time", "CPU time"], rows)
