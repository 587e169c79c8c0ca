"""Running studies in tests: in this process, or through the real commands."""

import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pandas as pd
import yaml

from qsweep.store.shards import Store
from qsweep.sweep import jobs, plugin_staging, search_replay
from qsweep.sweep.aggregate import aggregate
from qsweep.sweep.config import Config
from qsweep.sweep.grid import resolve
from qsweep.sweep.pending_work import survey
from qsweep.sweep.worker import Worker
from qsweep.workflow.search_rounds import Round, next_round

ROOT = Path(__file__).parents[2]
PLUGIN = str(ROOT / "tests/support/plugin.py")
# With the import path of the command. Collecting garbage would take a third of the time to start.
_MAIN = "import gc; gc.set_threshold(200_000); from snakemake.cli import main; main()"
SNAKEMAKE = [sys.executable, "-P", "-c", _MAIN]


def study_of(sweeps, **sections):
    return resolve(Config.parse({"sweeps": sweeps, **sections}))[0]


def pending_jobs(output, sweeps, **sections):
    config = Config.parse({"output": output, "sweeps": sweeps, **sections})
    pending = survey(search_replay.so_far(resolve(config)[0], Store(output)), Store(output)).pending
    return jobs.pack(pending, config, 1) if pending else []


def sweep(output, sweeps, **sections):
    """Compute what is missing and write the tables. Returns how many runs were trained."""
    counts, config = Counter(), Config.parse({"output": output, "sweeps": sweeps, **sections})
    study = search_replay.so_far(resolve(config)[0], Store(output))
    plugin_staging.keep(Store(output), config.code, [group.spec for group in study.groups])
    rounds = [Round("", study, pending_jobs(output, sweeps, **sections))]
    while rounds[-1].jobs:
        for job in rounds[-1].jobs:
            worker = Worker(output, job)
            worker.run()
            counts += worker.counts
        rounds.append(next_round(rounds, config, 1) if study.searches else Round("", study, []))
    aggregate(rounds[-1].study, Store(output, repair=True), output)
    return counts.total() - counts["certified seeds"] - counts["already stored"]


def table(output, name="runs"):
    frame = pd.read_parquet(Path(output) / f"{name}.parquet")
    return frame.drop(columns="cpu_seconds", errors="ignore")


def assert_same_tables(one, other, names=("runs", "curves", "certificates")):
    for name in names:
        pd.testing.assert_frame_equal(table(one, name), table(other, name), check_exact=True)


def stored_keys(output):
    """How often each run is in the store."""
    keys = Counter()
    for path in Path(output).glob("store/runs/*/*.parquet"):
        rows = pd.read_parquet(path, columns=["seed", "n"])
        keys.update((path.parent.name, *row) for row in rows.itertuples(index=False))
    return keys


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def poison_checkpoint(output, entry, **sections):
    """Put a loss of −1 at the start of each saved curve. Only a run that resumes will have it."""
    study = study_of(entry, **sections)
    shard_set = Store(output).shard_set(study.groups[0].spec, study.recording)
    for seed, n in shard_set.checkpoints():
        saved = shard_set.load_checkpoint(seed, n)
        saved["curve"][0, 1] = -1
        shard_set.save_checkpoint(seed, n, saved)
    return shard_set.checkpoints()


def checkout(folder, config):
    """A folder laid out like the repository's root, with `config` as its default."""
    (folder / "config").mkdir(parents=True, exist_ok=True)
    for name in ("Snakefile", "workflow", "slurm"):
        if not (folder / name).exists():
            (folder / name).symlink_to(ROOT / name)
    (folder / "config/config.yaml").write_text(yaml.safe_dump(config), encoding="utf-8")
    return folder


def hide_modules(folder, *names):
    """Give a folder files of a user's, under the names of real modules."""
    for name in names:
        (folder / f"{name}.py").write_text(f"raise SystemExit('the wrong {name}.py has run')")


def run(command, folder, ok=True, env=None, timeout=600):
    """The command's output, both streams together."""
    done = subprocess.run(
        list(map(str, command)),
        cwd=folder,
        env={**os.environ, **(env or {})},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=timeout,
    )
    assert (done.returncode == 0) == ok, done.stdout[-6000:]
    return done.stdout


def snakemake(folder, *arguments, **options):
    return run([*SNAKEMAKE, *arguments], folder, **options)
