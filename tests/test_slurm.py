"""The Slurm profile on a real Slurm, under the policies of real sites.

With QSWEEP_REQUIRE_SLURM set, these fail instead of being skipped where there is none. Those that
wait for Slurm's own timers run only with QSWEEP_SLOW.
"""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys

import psutil
import pytest
import yaml
from slurm_cluster import running_cluster, wait_for, why_unavailable
from studies import (
    ROOT,
    SNAKEMAKE,
    assert_same_tables,
    checkout,
    run,
    snakemake,
    stored_keys,
    sweep,
)

QUICK = {"slurm-init-seconds-before-status-checks": 1}
PROFILE = ["--profile", "slurm", *(f"--{key}={value}" for key, value in QUICK.items())]
TABLE = "results/runs.parquet"
TINY = {"sweeps": {"d": 4, "train": False, "seeds": 2}}
LONG = {"d": 16, "n": 48, "seeds": 1, "engine": "gd-exact", "threshold": 0, "certify": False}
slow = pytest.mark.skipif("QSWEEP_SLOW" not in os.environ, reason="set QSWEEP_SLOW")


@pytest.fixture(scope="module")
def cluster():
    reason = why_unavailable()
    if reason:
        (pytest.fail if os.environ.get("QSWEEP_REQUIRE_SLURM") else pytest.skip)(reason)
    with running_cluster() as running:
        yield running


class Study:
    """A folder on the cluster, with room for stand-ins in front of Slurm's commands."""

    def __init__(self, cluster, folder):
        self.cluster, self.folder, self._log = cluster, folder, folder / "snakemake.log"
        self.env = cluster.env | {"PATH": f"{folder / 'bin'}:{cluster.env['PATH']}"}
        self._earlier = set(self.cluster.ask("squeue", "-h", "-a", "-t", "all", "-o", "%A"))
        (folder / "bin").mkdir(parents=True)

    def stand_in(self, program, lines):
        """`lines` of shell come first, and may call the real one as "$real"."""
        script = self.folder / "bin" / program
        real = shutil.which(program, path=self.cluster.env["PATH"])
        script.write_text(f'#!/bin/sh\nreal={real}\n{lines}\nexec "$real" "$@"\n')
        script.chmod(0o755)

    @contextlib.contextmanager
    def running(self, config, *arguments, ok=True, **options):
        checkout(self.folder, config)
        command, env = [*SNAKEMAKE, TABLE, *PROFILE, *arguments], os.environ | self.env
        with self._log.open("w") as log:
            main = subprocess.Popen(command, cwd=self.folder, env=env, stderr=log, **options)
        self._main = main
        try:
            yield
            assert (main.wait(240) == 0) == ok, self.said
        finally:
            main.kill()
            print(self.said)

    def run(self, config, *arguments, **options):
        with self.running(config, *arguments, **options):
            pass

    @property
    def said(self):
        return self._log.read_text()

    @property
    def logs(self):
        return "".join(path.read_text() for path in self.folder.glob("results/logs/*/job-*.log"))

    def jobs(self, column="%A", states="all"):
        """Of this study's training jobs, oldest first."""
        layout = f"%A|%k|{column}"
        rows = [
            row.split("|")
            for row in self.cluster.ask("squeue", "-haSi", "-t", states, "-o", layout)
        ]
        return [value for job, rule, value in rows if job not in self._earlier and "train" in rule]

    def training(self, attempt=1):
        def begun():
            assert self._main.poll() is None, self.said
            return self.logs.count("started, with") >= attempt

        wait_for(begun, f"attempt {attempt}", 200)
        return self.jobs()[-1]


@pytest.fixture
def study(cluster, tmp_path):
    return Study(cluster, tmp_path / "study")


def on(partition):
    return "--default-resources", f"slurm_partition={partition}"


