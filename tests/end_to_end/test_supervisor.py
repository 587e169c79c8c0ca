"""The supervisor on a real Slurm, under the policies and the faults of real sites.

Jobs are lines of shell, and no Snakemake runs. Where patience is not what is tested, it is endless.
"""

import math
import shlex
import uuid

import pytest
from slurm_cluster import AS_A_USER, running_cluster, stand_in, wait_for

from qsweep.workflow.slurm import slurm_commands
from qsweep.workflow.slurm.resource_needs import Amounts, Needs
from qsweep.workflow.slurm.supervisor import Supervisor, Timing

POLICY = "Job violates accounting/QOS policy (job submit limit, user's size and/or time limits)"


@pytest.fixture(scope="module")
def cluster():
    with running_cluster() as running:
        yield running


class Trial:
    """A job that does for its retries what Snakemake would."""

    def __init__(self, sweep, script, partitions, options, estimated_mb):
        self.sweep, self.script, self.partitions, self.options = sweep, script, partitions, options
        self.name = f"job {len(sweep.trials) + 1}"
        self.comment, self.retries_left, self.end = self.name.replace(" ", "_"), 10, None
        self.log, self.output = (sweep.folder / f"{self.comment}.{k}" for k in ("log", "out"))
        self.needs = Needs(self.name, 20, estimated_mb, most_minutes=60, max_mb=math.inf)

    def request(self):
        return Amounts(self.needs.megabytes, self.needs.minutes, 1)

    def command(self):
        words = ["sbatch", "--parsable", "-J", self.sweep.name, "--comment", self.comment]
        words += ["-o", slurm_commands.as_pattern(self.output), "-D", str(self.sweep.folder)]
        words += ["-p", self.partitions, f"--mem={self.needs.megabytes}", f"-t{self.needs.minutes}"]
        return f"{shlex.join(words)} {self.options}", f"#!/bin/sh\n{self.script}\n"

    def accepted(self, number):
        self.number = number

    def succeed(self):
        self.end = "done"

    def retry(self, counted):
        self.retries_left -= counted
        self.sweep.supervisor.add(self)

    def fail(self, halt=False):
        self.end = "halted" if halt else "failed"


class Sweep:
    def __init__(self, cluster, folder, caplog):
        self.cluster, self.folder, self._caplog = cluster, folder, caplog
        self.name, self.trials, self.crashes, self.supervisor = uuid.uuid4().hex, [], [], None
        self.timing = {"pause": 0.1, "latency": math.inf, "patience": math.inf}
        self.stand_in("squeue", "")

    def stand_in(self, program, lines):
        counting = (
            f"echo >> {self.folder}/{program}.calls; n=$(wc -l < {self.folder}/{program}.calls)"
        )
        stand_in(self.folder / "bin", program, f"{counting}\n{lines}")

    def calls(self, program):
        path = self.folder / f"{program}.calls"
        return len(path.read_text()) if path.exists() else 0

    def refuse(self, words, when="true", first=":"):
        """Make sbatch say this, when a test of the shell holds. $n counts its calls."""
        said = shlex.quote(f"sbatch: error: {words}")
        self.stand_in("sbatch", f"if {when}; then {first}; echo {said} >&2; exit 1; fi")

    def rewrite_queue(self, expression):
        self.stand_in("squeue", f'"$real" "$@" | sed -E {shlex.quote(expression)}; exit')

    def add(self, script="true", partitions="test", options="", estimated_mb=300):
        if self.supervisor is None:
            self.supervisor = Supervisor(self.name, Timing(**self.timing), self.crashes.append)
            self.supervisor.start()
        self.trials.append(Trial(self, script, partitions, options, estimated_mb))
        self.supervisor.add(self.trials[-1])
        return self.trials[-1]

    def add_lasting(self, **options):
        """A job that runs until `release`."""
        return self.add("until [ -e released ]; do sleep 0.1; done", **options)

    def release(self):
        (self.folder / "released").touch()

    def looks(self, count=4):
        enough = self.calls("squeue") + count
        wait_for(lambda: self.calls("squeue") >= enough, "looks at the queue")

    def hears(self, words):
        wait_for(lambda: words in self.said, words)
        self.looks()
        assert self.said.count(words) == 1

    def ends(self):
        wait_for(lambda: self.crashes or all(own.end for own in self.trials), "the jobs", 120)
        self.supervisor.close()
        assert not self.crashes
        return [own.end for own in self.trials]

    def jobs(self, layout="%T"):
        return self.cluster.ask("squeue", "-haSi", "-tall", "-n", self.name, "-o", layout)

    @property
    def said(self):
        return "\n".join(self._caplog.messages)


