"""What jobs ask for, the reading of how they ended, and memory on one machine."""

import itertools
import re

import pytest
from studies import checkout, snakemake

from qsweep.cluster import endings, site
from qsweep.cluster.needs import Needs
from qsweep.machine import total_memory


def test_requests_grow_apart_and_stop_at_their_caps():
    needs = Needs("job 1", seconds=120, least_mb=1000, most_minutes=30, most_mb=4000)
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
    ("state", "own", "output", "kind"),
    [
        (endings.FORGOTTEN, "12:00 finished\n", "", "done"),
        (
            endings.FORGOTTEN,
            "12:00 started",
            "*** CANCELLED AT 12:01 DUE TO TIME LIMIT ***",
            "time",
        ),
        (endings.FORGOTTEN, "12:00 started", "", "lost"),
        ("FAILED", "12:00 started", "error: Detected 1 oom_kill event in StepId=7.batch", "memory"),
        ("FAILED", "12:00 failed: MemoryError: ", "MemoryError", "memory"),
        ("FAILED", "12:00 failed: stopped by a signal; all work", "Error: stopped", "lost"),
        ("FAILED", "12:00 failed: KeyError: 3", "", "error"),
        ("FAILED", "", "script: 2: exec: /env/bin/python: not found", "error"),
        ("FAILED", "", "", "lost"),
        ("NODE_FAIL", "12:00 started", "", "lost"),
    ],
)
def test_how_a_job_ended(state, own, output, kind):
    assert endings.ending(state, own, output).kind == kind


def test_slurms_words():
    assert list(map(site.to_minutes, ["00:02:00", "2-03:04:00", "UNLIMITED"])) == [2, 3064, 1e999]
    policy = "Job violates accounting/QOS policy (job submit limit, user's size and/or time limits)"
    assert endings.is_full(f"AssocMaxSubmitJobLimit {policy}", others=False)
    assert not endings.is_full(f"QOSMaxWallDurationPerJobLimit {policy}", others=True)
    assert [endings.is_full(policy, others) for others in (True, False)] == [True, False]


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


@pytest.mark.parametrize(("gigabytes", "at_once"), [(0.35, 1), (0.7, 2)])
def test_local_jobs_share_the_memory(tmp_path, gigabytes, at_once):
    jobs = {"max_memory_gb": gigabytes, "minutes": 1e-6}
    checkout(tmp_path, {"sweeps": {"d": 4, "train": False, "seeds": 2}, "jobs": jobs})
    log = snakemake(tmp_path, "results/runs.parquet", "--cores", "2")
    events = re.findall(r"(Starting) job|Rule: train", log)
    assert max(itertools.accumulate(1 if event else -1 for event in events)) == at_once
