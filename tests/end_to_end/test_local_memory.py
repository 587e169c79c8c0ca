"""Snakemake's jobs on one machine stay within its memory together."""

import itertools
import re

import pytest
from studies import checkout, snakemake


@pytest.mark.parametrize(("gigabytes", "at_once"), [(0.35, 1), (0.7, 2)])
def test_local_jobs_share_the_memory(tmp_path, gigabytes, at_once):
    jobs = {"max_memory_gb": gigabytes, "minutes": 1e-6}
    checkout(tmp_path, {"sweeps": {"d": 4, "train": False, "seeds": 2}, "jobs": jobs})
    log = snakemake(tmp_path, "results/runs.parquet", "--cores", "2")
    events = re.findall(r"(Starting) job|Rule: train", log)
    assert max(itertools.accumulate(1 if event else -1 for event in events)) == at_once
