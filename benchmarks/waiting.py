"""How long a user waits, against the first release. The two take turns on two cores."""

import compileall
import tempfile
from pathlib import Path

import qsweep
from benchmarks.timing import first_release, python, report

TRAIN = "import qsweep; qsweep.train(qsweep.Instance.draw(d=8, m_star=1, n=24))"
SMALL = ["--config", "sweeps={d: 4, m_star: 1, seeds: 10}"]


def compare(root, old):
    sources = {"old": old, "new": Path(qsweep.__file__).parents[1]}
    for source in sources.values():
        compileall.compile_dir(source, quiet=1)  # as an install does

    def sweep(source, cache, *flags):
        """Both take the first release's folder, with its config."""
        folder = tempfile.mkdtemp(dir=root)
        python("-m", "qsweep", "init", folder, source=old)
        flags = "-m", "snakemake", *flags, "--cores", 2
        return python(*flags, folder=folder, source=source, NUMBA_CACHE_DIR=str(root / cache))

    def row(title, measure, rounds=1):
        found = [[measure(name, sources[name]) for name in sources] for _ in range(rounds)]
        before, now = map(min, zip(*found, strict=True))
        return [title, f"{before:.3g} s", f"{now:.3g} s", f"{now / before:.2f}"]

    yield row(
        "empty cache: the first `qsweep.train`",
        lambda name, source: (
            python("-c", TRAIN, source=source, NUMBA_CACHE_DIR=tempfile.mkdtemp(dir=root)).wall
        ),
    )
    yield row(
        "empty cache: the table of 100 runs at d = 4",
        lambda name, source: sweep(source, name, "results/runs.parquet", *SMALL).wall,
    )
    yield row(
        "those runs with their figures", lambda name, source: sweep(source, name, *SMALL).wall, 5
    )
    yield row("the default study, in CPU time", lambda name, source: sweep(source, name).cpu)


with tempfile.TemporaryDirectory() as folder, first_release() as released:
    rows = list(compare(Path(folder), released))
report("Against the first release", ["what", "first release", "now", "ratio"], rows)
