"""What jobs ask for, the reading of how they ended, late files, and memory on one machine."""

from types import SimpleNamespace

import pytest
from studies import assert_same_tables, study_of, sweep

from qsweep._util import file_latency
from qsweep._util.cores_and_memory import total_memory
from qsweep._util.errors import QsweepError
from qsweep.store.shards import Store
from qsweep.sweep.aggregate import aggregate
from qsweep.workflow.slurm import job_endings, slurm_commands, state_codes
from qsweep.workflow.slurm.resource_needs import Amounts, Needs


def test_requests_grow_apart_and_stop_at_their_caps():
    needs = Needs("job 1", seconds=120, estimated_mb=1000, most_minutes=30, max_mb=4000)
    assert (needs.minutes, needs.megabytes) == (10, 2200)
    assert [(needs.more_time(), needs.minutes) for _ in "abc"] == [
        (True, 20),
        (True, 30),
        (False, 30),
    ]
    assert needs.megabytes == 2200
    grown = [(needs.more_memory(), needs.megabytes) for _ in "abc"]
    assert grown == [(True, 3300), (True, 4000), (False, 4000)]


@pytest.mark.parametrize(
    ("partitions", "request_"),
    [
        ([Amounts(100), Amounts(minutes=60)], (2200, 10)),
        ([Amounts(minutes=2), Amounts(minutes=60)], (2200, 10)),
        ([Amounts(1500), Amounts(minutes=2)], (2200, 2)),  # what one partition gives, not a blend
        ([Amounts(100, 5)], (2200, 5)),
        ([Amounts(0)], (0, 10)),
    ],
)
def test_a_request_suits_one_of_its_partitions(partitions, request_):
    needs = Needs("job 1", 120, 1000, most_minutes=30, max_mb=4000, partitions=partitions)
    assert (needs.megabytes, needs.minutes) == request_


@pytest.mark.parametrize(
    ("state", "own", "output", "kind", "sure"),
    [
        (state_codes.FORGOTTEN, "12:00 finished\n", "", "DONE", True),
        (
            state_codes.FORGOTTEN,
            "12:00 started",
            "*** CANCELLED DUE TO TIME LIMIT ***",
            "TIME",
            False,
        ),
        ("TIMEOUT", "12:00 saved, with 3 to go", "", "TIME", True),
        (state_codes.FORGOTTEN, "12:00 started", "", "LOST", False),
        ("FAILED", "12:00 started", "error: Detected 1 oom_kill event in", "MEMORY", True),
        ("FAILED", "12:00 failed: MemoryError: ", "MemoryError", "MEMORY", True),
        ("FAILED", "12:00 failed: stopped by a signal; all work", "Error: stopped", "LOST", True),
        ("FAILED", "12:00 failed: KeyError: 3", "", "ERROR", True),
        ("FAILED", "", "script: 2: exec: /env/bin/python: not found", "ERROR", False),
        ("FAILED", None, "Error in rule mine", "LOST", True),
        ("FAILED", "", "", "LOST", False),
        ("FAILED", "", None, "UNLAUNCHED", False),
        ("CANCELLED", "", None, "LOST", False),
        ("NODE_FAIL", "12:00 started", "", "LOST", False),
    ],
)
def test_how_a_job_ended(state, own, output, kind, sure):
    end = job_endings.ending(state, "JobLaunchFailure", own, output)
    assert (end.kind.name, end.sure) == (kind, sure)


def test_slurms_words():
    assert list(map(slurm_commands.to_minutes, ["00:02:00", "2-03:04:00", "UNLIMITED"])) == [
        2,
        3064,
        1e999,
    ]
    policy = "Job violates accounting/QOS policy (job submit limit, user's size and/or time limits)"
    kinds = [
        state_codes.QUEUE_FULL,
        state_codes.BAD_REQUEST,
        state_codes.TOO_LONG,
        state_codes.TOO_LARGE,
    ]
    for limit, meaning in {
        "AssocMaxSubmitJobLimit": [1, 0, 0, 0],
        "QOSMaxSubmitJobPerUserLimit": [1, 0, 0, 0],
        "MaxSubmitJobsPerAccount": [1, 0, 0, 0],
        "QOSMaxWallDurationPerJobLimit": [0, 1, 1, 0],
        "AssocMaxMemPerJob": [0, 1, 0, 1],
        "": [0, 0, 0, 0],
    }.items():
        assert [bool(kind.search(f"{limit} {policy}")) for kind in kinds] == meaning
    passing = "InvalidAccount InvalidQOS PartitionNodeLimit Constraints QOSMaxJobsPerUserLimit"
    assert not any(map(state_codes.OVER_A_LIMIT.search, passing.split()))


def test_tables_wait_for_late_shards_but_not_for_ever(tmp_path, monkeypatch):
    sweeps, output = {"d": 3, "train": False, "seeds": 2}, tmp_path / "late"
    sweep(tmp_path, sweeps)
    clock = []

    def sleep(seconds):
        clock.append(seconds)
        if sum(clock) == 50:
            (tmp_path / "store").rename(output / "store")

    fake = SimpleNamespace(monotonic=lambda: sum(clock), sleep=sleep)
    monkeypatch.setattr(file_latency, "time", fake)
    monkeypatch.setenv("QSWEEP_LATENCY_WAIT", "30")
    with pytest.raises(QsweepError, match=r"2 certificates of .* are missing"):
        aggregate(study_of(sweeps), Store(output), output)
    assert sum(clock) == 30
    aggregate(study_of(sweeps), Store(output), output)
    assert sum(clock) == 50
    assert_same_tables(output, tmp_path)


@pytest.mark.parametrize(
    ("groups", "limits"),
    [
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": 5000, "memory.max": 9000}),
        ("0::/outside/the/container", {"memory.max": 5000}),
        ("4:cpu:/x\n3:memory:/a", {"memory/a/memory.limit_in_bytes": 5000}),
    ],
)
def test_a_cgroups_limit_is_seen(tmp_path, groups, limits):
    named = {f"sys/fs/cgroup/{name}": limit for name, limit in limits.items()}
    for name, content in (named | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert total_memory(tmp_path) == 5000