def test_the_first_releases_profile_works_and_users_text_stays_text(cluster, tmp_path):
    sweeps, output = (
        [{"d": 4, "m_star": [1, 2], "seeds": 20}],
        "my résultats/$(touch x); 'a' `b` \"%j",
    )
    folder = shutil.copytree(ROOT / "tests/data/init-1", tmp_path / "a $(touch y) 100%d study")
    config = {"sweeps": sweeps, "jobs": {"minutes": 0.005}}
    (folder / "config/config.yaml").write_text(json.dumps(config))
    sweep(tmp_path / "local", sweeps)
    log = snakemake(folder, *PROFILE, "--config", f"output={output}", env=cluster.env)
    assert log.count("has been submitted") == log.count("Starting job") + 2 > 3  # and two compile
    assert (folder / output / "phase_diagram.pdf").exists()
    assert [path for path in tmp_path.rglob("*") if path.name in "xy"] == []
    assert_same_tables(folder / output, tmp_path / "local")


def test_run_from_python_and_heavy_reports_as_jobs(study):
    profile = yaml.safe_load((ROOT / "slurm/config.yaml").read_text()) | QUICK
    (study.folder / "slurm").mkdir()
    (study.folder / "slurm/config.yaml").write_text(yaml.safe_dump(profile))
    sweeps = [
        {"d": 3, "n": 9, "seeds": 2},
        {"d": 2, "m_star": list(range(1, 62)), "train": False, "seeds": 1},
    ]
    code = f"import qsweep; qsweep.run({ {'sweeps': sweeps} }, profile='slurm', partition='short')"
    run([sys.executable, "-c", code], study.folder, env=study.env)
    sweep(study.folder / "local", sweeps)
    assert_same_tables(study.folder / "results", study.folder / "local")
    submitted = set(study.cluster.ask("squeue", "-h", "-t", "all", "-p", "short", "-o", "%k"))
    assert {"rule_aggregate", "rule_fit", "rule_phase_diagram"} < submitted
    assert set(study.jobs("%l")) == {"2:00"}


def test_a_cancelled_or_preempted_job_asks_for_no_more_and_carries_on(study):
    # With checkpoints a minute apart, only the save on SIGTERM can keep this run's progress.
    config = {"sweeps": LONG | {"max_steps": 1.5e7}, "jobs": {"checkpoint_seconds": 60}}
    with study.running(config):
        study.cluster.ask("scancel", study.training(1))
        study.training(2)
        urgent = ["-p", "urgent", "-N2", "--exclusive", "--mem=99", "-o", os.devnull]
        study.cluster.ask("sbatch", *urgent, "--wrap", "true")
        sweep(study.folder / "local", config["sweeps"])
    assert study.jobs("%T") == ["CANCELLED", "PREEMPTED", "COMPLETED"]
    assert len(set(study.jobs("%m"))) == len(set(study.jobs("%l"))) == 1
    assert study.logs.count("resuming seed 0") == 2
    assert_same_tables(study.folder / "results", study.folder / "local")
    assert set(stored_keys(study.folder / "results").values()) == {1}


@slow
def test_a_job_that_times_out_asks_for_more_time_only(study):
    config = {"sweeps": LONG | {"max_steps": 7e7}, "jobs": {"max_minutes": 12}}
    with study.running(config):
        study.cluster.ask("scontrol", "update", f"JobId={study.training()}", "EndTime=now")
    assert study.jobs("%T") == ["TIMEOUT", "COMPLETED"]
    assert (study.jobs("%l")[1], len(set(study.jobs("%m")))) == ("12:00", 1)
    assert "resuming seed 0" in study.logs


@slow
def test_a_large_run_that_is_cancelled_stays_under_the_cap(study):
    sweeps = {"d": 256, "n": 32000, "seeds": 1, "engine": "flow", "max_time": 3, "certify": False}
    with study.running({"sweeps": sweeps, "jobs": {"max_memory_gb": 16}}):
        study.cluster.ask("scancel", study.training())
    assert (study.jobs("%T"), len(set(study.jobs("%m")))) == (["CANCELLED", "COMPLETED"], 1)


@pytest.mark.parametrize(
    ("partition", "ends"), [pytest.param("test", "1935M", marks=slow), ("small", "1400M")]
)
def test_memory_grows_after_running_out_and_up_to_the_cap(study, partition, ends):
    hog = "import sys, time\nif 'train' in sys.argv: held = b'x' * 16 * 10**8; time.sleep(15)"
    (study.folder / "bin/sitecustomize.py").write_text(hog)
    study.env["PYTHONPATH"] = str(study.folder / "bin")
    study.run(TINY, *on(partition), ok=partition == "test")
    assert study.jobs("%m") == ["1290M", ends]
    assert len(set(study.jobs("%l"))) == 1
    assert ("out of memory at the limit of 1.4 GB" in study.said) == (partition == "small")