@pytest.fixture
def sweep(cluster, tmp_path, monkeypatch, caplog):
    for name, value in cluster.with_stand_ins(tmp_path / "bin").items():
        monkeypatch.setenv(name, value)
    sweep = Sweep(cluster, tmp_path, caplog)
    yield sweep
    if sweep.supervisor:
        sweep.supervisor.close()
    assert not {"PENDING", "RUNNING"} & set(sweep.jobs())


def test_requests_suit_some_partition_and_the_nodes_usable_memory(sweep):
    for partitions in ["short", "small", "tiny,test", "short,test", "unseen"]:
        sweep.add(partitions=partitions, estimated_mb=1000)
    sweep.add(estimated_mb=11800)  # the nodes have 16,000 MB, and keep 2,000 for themselves
    assert sweep.ends() == ["done"] * 6
    assert [own.request()[:2] for own in sweep.trials] == [
        *[(2200, 2), (1400, 5), (2200, 5), (2200, 5), (2200, 5)],
        (12960, 5),
    ]
    assert sweep.jobs().count("COMPLETED") == 6
    assert sweep.said.count("jobs ask for less") == 1


def test_a_reason_may_be_that_of_one_partition(sweep):
    sweep.timing["patience"] = 0
    sweep.add_lasting(options="--exclusive -N2")
    wait_for(lambda: sweep.jobs() == ["RUNNING"], "busy nodes")
    sweep.add(partitions="test,wide")
    sweep.add(partitions="test,short")
    for reason in ["PartitionNodeLimit", "PartitionTimeLimit"]:
        sweep.rewrite_queue(rf"s/PENDING\|[^|]*/PENDING|{reason}/")  # Slurm's own come and go
        wait_for(lambda reason=reason: reason in sweep.said, reason)
        sweep.looks()
    sweep.release()
    assert (sweep.ends(), sweep.jobs()) == (["done"] * 3, ["COMPLETED"] * 3)


def test_reasons_and_states_are_shown_and_waited_out(sweep):
    sweep.rewrite_queue(r"s/RUNNING\|[^|]*/PENDING|Priority/")
    sweep.add_lasting()
    wait_for(lambda: sweep.jobs() == ["RUNNING"], "the job")
    sweep.looks()
    assert sweep.said == ""
    reasons = ["InvalidAccount", "user env retrieval failed requeued held", "MaxMemPerLimit"]
    for reason in reasons:
        sweep.rewrite_queue(rf"s/RUNNING\|[^|]*/PENDING|{reason}/")
        sweep.hears(f"waiting for this reason: {reason}")
    for state in ["REVOKED", "SPECIAL_EXIT", "NEW_IN_2030"]:
        sweep.rewrite_queue(f"s/RUNNING/{state}/")
        sweep.hears(state)
    sweep.stand_in("squeue", "echo 'squeue: error: Socket timed out' >&2; exit 1")
    sweep.hears("still trying: Socket timed out")
    sweep.rewrite_queue("d")
    sweep.looks()
    once = sweep.calls("squeue") + 3
    sweep.stand_in(
        "squeue", f'[ $n = {once} ] && {{ "$real" "$@" | sed s/RUNNING/PREEMPTED/; exit; }}'
    )
    sweep.looks(6)
    sweep.release()
    assert (sweep.ends(), sweep.jobs()) == (["done"], ["COMPLETED"])


def test_a_federation_tells_the_end_by_a_sibling_or_not_at_all(sweep):
    sweep.rewrite_queue(r"/job_1/{p; s/\|[A-Z]+\|/|REVOKED|/}; /job_2/s/\|[A-Z]+\|/|REVOKED|/")
    sweep.add()
    sweep.add("echo 12:00 finished > job_2.log")
    assert (sweep.ends(), len(sweep.jobs())) == (["done"] * 2, 2)


