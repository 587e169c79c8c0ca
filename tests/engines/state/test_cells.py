"""Runs that share their set-up give what they give alone."""

import tracemalloc
import warnings

import numpy as np
import pytest

import qsweep
from qsweep import Instance
from qsweep.engines.settings import Training
from qsweep.engines.state import cells
from qsweep.engines.state.cells import Cells
from qsweep.engines.training.trainer import Trainer

CASES = {
    "padded": ({"d": 5, "m_star": 2, "n": 19}, {}),
    "a basis of samples": ({"d": 14, "m_star": 1, "n": 40}, {"record": ["mse", "eigenvalues"]}),
    "by entry": ({"d": 6, "m_star": 3, "n": 90, "label_noise": 0.3}, {"weight_decay": 0.01}),
    "by entry, or not": ({"d": 9, "m_star": 2, "n": 52, "label_noise": 0.1}, {"engine": "flow"}),
    "goe": ({"d": 5, "m_star": 1, "n": 14, "sensing": "goe"}, {}),
    "covariance": ({"d": 5, "m_star": 1, "n": 14, "covariance_exponent": 1}, {"engine": "flow"}),
    "some diverge": ({"d": 5, "m_star": 1, "n": 15}, {"learning_rate": 0.06}),
    "starts": ({"d": 4, "m_star": 1, "n": 9, "starts": 2}, {}),
    "adam": ({"d": 5, "m_star": 1, "n": 15}, {"engine": "adam", "max_steps": 300}),
    "few units": ({"d": 64, "m_star": 1, "n": 200, "m": 1, "init": "gaussian"}, {"max_time": 1}),
}


def numbers(run):
    arrays = [run.student, run.curve, run.weights, *run._samples.values()]
    return [
        repr(run),
        run.learning_rate,
        *(array.tobytes() for array in arrays if array is not None),
    ]


@pytest.mark.parametrize("case", CASES)
def test_a_run_does_not_depend_on_its_neighbours(case, monkeypatch):
    monkeypatch.setattr(cells, "_CELL_BYTES", np.inf)
    model, training = CASES[case]
    instances = [Instance.draw(seed=seed, **model) for seed in range(8)]
    with warnings.catch_warnings(action="ignore"):
        together = qsweep.train_many(instances, **training)
        alone = [qsweep.train(instance, **training) for instance in instances]
    assert list(map(numbers, together)) == list(map(numbers, alone))
    if case == "some diverge":
        assert {"diverged", "recovered"} <= {run.outcome for run in together}


def test_seeds_whose_steps_take_different_forms_share_a_cell():
    """Repeated samples leave no basis, and too few distinct ones leave the Gram matrix singular."""
    rng, instances = np.random.default_rng(0), []
    for distinct in (125, 12, 125, 12, 125):
        inputs = np.resize(rng.standard_normal((distinct, 14)), (125, 14))
        teacher = np.outer(*[rng.standard_normal(14)] * 2)
        with warnings.catch_warnings(action="ignore"):
            instances += [Instance(inputs[:n], teacher) for n in (40, 125)]
    together = qsweep.train_many(instances)
    assert list(map(numbers, together)) == [numbers(qsweep.train(one)) for one in instances]


def train_seeds(series, seeds, sizes):
    for seed in seeds:
        for n in sizes:
            trainer = Trainer(Instance.draw(6, 1, n, seed), Training(), cells=series)
            while trainer.advance() is None:
                pass
    return trainer.task.workspace


def test_a_cell_is_set_up_once_and_its_memory_does_not_grow():
    series = Cells()
    first = train_seeds(series, range(20), [12, 60])
    tracemalloc.start()
    try:
        train_seeds(series, range(20, 30), [12, 60])
        before = tracemalloc.get_traced_memory()[0]
        assert train_seeds(series, range(30, 80), [12, 60]) is first
        grown = tracemalloc.get_traced_memory()[0] - before
    finally:
        tracemalloc.stop()
    assert grown < 300_000  # a workspace for each of these runs would take ten times as much


def test_large_runs_and_long_grids_keep_a_bounded_memory(monkeypatch):
    monkeypatch.setattr(cells, "_ALL_BYTES", 1e5)
    series, training = Cells(), Training()

    def workspace(d, n):
        return series.enter(Instance.draw(d, 1, n), training, d, on_tensors=False).workspace

    assert workspace(100, 300) is not workspace(100, 300)
    first = workspace(6, 10)
    assert workspace(6, 10) is first
    for n in range(11, 20):
        workspace(6, n)
    assert workspace(6, 10) is not first
