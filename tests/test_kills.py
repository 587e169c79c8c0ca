"""SIGKILL at random moments. QSWEEP_KILLS sets how many sweeps are tried."""

import contextlib
import os
import random
import subprocess
import time

import psutil
import pytest
from studies import SNAKEMAKE, assert_same_tables, checkout, snakemake, stored_keys, sweep

SWEEPS = [
    {"d": 8, "m_star": [1, 3], "seeds": 40},
    {"d": 8, "n": 24, "seeds": 2, "engine": "gd-exact", "threshold": 0, "max_steps": 1.6e7},
]
CONFIG = {"sweeps": SWEEPS, "jobs": {"minutes": 0.025, "checkpoint_seconds": 0.2}}
ARGUMENTS = ["results/runs.parquet", "--cores", "2", "--rerun-incomplete"]


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    output = tmp_path_factory.mktemp("undisturbed")
    sweep(output, SWEEPS)
    return output


def kill_midway(folder, victims, delay):
    """Start Snakemake, and kill processes of its own tree `delay` seconds into the first job."""
    saved = len(list(folder.glob("results/logs/*/job-*.log")))
    main = psutil.Popen([*SNAKEMAKE, *ARGUMENTS], cwd=folder, stderr=subprocess.DEVNULL)
    while main.poll() is None and len(list(folder.glob("results/logs/*/job-*.log"))) == saved:
        time.sleep(0.02)
    time.sleep(delay)
    while main.poll() is None and not main.children():
        time.sleep(0.01)
    children = []
    with contextlib.suppress(psutil.NoSuchProcess):
        main.suspend()  # so that it starts no job that the list would miss
        children = main.children(recursive=True)
        for process in {"workers": children, "snakemake": [main], "all": [main, *children]}[
            victims
        ]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        main.resume()
    main.wait(300)
    for child in children:  # orphans finish their jobs
        with contextlib.suppress(psutil.NoSuchProcess):
            while child.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.05)
    return main.returncode


@pytest.mark.parametrize("trial", range(int(os.environ.get("QSWEEP_KILLS", "3"))))
def test_no_saved_work_is_lost_or_repeated(tmp_path, undisturbed, trial):
    checkout(tmp_path, CONFIG)
    victims = ["all", "workers", "snakemake"][trial % 3]
    assert kill_midway(tmp_path, victims, random.Random(trial).uniform(0, 3)) != 0
    saved = set(tmp_path.glob("results/store/runs/*/*.parquet"))
    snakemake(tmp_path, "--unlock")
    snakemake(tmp_path, *ARGUMENTS)
    assert_same_tables(tmp_path / "results", undisturbed)
    assert all(path.exists() for path in saved)
    assert set(stored_keys(tmp_path / "results").values()) == {1}