def test_where_partitions_are_private_slurm_tells_the_limits(sweep):
    sweep.timing["patience"] = 0
    for program in ("squeue", "sinfo", "scontrol"):
        sweep.stand_in(program, AS_A_USER)
    assert slurm_commands.Partitions.read().limits == {}
    # Until the scheduler has seen a job, Slurm gives a vaguer reason.
    sweep.stand_in("squeue", f"({AS_A_USER}) | sed s/PartitionConfig/None/; exit")
    sweep.add(partitions="unseen")
    first = sweep.add(partitions="short")
    wait_for(lambda: first.end, "a shorter job")
    sweep.add(partitions="short")
    assert sweep.ends() == ["done"] * 3
    assert sweep.jobs("%T,%l") == ["COMPLETED,5:00", "CANCELLED,5:00", *["COMPLETED,2:00"] * 2]
    assert first.retries_left == 10


def test_jobs_that_pend_over_one_limit_come_down_together(sweep):
    sweep.timing["patience"] = 0
    sweep.stand_in("scontrol", "exit 1")
    sweep.rewrite_queue("d")
    for _ in range(3):
        sweep.add(partitions="short")
    wait_for(lambda: sweep.jobs("%r") == ["PartitionTimeLimit"] * 3, "Slurm's objection")
    sweep.stand_in("squeue", "")
    assert sweep.ends() == ["done"] * 3
    assert sweep.jobs("%T,%l") == ["CANCELLED,5:00"] * 3 + ["COMPLETED,2:00"] * 3


def test_slurm_overrules_what_we_read(sweep):
    sweep.stand_in("sinfo", "echo test 64 2; exit")
    trial = sweep.add()
    sweep.supervisor.forewarn(trial)
    assert sweep.ends() == ["done"]
    assert "job 1 asks for 1,290 MB, over the limit of 64 in partition test" in sweep.said


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"partitions": "absent"}, "names the partition 'absent', and Slurm lists test, short"),
        ({"options": "-C absent"}, "sbatch refused a job: Batch job submission failed: Invalid"),
        ({"options": "--absent"}, "unrecognized option"),
        ({"estimated_mb": 15000}, "is not available; job 1 asks for 16,000 MB, 5 min and 1 core"),
        ({"partitions": "tiny"}, "1,290 MB, over the limit of 100 in partition tiny"),
        ({"partitions": "tiny,small", "estimated_mb": 2000}, "will never start our jobs"),
    ],
)
def test_what_is_certain_ends_the_sweep_with_one_error(sweep, options, said):
    sweep.add(**options)
    sweep.add(**options)
    assert "done" not in sweep.ends()
    (error,) = [line for line in sweep.said.splitlines() if line.startswith("Error: ")]
    assert said in error


@pytest.mark.parametrize(
    ("words", "when"),
    [
        ("Unexpected message received", "[ $n -le 3 ]"),
        ("Invalid account or account/partition combination specified", "[ $n = 1 -o $n = 3 ]"),
        ("Invalid account or account/partition combination specified", "[ $n -gt 1 -a $n -lt 8 ]"),
        (POLICY, "[ $n -le 3 ]"),
    ],
)
def test_a_passing_refusal_is_waited_out(sweep, words, when):
    sweep.refuse(words, when)
    sweep.add()
    sweep.add()
    assert (sweep.ends(), sweep.jobs()) == (["done"] * 2, ["COMPLETED"] * 2)
    assert sweep.said.count(words) == 1


def test_only_a_full_queue_outlasts_our_patience(sweep):
    sweep.timing["patience"] = 0
    sweep.refuse(f"QOSMaxSubmitJobPerUserLimit {POLICY}")
    trial = sweep.add()
    wait_for(lambda: sweep.calls("sbatch") > 5, "tries")
    assert (trial.end, sweep.said.count("QOSMaxSubmit")) == (None, 1)
    sweep.refuse("Say please")
    assert sweep.ends() == ["halted"]
    assert "Error: sbatch refused a job: Say please" in sweep.said


def test_a_time_limit_that_only_sbatch_knows(sweep):
    sweep.refuse(f"QOSMaxWallDurationPerJobLimit {POLICY}", 'echo "$@" | grep -q " -t[3-9]"')
    sweep.add()
    sweep.add()
    assert (sweep.ends(), sweep.jobs("%l"), sweep.calls("sbatch")) == (
        ["done"] * 2,
        ["2:00"] * 2,
        3,
    )


