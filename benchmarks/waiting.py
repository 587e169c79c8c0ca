"""How long a user waits, against the first release. Each has two cores."""

import compileall
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import qsweep
from benchmarks.timing import first_release, python, report

TRAIN = "import qsweep; qsweep.train(qsweep.Instance.draw(d=8, m_star=1, n=24))"
SMALL = ["--config", "sweeps={d: 4, m_star: 1, seeds: 10}"]


def compare(root, old):
    sources = old, Path(qsweep.__file__).parents[1]
    for source in sources:
        compileall.compile_dir(source, quiet=1)  # as an install does

    def sweep(source, cache, *flags, study=old):
        """In the folder that `study`'s release writes, with its config."""
        folder = tempfile.mkdtemp(dir=root)
        python("-m", "qsweep", "init", folder, source=study)
        flags = "-m", "snakemake", *flags, "--cores", 2
        return python(*flags, folder=folder, source=source, NUMBA_CACHE_DIR=cache)

    def row(title, before, now):
        return [title, f"{before:.3g} s", f"{now:.3g} s", f"{now / before:.2f}"]

    def in_turns(title, measure, rounds=1):
        found = [[measure(source).wall for source in sources] for _ in range(rounds)]
        return row(title, *map(min, zip(*found, strict=True)))

    def together(title, cache):
        """Long runs share the cores, so that both meet the same noise."""
        with ThreadPoolExecutor() as pool:
            return row(title, *pool.map(lambda source: sweep(source, cache()).cpu, sources))

    empty, kept = partial(tempfile.mkdtemp, dir=root), str(root / "kept")
    yield in_turns(
        "empty cache: the first `qsweep.train`",
        lambda source: python("-c", TRAIN, source=source, NUMBA_CACHE_DIR=empty()),
    )
    yield in_turns(
        "empty cache: the table of 100 runs at d = 4",
        lambda source: sweep(source, kept, "results/runs.parquet", *SMALL),
    )
    yield in_turns("those runs with their figures", lambda source: sweep(source, kept, *SMALL), 7)
    yield together("the first release's default study, in CPU time", lambda: kept)
    yield together("the same with an empty cache", empty)
    today = sweep(sources[1], empty(), study=sources[1])
    yield ["today's default study, empty cache", "", f"{today.wall:.3g} s", ""]


with tempfile.TemporaryDirectory() as folder, first_release() as released:
    rows = list(compare(Path(folder), released))
report("Against the first release", ["what", "first release", "now", "ratio"], rows)
