"""The Slurm profile on a real Slurm.

With QSWEEP_REQUIRE_SLURM set, these fail instead of being skipped where there is none.
"""

import json
import os
import shutil
import subprocess

import pytest
from slurm_cluster import running_cluster, wait_for, why_unavailable
from studies import ROOT, SNAKEMAKE, assert_same_tables, checkout, snakemake, stored_keys, sweep

PROFILE = [
    "--profile",
    "slurm",
    "--slurm-init-seconds-before-status-checks",
    "2",
    "--seconds-between-status-checks",
    "2",
]


@pytest.fixture(scope="module")
def cluster():
    reason = why_unavailable()
    if reason:
        (pytest.fail if os.environ.get("QSWEEP_REQUIRE_SLURM") else pytest.skip)(reason)
    with running_cluster() as running:
        yield running


def test_the_first_releases_profile_gives_the_numbers_of_a_local_run(cluster, tmp_path):
    sweeps = [{"d": 4, "m_star": [1, 2], "seeds": 20}]
    folder = shutil.copytree(ROOT / "tests/data/init-1", tmp_path / "a study")
    config = {"sweeps": sweeps, "jobs": {"minutes": 0.005}}
    (folder / "config/config.yaml").write_text(json.dumps(config))
    sweep(tmp_path / "local", sweeps)
    log = snakemake(folder, *PROFILE, "--config", "output=my résultats", env=cluster.env)
    assert log.count("has been submitted") == log.count("Starting job") > 1
    assert (folder / "my résultats/phase_diagram.pdf").exists()
    assert_same_tables(folder / "my résultats", tmp_path / "local")


def test_jobs_survive_scancel_and_their_time_limit(cluster, tmp_path):
    # With checkpoints a minute apart, only the save on SIGTERM can keep this run's progress.
    sweeps = [
        {"d": 16, "n": 48, "seeds": 1, "engine": "gd-exact", "threshold": 0, "max_steps": 7e7}
    ]
    folder = checkout(
        tmp_path / "study", {"sweeps": sweeps, "jobs": {"checkpoint_seconds": 60, "minutes": 60}}
    )

    def logs():
        return "".join(path.read_text() for path in folder.glob("results/logs/*/job-*.log"))

    def running(*others):
        jobs = set(cluster.ask("squeue", "-h", "-t", "RUNNING", "-o", "%A")) - set(others)
        return jobs.pop() if jobs else None

    with (tmp_path / "log").open("w") as log:
        command = [*SNAKEMAKE, "results/runs.parquet", *PROFILE]
        main = subprocess.Popen(command, cwd=folder, env=os.environ | cluster.env, stderr=log)
    try:
        first = wait_for(running, "the first attempt", 300)
        wait_for(lambda: "started" in logs(), "training to begin")
        cluster.ask("scancel", first)
        second = wait_for(lambda: running(first), "the second attempt", 120)
        wait_for(lambda: "resuming seed 0" in logs(), "the run to resume")
        cluster.ask("scontrol", "update", f"JobId={second}", "EndTime=now")
        sweep(tmp_path / "local", sweeps)
        assert main.wait(400) == 0, (tmp_path / "log").read_text()
    finally:
        main.kill()
    states = [
        cluster.ask("squeue", "-h", "-t", "all", "-j", job, "-o", "%T") for job in (first, second)
    ]
    assert states == [["CANCELLED"], ["TIMEOUT"]]
    assert_same_tables(folder / "results", tmp_path / "local")
    assert set(stored_keys(folder / "results").values()) == {1}