def test_a_job_that_was_taken_unheard_is_not_submitted_again(sweep):
    sweep.refuse("Socket timed out on send/recv operation", first='"$real" "$@"')
    sweep.add()
    sweep.add()
    assert (sweep.ends(), sweep.jobs()) == (["done"] * 2, ["COMPLETED"] * 2)


def test_duplicates_go_at_once_and_all_else_at_the_end(sweep, monkeypatch):
    monkeypatch.setenv("SCANCEL_STATE", "SUSPENDED")
    trial = sweep.add(options="--hold")
    sweep.hears("JobHeld")
    slurm_commands.submit(*trial.command())  # as if a submission had been under way all this time
    wait_for(lambda: sweep.jobs() == ["PENDING", "CANCELLED"], "the duplicate to go")
    sweep.stand_in("scancel", "[ $n -le 2 ] && exit 1")
    sweep.supervisor.close()
    assert sweep.jobs() == ["CANCELLED"] * 2


def test_a_fault_of_ours_leaves_nothing_either(sweep):
    sweep.add(options="--hold")
    sweep.hears("JobHeld")
    sweep.supervisor.add(None)
    sweep.supervisor.join()
    assert (len(sweep.crashes), sweep.jobs()) == (1, ["CANCELLED"])


@pytest.mark.parametrize(
    "reason",
    [
        "Job's QOS not permitted to use this partition (test allows high not normal)",
        "Job's account not permitted to use this partition (test denies ours)",
        "uid 1000 not in group permitted to use this partition (test). groups allowed: lab",
    ],
)
def test_a_partition_that_refuses_us_in_a_sentence_ends_the_sweep(sweep, reason):
    sweep.timing["patience"] = 0
    sweep.rewrite_queue(rf"s/JobHeld\w+/{reason}/")
    sweep.add(options="--hold")
    assert sweep.ends() == ["halted"]
    assert f"will never start our jobs ({reason})" in sweep.said


@pytest.mark.parametrize("sight", ["PENDING|Priority", "PENDING|New in 2030", "NEW_IN_2030|None"])
def test_no_wait_goes_on_in_silence(sweep, sight):
    sweep.timing["reminder"] = 0.1
    sweep.rewrite_queue(rf"s/PENDING\|JobHeld\w+/{sight}/")
    sweep.add(options="--hold")
    state, reason = sight.split("|")
    wait_for(lambda: sweep.said.count(f"min, and is {state} ({reason}); see") >= 3, "reminders")


@pytest.mark.parametrize(
    "held",
    [
        None,
        "PENDING|launch failed requeued held",
        "REQUEUE_HOLD|launch failure limit exceeded requeued held",
    ],
)
def test_a_job_that_cannot_be_launched_says_so_once(sweep, held):
    sweep.timing |= {"latency": 0, "patience": 0}
    sweep.rewrite_queue(rf"s/PENDING\|JobHeld\w+/{held}/")
    for _ in range(2):
        sweep.add(options="--hold" if held else "-o /absent/out")
    assert sweep.ends() == ["failed"] * 2
    assert sweep.jobs() == ["CANCELLED" if held else "FAILED"] * 6
    assert sweep.said.count("could not be launched") == sweep.said.count("Error: ") == 1


def test_a_late_log_is_waited_for(sweep):
    trial = sweep.add("exit 1")
    wait_for(lambda: sweep.jobs() == ["FAILED"], "the job")
    sweep.looks()
    trial.log.with_suffix(".new").write_text("12:00 failed: KeyError: 3\n")
    trial.log.with_suffix(".new").rename(trial.log)
    assert (sweep.ends(), sweep.jobs()) == (["failed"], ["FAILED"])
    assert "Error: job 1 failed: KeyError: 3" in sweep.said


def test_no_folders_name_is_taken_for_a_pattern(sweep):
    paths = [sweep.folder / name / "out" for name in ["top5%jobs", "a%%b%5j%", "back\\sl%jash"]]
    for path in paths:
        path.parent.mkdir()
        sweep.add(options=shlex.join(["-o", slurm_commands.as_pattern(path)]))
    assert sweep.ends() == ["done"] * 3
    assert all(path.exists() for path in paths)
