"""Sweeps under `jobs.device: cuda`, with CPU tensors in place of the cards."""

import sys
import threading

import numpy as np
import pandas as pd
import pytest
from studies import checkout, pending_jobs, snakemake, sweep, table

from qsweep import Instance, QsweepError
from qsweep.devices.device_selection import choose_device
from qsweep.model import sampling
from qsweep.model.model_settings import Ensemble
from qsweep.sweep import gpu_jobs
from qsweep.sweep.config import Config
from qsweep.sweep.gpu_jobs import DrawnAhead
from qsweep.sweep.jobs import checked_study

CUDA = {"device": "cuda"}
ERM = {"engine": "erm", "sensing": "centred", "weight_decay": 0.3, "m_star": "0.5d", "seeds": 2}


def test_only_large_work_of_some_engines_gets_a_card(tmp_path):
    sweeps = [
        ERM | {"d": [20, 1000], "n_over_d2": 0.3},
        {"d": 200, "n": 500, "seeds": 1, "certify": False},
        {"d": [16, 256], "train": False, "seeds": 1},
    ]
    packed = pending_jobs(tmp_path, sweeps, jobs=CUDA | {"threads": 3})
    places = {(spec.ensemble.d, bool(job.gpu_bytes)) for job in packed for spec, _ in job.parts}
    assert places == {(20, False), (1000, True), (200, False), (16, False), (256, True)}
    largest = max(packed, key=lambda job: job.gpu_bytes)
    assert largest.threads == 4 and largest.memory_bytes > 4 * 2.4e9 and largest.gpu_bytes > 3e9
    assert not any(job.gpu_bytes for job in pending_jobs(tmp_path, sweeps))


def test_the_plan_counts_the_card_and_refuses_what_cannot_fit(command, tmp_path):
    jobs = CUDA | {"max_memory_gb": 500, "max_gpu_memory_gb": 24}
    config = {"sweeps": ERM | {"d": 1000, "n_over_d2": 0.3}, "jobs": jobs}
    checkout(tmp_path, config)
    said = command("plan")
    assert "s of an H100, in 1 of the jobs" in said and "GPU memory:" in said
    config["sweeps"]["d"] = 2000
    with pytest.raises(QsweepError, match=r"of a GPU's memory, over .* 24.0 GB.*max_gpu_memory_gb"):
        checked_study(Config.parse(config))


@pytest.mark.parametrize("model", [{"label_noise": 1, "init": "spectral"}, {"sensing": "goe"}])
def test_a_seed_is_drawn_once_and_ahead(model, monkeypatch):
    pairs = [(seed, n) for seed in (0, 1, 5) for n in (4, 9)]
    expected = [Instance.draw(3, 2, n, seed, **model) for seed, n in pairs]
    draws, draw, ahead = [], sampling.draw_inputs, threading.Event()

    def noted(ensemble, seed, n):
        draws.append((seed, n))
        if seed == 1:
            ahead.set()
        return draw(ensemble, seed, n)

    monkeypatch.setattr(sampling, "draw_inputs", noted)
    source = DrawnAhead(Ensemble(d=3, m_star=2, **model), pairs, threads=1)
    for pair, own in zip(pairs, expected, strict=True):
        instance = source(*pair)
        assert ahead.wait(20)
        for name in ("inputs", "teacher", "noise", "weights"):
            assert np.array_equal(getattr(instance, name), getattr(own, name))
    assert draws == [(0, 9), (1, 9), (5, 9)]


def test_a_sweep_on_a_card_fills_the_same_shelves(tensors, tmp_path, monkeypatch):
    card, uploads = choose_device(tensors), []
    monkeypatch.setattr(card, "put", lambda a, put=card.put: uploads.append(a.shape) or put(a))
    monkeypatch.setattr(gpu_jobs, "visible", lambda: [card])
    monkeypatch.setattr("qsweep.sweep.costs.estimates.GPU_CERTIFICATE_MIN_N", 0)
    monkeypatch.setattr("qsweep.engines.solver_choice.is_large", lambda _, n: n > 10)
    sweeps = [ERM | {"d": 5, "n": [8, 12, 14]}, {"d": 6, "train": False, "seeds": 2}]
    assert sweep(tmp_path / "card", sweeps, jobs=CUDA) == sweep(tmp_path / "cpu", sweeps) == 6
    assert {(12, 5), (14, 5), (6, 6)} <= set(uploads) and (8, 5) not in uploads
    for name, columns in {"runs": ["n", "seed", "outcome", "mse"], "certificates": None}.items():
        one, other = (table(tmp_path / kind, name) for kind in ("card", "cpu"))
        columns = columns or list(one)
        pd.testing.assert_frame_equal(one[columns], other[columns], rtol=1e-4)
    assert pending_jobs(tmp_path / "card", sweeps) == []


def test_jobs_on_one_machine_take_different_cards(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_jobs, "visible", lambda: ["first", "second"])
    with gpu_jobs.reserve(tmp_path) as one:
        with gpu_jobs.reserve(tmp_path) as other, gpu_jobs.reserve(tmp_path) as third:
            assert (one, other, third) == ("first", "second", "first")
        with gpu_jobs.reserve(tmp_path) as later:
            assert later == "second"


@pytest.mark.slow
def test_a_missing_card_stops_a_sweep_before_any_work(tmp_path):
    checkout(tmp_path, {"sweeps": {"d": [4, 256], "train": False, "seeds": 1}, "jobs": CUDA})
    log = snakemake(tmp_path, "--cores", "1", ok=False, env={"CUDA_VISIBLE_DEVICES": ""})
    assert log.count("Error: device cuda") == 1 and "Traceback" not in log
    assert not list(tmp_path.glob("results/store/*/*"))


def test_a_cluster_needs_pytorch_where_jobs_are_submitted(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(QsweepError, match=r"qsweep\[gpu\]"):
        gpu_jobs.require_pytorch()