def test_requests_fit_the_partition(study):
    study.run(TINY, *on("short"))
    assert study.jobs("%l") == ["2:00"]


@pytest.mark.parametrize(
    ("config", "arguments", "reason"),
    [
        (TINY, on("absent"), "no partition 'absent'; set slurm_partition to one of test, short"),
        (TINY, ["--default-resources", "slurm_account=absent"], "not confirm the account 'absent'"),
        (TINY, [*on("short"), "--set-resources", "train:runtime=9"], "runtime = 9, and partition"),
        ({"sweeps": {"d": 2048, "train": False, "seeds": 1}}, on("small"), "at most 1.4 GB"),
        (TINY, ["--default-resources", "constraint=absent"], "sbatch refused a job: "),
    ],
)
def test_what_cannot_run_is_said_once_and_nothing_is_submitted(study, config, arguments, reason):
    study.stand_in("sacctmgr", "echo physics; exit")
    study.run(config | {"jobs": {"minutes": 1e-6}}, *arguments, ok=False)
    assert study.said.count(reason) == study.said.count("\nError: ") == 1
    assert study.jobs() == []


def test_a_job_that_would_wait_for_ever_is_reported(study):
    study.stand_in(
        "sbatch", 'for a; do shift; set -- "$@" "$(echo "$a" | sed s/^test$/short/)"; done'
    )
    study.run(TINY, ok=False)
    assert re.search(r"never start our jobs \(Partition\w+\); lower jobs.max_minutes", study.said)
    assert study.jobs("%T") == ["CANCELLED"]


def test_a_hidden_partition(study):
    """Nothing is hidden from root, so another user asks."""
    for program in ("squeue", "sinfo", "scontrol"):
        study.stand_in(program, 'cd /; exec runuser -u nobody -- "$real" "$@"')
    study.run(TINY, *on("unseen"))
    assert (study.jobs("%P"), "Slurm: " in study.said) == (["unseen"], False)
    assert "unseen" not in run(["squeue", "-t", "all"], study.folder, env=study.env)


def test_jobs_wait_their_turn_under_a_cap(study):
    study.stand_in(
        "sbatch",
        'if [ "$(squeue -h | wc -l)" -ge 2 ]; then\n'
        "echo 'sbatch: error: QOSMaxSubmitJobPerUserLimit' >&2; exit 1; fi",
    )
    study.run({"sweeps": TINY["sweeps"] | {"seeds": 6}, "jobs": {"minutes": 1e-6}}, "--retries=0")
    assert study.jobs("%T") == ["COMPLETED"] * 6
    assert study.said.count("QOSMaxSubmitJobPerUserLimit") == 1


def test_a_sure_error_fails_once_with_its_reason(study):
    (study.folder / "results/store").mkdir(parents=True)
    (study.folder / "results/store/certificates").touch()
    study.run(TINY, ok=False)
    assert study.jobs("%T") == ["FAILED"]
    assert "Error: job 1 failed: cannot write results/store/certificates" in study.said
    assert "cannot write results/store/certificates" in study.logs


@slow
def test_a_lost_node(study):
    """Last, since the node stays down."""
    config = {"sweeps": LONG | {"max_steps": 1e7, "seeds": 4}}
    config["jobs"] = {"minutes": 0.1, "checkpoint_seconds": 0.5}
    with study.running(config):
        wait_for(
            lambda: len(list(study.folder.glob("results/store/checkpoints/*/*.state"))) > 3,
            "work",
            300,
        )
        daemon = study.cluster.daemons["two"]
        pids = study.cluster.ask("env", "SLURMD_NODENAME=two", "scontrol", "listpids")[5::5]
        workers = [psutil.Process(int(pid)) for pid in pids]
        assert workers
        daemon.kill()
        for process in {
            *workers,
            *(w.parent() for w in workers if w.parent().name() == "slurmstepd"),
        }:
            process.kill()
        sweep(study.folder / "local", config["sweeps"])
    assert "down" in "".join(study.cluster.ask("sinfo", "-h", "-n", "two", "-o", "%T"))
    assert "resuming" in study.logs
    assert_same_tables(study.folder / "results", study.folder / "local")
