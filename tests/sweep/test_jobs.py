from collections import Counter, namedtuple

from studies import pending_jobs

from qsweep.sweep.config import Jobs
from qsweep.workflow.job_resources import Placement


def test_a_million_runs_make_sizeable_jobs_that_cover_each_run_once(tmp_path):
    grid = {"d": [16, 32], "n": {"start": 41, "stop": 90}, "seeds": 10_000, "certify": False}
    packed = pending_jobs(tmp_path, grid)
    assert 100 <= len(packed) <= 500
    assert max(job.seconds for job in packed) < 1.1 * min(job.seconds for job in packed)
    runs = Counter(
        (spec.ensemble.d, seed, n)
        for job in packed
        for spec, grid in job.parts
        for seed, n in zip(*grid.pairs(), strict=True)
    )
    assert len(runs) == runs.total() == 10**6
    assert len(pending_jobs(tmp_path, grid, jobs={"minutes": 1e-6})) <= 5000


def test_long_exact_runs_spread_over_many_jobs(tmp_path):
    packed = pending_jobs(tmp_path, {"d": 32, "engine": "gd-exact"}, jobs={"minutes": 10})
    assert len(packed) > 500


Wildcards = namedtuple("Wildcards", "job")


def test_requests_follow_the_cost_and_grow_on_a_retry(tmp_path):
    settings = {"minutes": 1e-3, "threads": 4, "max_minutes": 30}
    grids = [{"d": 4, "n": 9, "seeds": 1}, {"d": 100, "m_star": 10, "n": 4000, "seeds": 1}]
    small, big = pending_jobs(tmp_path, [g | {"certify": False} for g in grids], jobs=settings)
    assert (small.threads, big.threads) == (1, 4)
    placement = Placement(Jobs(**settings), None, lambda named: [small, big][named.job])
    one, other = (placement.needs("train", Wildcards(k)) for k in (0, 1))
    assert one.megabytes < other.megabytes
    minutes = [placement.minutes(Wildcards(1), "train", attempt) for attempt in (1, 2, 9)]
    assert big.seconds / 60 < minutes[0] < minutes[1] < minutes[2] == 30
