"""The Slurm profile on a real Slurm, through Snakemake. test_supervisor.py has the sites' policies.

With QSWEEP_REQUIRE_SLURM set, these fail instead of being skipped where there is none. Those that
wait for Slurm's own timers run only with QSWEEP_SLOW.
"""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
from types import SimpleNamespace

import every_kind
import psutil
import pytest
import yaml
from late_files import late_files
from slurm_cluster import AS_A_USER, running_cluster, stand_in, wait_for
from studies import (
    PLUGIN,
    ROOT,
    SNAKEMAKE,
    assert_same_tables,
    checkout,
    run,
    snakemake,
    stored_keys,
    sweep,
    table,
)

from qsweep._util.errors import QsweepError

QUICK = {"slurm-init-seconds-before-status-checks": 1}
PROFILE = ["--profile", "slurm", *(f"--{key}={value}" for key, value in QUICK.items())]
TABLE = "results/runs.parquet"
TINY = {"sweeps": {"d": 4, "train": False, "seeds": 2}}
HEAVY = [  # enough groups for the tables and figures to be jobs
    {"d": 3, "n": 9, "seeds": 2},
    {"d": 2, "m_star": list(range(1, 62)), "train": False, "seeds": 1},
]
LONG = {"d": 16, "n": 48, "seeds": 1, "engine": "gd-exact", "threshold": 0, "certify": False}
slow = pytest.mark.skipif("QSWEEP_SLOW" not in os.environ, reason="set QSWEEP_SLOW")


@pytest.fixture(scope="module")
def cluster():
    with running_cluster() as running:
        yield running


class Study:
    """A folder on the cluster, with room for stand-ins in front of Slurm's commands."""

    def __init__(self, cluster, folder):
        self.cluster, self.folder, self._log = cluster, folder, folder / "snakemake.log"
        self.env = cluster.with_stand_ins(folder / "bin")
        self._earlier = set(self.cluster.ask("squeue", "-h", "-a", "-t", "all", "-o", "%A"))

    @contextlib.contextmanager
    def running(self, config, *arguments, ok=True, target=TABLE, seconds=240, **options):
        checkout(self.folder, config)
        command, env = [*SNAKEMAKE, *target.split(), *PROFILE, *arguments], os.environ | self.env
        with self._log.open("w") as log:
            main = subprocess.Popen(
                command, cwd=self.folder, env=env, stdout=log, stderr=log, **options
            )
        self.main = main
        try:
            yield
            assert (main.wait(seconds) == 0) == ok, self.said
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
            assert self.main.poll() is None, self.said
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
        [{"d": 4, "seeds": 20}, {"d": 2, "m_star": 2, "precision": 0.1}],
        "my résultats/$(touch x); 'a' `b` \"%j",
    )
    folder = shutil.copytree(ROOT / "tests/data/init-1", tmp_path / "a $(touch y) 100%d top5%jobs")
    config = {"sweeps": sweeps, "jobs": {"minutes": 0.005}}
    (folder / "config/config.yaml").write_text(json.dumps(config))
    sweep(tmp_path / "local", sweeps)
    site = ["--default-resources", "mem_mb_per_cpu=150", "slurm_partition=tiny,unseen"]
    targets = [f"{output}/{name}" for name in ("phase_diagram.pdf", "summary.md")]
    arguments = [*targets, *PROFILE, *site, "--config", f"output={output}"]
    log = snakemake(folder, *arguments, env=cluster.env)
    asked = cluster.ask("squeue", "-ha", "-t", "all", "-p", "unseen", "-o", "%A")
    assert "MinMemoryCPU=1290M" in cluster.ask("scontrol", "-a", "show", "job", min(asked, key=int))
    assert log.count("has been submitted") == log.count("Starting job") + 2 > 3  # and two compile
    assert "Search, round 2: d = 2, m_star = 2: reached" in log
    assert (folder / output / "phase_diagram.pdf").exists()
    assert [path for path in tmp_path.rglob("*") if path.name in "xy"] == []
    assert_same_tables(folder / output, tmp_path / "local")


def test_the_second_releases_profile_from_python_with_plugins_and_heavy_reports(study):
    shutil.copytree(ROOT / "tests/data/init-2", study.folder, dirs_exist_ok=True)
    with (study.folder / "slurm/config.yaml").open("a") as profile:
        yaml.safe_dump(QUICK, profile)
    sweeps, own = HEAVY + every_kind.SWEEPS, {"plugins": PLUGIN, "record": every_kind.RECORD}
    code = (
        f"import qsweep; qsweep.run({ {'sweeps': sweeps} | own }, None, 'slurm', partition='short')"
    )
    run([sys.executable, "-c", code], study.folder, env=study.env)
    sweep(study.folder / "local", sweeps, **own)
    assert_same_tables(study.folder / "results", study.folder / "local")
    every_kind.assert_as_plain_loops(study.folder / "results")
    submitted = set(study.cluster.ask("squeue", "-h", "-t", "all", "-p", "short", "-o", "%k"))
    assert {"rule_aggregate", "rule_fit", "rule_figures"} < submitted
    assert set(study.jobs("%l")) == {"2:00"}


