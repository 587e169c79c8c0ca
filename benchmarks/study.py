"""The default study through Snakemake: overhead, two cores against one, and the cost model."""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks import peers
from benchmarks.timing import python, report
from qsweep.engines.settings import paper_budget
from qsweep.sweep import scaffold
from qsweep.sweep.config import Config, parse_overrides
from qsweep.sweep.costs import estimates
from qsweep.sweep.grid import resolve

EXACT = "sweeps={d: [4, 8], m_star: [1, 4], seeds: 3, engine: gd-exact}"


def sweep(cores, *overrides):
    """(usage, runs, CPU seconds in engines and certificates, `qsweep plan`'s estimate of those)."""
    work = resolve(Config.parse(parse_overrides(overrides)))[0].work
    estimate = sum(estimates.total_seconds(spec, grid) for spec, grid in work)
    with tempfile.TemporaryDirectory() as name:
        scaffold.init(folder := Path(name))
        flags = ["--cores", cores, *(["--config", *overrides] if overrides else [])]
        usage = python("-m", "snakemake", *flags, folder=folder)
        runs, proofs = (
            pd.read_parquet(folder / f"results/{n}.parquet") for n in ("runs", "certificates")
        )
    return usage, runs, runs["cpu_seconds"].sum() + proofs["cpu_seconds"].sum(), estimate


def every_step(runs):
    """An estimate for a numba loop on BLAS that stops at recovery or at the paper's budget."""
    return sum(
        np.minimum(rows["time"].fillna(np.inf) / rows["learning_rate"], paper_budget(d)).sum()
        * peers.blas_step_seconds(d, n)
        for (d, n), rows in runs.groupby(["d", "n"])
    )


one, runs_one, _, _ = sweep(1)
two, runs, inside, estimate = sweep(2)
many, runs_many, _, _ = sweep(64)
for other in (runs_one, runs_many):
    assert runs.drop(columns="cpu_seconds").equals(other.drop(columns="cpu_seconds"))
_, _, exact_inside, exact_estimate = sweep(2, EXACT)
single = runs[runs["m_star"] == 1]
ours, theirs = single["cpu_seconds"].sum(), every_step(single)
report(
    f"The default study: {len(runs):,} runs, warm cache",
    ["what", "measured"],
    [
        [
            "--cores 1, 2 and 64, with equal tables",
            f"{one.wall:.0f}, {two.wall:.0f} and {many.wall:.0f} s",
        ],
        ["2 cores over 1", f"{one.wall / two.wall:.2f}×"],
        ["CPU time inside engines and certificates", f"{inside / two.cpu:.0%} of {two.cpu:.0f} s"],
        ["largest process", f"{many.gigabytes:.2f} GB"],
        ["m* = 1 with gd", f"{ours:.0f} CPU s"],
        [
            "m* = 1 taking every step (estimate)",
            f"{theirs / 86400:.1f} CPU days, {theirs / ours:,.0f}× more",
        ],
        ["`qsweep plan` over measured CPU time", f"{estimate / inside:.2f}"],
        ["the same for a gd-exact study", f"{exact_estimate / exact_inside:.2f}"],
    ],
)
