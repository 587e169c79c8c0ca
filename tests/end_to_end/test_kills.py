"""SIGKILL at random moments. QSWEEP_KILLS sets how many there are."""

import contextlib
import os
import random
import shutil
import subprocess
import time

import psutil
import pytest
from studies import (
    PLUGIN,
    SNAKEMAKE,
    assert_same_tables,
    checkout,
    poison_checkpoint,
    snakemake,
    stored_keys,
    sweep,
    table,
)

LONG = {"d": 8, "n": 24, "seeds": 2, "engine": "gd-exact", "threshold": 0, "max_steps": 1e7}
SWEEPS = [{"d": 8, "m_star": [1, 3], "seeds": 30}, LONG, {"d": 4, "precision": 0.2}]
# Who is killed, and after which new log. The last is of a later round of the search.
ANY_JOB, LATER_JOB = "results/logs/*/[ja]*.log", "results/logs/*/*/job-*.log"
KILLS = [("all", ANY_JOB), ("workers", ANY_JOB), ("snakemake", ANY_JOB), ("all", LATER_JOB)]
CONFIG = {"sweeps": SWEEPS, "jobs": {"minutes": 0.025, "checkpoint_seconds": 0.2}}
ARGUMENTS = ["results/runs.parquet", "--cores", "2"]


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    output = tmp_path_factory.mktemp("undisturbed")
    sweep(output, SWEEPS)
    return output


def kill_midway(folder, victims, sign, delay=0):
    """Start Snakemake, and kill processes of its own tree `delay` seconds after a new file appears.

    Returns its workers, or None if it finished first.
    """
    before = set(folder.glob(sign))
    main = psutil.Popen([*SNAKEMAKE, *ARGUMENTS], cwd=folder, stderr=subprocess.DEVNULL)
    while main.poll() is None and not set(folder.glob(sign)) - before:
        time.sleep(0.02)
    time.sleep(delay)
    while main.poll() is None and not main.children():
        time.sleep(0.01)
    children = []
    with contextlib.suppress(psutil.NoSuchProcess):
        main.suspend()  # so that it starts no job that the list would miss
        children = main.children(recursive=True)
        kill({"workers": children, "snakemake": [main], "all": [main, *children]}[victims])
        main.resume()
    return children if main.wait(300) else None


def kill(processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def test_no_saved_work_is_lost(tmp_path, undisturbed):
    """Each sweep is killed again and again, and restarted while any orphans are still at work."""
    wanted, kills, chance = int(os.environ.get("QSWEEP_KILLS", "4")), 0, random.Random(0)
    while kills < wanted:
        folder, orphans, saved = checkout(tmp_path / str(kills), CONFIG), [], set()
        try:
            while kills < wanted:
                found = kill_midway(folder, *KILLS[kills % len(KILLS)], chance.uniform(0, 2))
                if found is None:
                    break
                assert saved <= (saved := set(stored_keys(folder / "results")))
                shutil.rmtree(folder / ".snakemake/locks", ignore_errors=True)  # as --unlock does
                orphans, kills = orphans + found, kills + 1
            snakemake(folder, *ARGUMENTS)
        finally:
            kill(orphans)
        assert_same_tables(folder / "results", undisturbed)
        assert not (folder / "results/store/damaged").exists()


@pytest.mark.parametrize(
    "entry",
    [
        LONG | {"max_steps": 6e6},
        LONG | {"engine": "sgd", "batch_size": 4, "momentum": 0.5, "max_steps": 3e6},
        LONG | {"engine": "adam", "batch_size": 4, "online": True, "max_steps": 8e5},
        LONG | {"engine": "noisy_lion", "noise": 0.1, "batch_size": 4, "max_steps": 1.5e4},
    ],
    ids=lambda entry: entry["engine"],
)
def test_a_killed_run_goes_on_from_its_checkpoint(tmp_path, entry):
    entry = entry | {"label_noise": 0.1, "learning_rate": 1e-4}
    folder, whole = tmp_path / "study", tmp_path / "whole"
    sections = {"record": ["eigenvalues"], "plugins": [PLUGIN] * ("noise" in entry)}
    checkout(folder, CONFIG | {"sweeps": [entry]} | sections)
    psutil.wait_procs(kill_midway(folder, "all", "results/store/checkpoints/*/*.state"), 1)
    midway = poison_checkpoint(folder / "results", entry, **sections)
    if entry["engine"] == "gd-exact":  # the workflow starts again in one way for all
        snakemake(folder, "--unlock")
        snakemake(folder, *ARGUMENTS)
    else:
        sweep(folder / "results", entry, **sections)
    curves = table(folder / "results", "curves")
    assert set(curves.query("train_loss == -1")["seed"]) == {seed for seed, _ in midway} != set()
    sweep(whole, entry, **sections)
    assert_same_tables(folder / "results", whole, ["runs", "trajectories"])