def test_only_the_jobs_that_use_a_gpu_ask_for_one(study, torch):
    """With no real card, that job ends with the reason, and is not tried again."""
    config = {"sweeps": {"d": [4, 256], "train": False, "seeds": 1}, "jobs": {"device": "cuda"}}
    elsewhere = "--set-resources", "train_on_gpu:slurm_partition=unseen"
    study.run(config, *elsewhere, ok=torch.cuda.is_available())
    shown = (" ".join(study.cluster.ask("scontrol", "-a", "show", "job", k)) for k in study.jobs())
    asked = zip(study.jobs("%P"), ("TresPerNode=gres" in text for text in shown), strict=True)
    assert sorted(asked) == [("test", False), ("unseen", True)]
    assert "COMPLETED" in study.jobs("%T")
    assert torch.cuda.is_available() or "device cuda" in study.said


def test_a_cancelled_or_preempted_job_asks_for_no_more_and_carries_on(study):
    # With checkpoints a minute apart, only the save on SIGTERM can keep this run's progress.
    config = {"sweeps": LONG | {"max_steps": 6e6}, "jobs": {"checkpoint_seconds": 60}}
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
    with study.running({"sweeps": sweeps, "jobs": {"max_memory_gb": 16}}, seconds=600):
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


def test_what_slurm_refuses_is_said_once(study):
    config = {"sweeps": TINY["sweeps"] | {"seeds": 8}, "jobs": {"minutes": 1e-6}}
    study.run(config, *on("tiny"), "constraint=absent", "--jobs=5", ok=False)
    assert study.said.count("over the limit of 100 in partition tiny; Slurm will decide") == 1
    assert study.said.count("Invalid feature") == study.said.count("\nError: ") == 1
    assert study.jobs() == []
    assert study.said.count("Starting job") == 5


@pytest.mark.parametrize(
    "number",
    [signal.SIGTERM, *(pytest.param(n, marks=slow) for n in (signal.SIGHUP, signal.SIGINT))],
)
def test_a_sweep_that_is_stopped_leaves_nothing_in_the_queue(study, number):
    def attached():
        signal.signal(number, signal.SIG_DFL)  # even if the tests run in the background

    (study.folder / "bin/deaf").touch()
    stand_in(study.folder / "bin", "scancel", "echo >> bin/tries; [ -e bin/deaf ] && exit 1")
    held = ["--default-resources", "slurm_extra='--hold'", "slurm_account=unlisted"]
    with study.running(TINY | {"jobs": {"minutes": 1e-6}}, *held, ok=False, preexec_fn=attached):
        wait_for(lambda: "reason: JobHeld" in study.said and len(study.jobs()) == 2, "the notice")
        study.main.send_signal(number)
        wait_for((study.folder / "bin/tries").exists, "scancel")
        study.main.send_signal(number)  # as a closing terminal does, or an impatient user
        wait_for(lambda: len((study.folder / "bin/tries").read_text()) > 1, "another try")
        (study.folder / "bin/deaf").unlink()
    assert study.jobs("%T,%a") == ["CANCELLED,unlisted"] * 2


@slow
@pytest.mark.parametrize(("seconds", "heavy"), [(30, False), (20, True)])
def test_every_file_arrives_late(study, seconds, heavy):
    sweeps = HEAVY if heavy else HEAVY[:1]
    sweep(study.folder / "results", [{"d": 3, "n": 9, "seeds": 1}])  # old tables must not do
    shutil.rmtree(study.folder / "results/store")
    with late_files(study.folder, seconds):
        study.run({"sweeps": sweeps}, "--retries=0", target="all", seconds=600)
    sweep(study.folder / "local", sweeps)
    assert_same_tables(study.folder / "results", study.folder / "local")
    assert len(table(study.folder / "results", "thresholds")) == (62 if heavy else 1)
    assert "Phase diagram: results/phase_diagram.pdf" in study.said


@slow
def test_a_secretive_site_whose_sbatch_falters(study):
    for program in ("squeue", "sinfo", "scontrol"):
        stand_in(study.folder / "bin", program, AS_A_USER)
    faults = """echo >> bin/tries; case $(wc -l < bin/tries) in
        1) echo Unexpected message received >&2; exit 1;;
        2) "$real" "$@" > /dev/null; echo Socket timed out >&2; exit 1;;
    esac"""
    stand_in(study.folder / "bin", "sbatch", faults)
    config = {"sweeps": TINY["sweeps"] | {"seeds": 3}, "jobs": {"minutes": 1e-6}}
    study.run(config, *on("short"), "--retries=0", seconds=400)
    assert study.jobs("%T,%l") == ["CANCELLED,5:00"] * 3 + ["COMPLETED,2:00"] * 3


@slow
def test_rules_of_a_users_own(study):
    """They run under a Snakemake on the node. This one fails at first."""
    rules = 'rule mine:\n    output: "mine"\n    shell: "mkdir tried || touch mine; test -e mine"\n'
    (study.folder / "Snakefile").write_text((ROOT / "Snakefile").read_text() + rules)
    study.run(TINY, target=f"mine {TABLE}")
    assert study.said.count("Slurm: rule mine failed, and is resubmitted") == 1


def test_a_changed_library_is_named(cluster, monkeypatch):
    monkeypatch.setenv("SLURM_CONF", cluster.env["SLURM_CONF"])  # the plugin asks at import
    from qsweep.workflow.slurm.executor import supervise

    workflow = SimpleNamespace(async_run=0, get_rule=0, is_local=0, workdir_init=0)
    workflow.scheduler = SimpleNamespace(_executor=None, keep_going=True)
    with pytest.raises(QsweepError, match=r"snakemake 9\..* has no \w+.keepgoing"):
        supervise(workflow, [], None)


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
