"""Planning and aggregating a million runs. The shards repeat real runs under new seeds."""

import json
import tempfile
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from benchmarks.timing import python, report
from qsweep.store.shards import Store
from qsweep.sweep import jobs, scaffold
from qsweep.sweep.config import Config
from qsweep.sweep.grid import resolve
from qsweep.sweep.worker import Worker

GRID = {"d": 8, "n": {"start": 11, "stop": 35}, "certify": False}


def fill(output, study, seeds):
    config = Config.parse({"sweeps": GRID | {"seeds": 80}})
    for job in jobs.pack(resolve(config)[0].work, config, 1):
        Worker(output, job).run()
    shard_set, rng = Store(output).shard_set(study.groups[0].spec), np.random.default_rng(0)
    rows = [row for shard in shard_set.shards() for row in shard_set.read(shard).to_pylist()]
    for shift in range(80, seeds, 80):
        jitter = 1 + 1e-6 * rng.random()  # so that copies do not compress away
        losses = ["curve_train_loss", "curve_population_loss"]
        shard_set.add(
            [
                row | {"seed": row["seed"] + shift} | {k: jitter * np.array(row[k]) for k in losses}
                for row in rows
            ]
        )


def measure(seeds):
    with tempfile.TemporaryDirectory() as name:
        scaffold.init(folder := Path(name))
        values = {"sweeps": GRID | {"seeds": seeds}, "jobs": {"minutes": 0.001}}  # the most jobs
        (folder / "config/config.yaml").write_text(json.dumps(values))
        study = resolve(Config.parse(values))[0]
        (folder / "study.json").write_text(json.dumps(study.to_dict()))
        commands = [["qsweep", "plan"], ["snakemake", "-n"]]
        empty = [python("-m", *command, folder=folder) for command in commands]
        fill(folder / "results", study, seeds)
        full = [python("-m", *command, folder=folder) for command in commands]
        stage = ["-m", "qsweep", "stage", "--log", "log", "aggregate", "results", "study.json"]
        usage = python(*stage, folder=folder)
        rest = python("-m", "snakemake", "--cores", 1, folder=folder)
        page_bytes = (folder / "results/index.html").stat().st_size
        rows = [
            pq.read_metadata(folder / f"results/{n}.parquet").num_rows for n in ("runs", "curves")
        ]
    return [
        *(f"{count:,}" for count in rows),
        empty[0].output.split("Jobs:")[1].split()[0],
        *(
            f"{before.wall:.1f} s, {after.wall:.1f} s"
            for before, after in zip(empty, full, strict=True)
        ),
        *(f"{used.wall:.1f} s in {used.gigabytes:.2f} GB" for used in (usage, rest)),
        f"{page_bytes / 1e6:.1f} MB",
    ]


report(
    "Scale (planning with the store empty, then full)",
    [
        "runs",
        "curve rows",
        "jobs",
        "`qsweep plan`",
        "`snakemake -n`",
        "aggregation",
        "store to figures",
        "`index.html`",
    ],
    [measure(4000), measure(40_000)],
)
