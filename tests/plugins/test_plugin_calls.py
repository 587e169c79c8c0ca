"""A piece does in a run what it does when it is called directly, and its failures are its own."""

import functools
import os
import sys
import textwrap
import threading
from pathlib import Path

import numpy as np
import pytest
from studies import sweep, table

import qsweep
from qsweep import Instance, QsweepError, define, train
from qsweep.engines.recording_settings import NOTHING
from qsweep.engines.settings import Training
from qsweep.engines.solvers.sgd.batches import Batches
from qsweep.engines.state.training_task import Task
from qsweep.plugins import slow_call_watchdog
from qsweep.plugins.source_bundle import Bundle

rank = np.linalg.matrix_rank


def online_samples(instance, steps):
    training = Training(engine="adam", online=True, batch_size=4000)
    batches = Batches(Task(instance, training, NOTHING))
    return np.concatenate([batches.take(step).sensing.inputs for step in range(steps)])


def basis_last(rng, n, d):
    return rng.standard_normal((n, 3)) @ rng.standard_normal((3, d))


def basis_first(rng, n, d):
    basis = np.eye(d)
    rng.shuffle(basis)
    return rng.standard_normal((n, 3)) @ basis[:3]


def row_by_row(rng, n, d):
    basis = rng.standard_normal((3, d))
    return np.stack([rng.standard_normal(3) @ basis for _ in range(n)])


@pytest.mark.parametrize("piece", [basis_last, basis_first, row_by_row])
def test_what_is_drawn_once_is_shared_by_every_sample_of_a_seed(piece):
    define.inputs(piece)
    few, many = (Instance.draw(12, 1, n, inputs=piece.__name__) for n in (200, 640))
    assert (rank(few.inputs), np.array_equal(few.inputs, many.inputs[:200])) == (3, True)
    unseen = np.linalg.svd(few.inputs)[2][3:]
    assert few.population_loss(few.teacher + unseen.T @ unseen) < 1e-12
    online = online_samples(few, steps=7)  # from two calls of the piece
    assert np.abs(online @ unseen.T).max() < 1e-10
    assert len(np.unique(np.vstack([online, many.inputs]), axis=0)) == len(online) + 640
    assert (
        rank(np.vstack([few.inputs, Instance.draw(12, 1, 9, 1, inputs=piece.__name__).inputs])) > 3
    )


def test_a_piece_that_seeds_a_generator_of_its_own_gives_fresh_online_samples():
    @define.inputs
    def seeding(rng, n, d):
        return np.random.default_rng(rng.integers(2**32)).standard_normal((n, d))

    online = online_samples(Instance.draw(12, 1, 20, inputs="seeding"), steps=7)
    assert len(np.unique(online, axis=0)) == len(online)


@pytest.mark.parametrize("closed_form", [False, True])
def test_rows_that_come_in_blocks_stay_whole(closed_form):
    class blocks:
        def draw(self, rng, n, d):
            masks = rng.standard_normal((-(-n // 128), 1, d))
            return (masks * np.cos(np.outer(range(128), range(d)))).reshape(-1, d)[:n]

        def measure(self, samples, matrix):
            return np.sum(samples @ matrix * samples, 1)

        def adjoint(self, samples, values):
            return (samples.T * values) @ samples

    if closed_form:
        blocks.population_loss = lambda self, difference: np.sum(difference**2)
    define.sensing(blocks)
    masks = Instance.draw(4, 1, 768, sensing="blocks").inputs[:, 0].reshape(6, 128)
    assert (np.ptp(masks, axis=1).max(), len(set(masks[:, 0]))) == (0, 6)


def test_an_observable_may_fill_one_array_again_and_again():
    buffer = np.zeros(4)

    @define.observable
    def diagonal(student, instance):
        buffer[:] = np.diag(student)
        return buffer

    along = train(Instance.draw(4, 1, 14), max_steps=10, record=["diagonal", "student"]).trajectory
    assert np.array([*along["diagonal"]]) == pytest.approx(
        np.array([*map(np.diag, along["student"])])
    )


def test_a_loss_may_write_its_slope_into_one_array():
    buffer = np.zeros(14)

    @define.loss
    def in_place(predictions, labels):
        return (predictions - labels) ** 2 / 2, np.subtract(predictions, labels, out=buffer)

    options = {"learning_rate": 0.003, "max_steps": 10, "record": "hessian"}
    run = train(Instance.draw(4, 1, 14), "gd-exact", loss="in_place", **options)
    assert run.trajectory["hessian"].iloc[-1] == pytest.approx([-1.443, -1.093, 0.017], abs=1e-3)


def test_defaults_arrive_as_they_were_written_and_given_lists_in_their_form():
    seen, usual = [], np.array([3.0, 1.0, 0.0])

    @define.teacher
    def given(rng, d, m_star, *, levels=(4.0, 2.0, 0.0), base=usual, steps=(1, 2)):
        seen.append((levels, base, steps))
        return np.eye(d)

    Instance.draw(3, 1, 5, teacher="given")
    assert (repr(seen[-1][::2]), seen[-1][1] is usual) == ("((4.0, 2.0, 0.0), (1, 2))", True)
    Instance.draw(3, 1, 5, teacher="given", levels=[1, 0], base=[2, 1], steps=[3, 4.5])
    assert repr(seen[-1]) == "((1.0, 0.0), array([2., 1.]), (3, 4.5))"


def test_a_named_partial_keeps_its_own_arguments():
    def flat(rng, d, m_star, *, level=1.0):
        return level * np.eye(d)

    define.teacher(functools.update_wrapper(functools.partial(flat, level=9.0), flat))
    assert Instance.draw(3, 1, 5, teacher="flat").teacher[0, 0] == 9
    assert Instance.draw(3, 1, 5, teacher="flat", level=2).teacher[0, 0] == 2


@pytest.mark.parametrize("kind", ["teacher", "inputs", "init"])
def test_randomness_that_no_seed_decides_is_refused(kind):
    unseeded = np.random.default_rng(0)
    piece = {
        "teacher": lambda rng, d, m_star: np.diag(unseeded.random(d)),
        "inputs": lambda rng, n, d: unseeded.random((n, d)),
        "init": lambda rng, instance, m: unseeded.random((m, instance.d)),
    }[kind]
    piece.__name__ = "unseeded"
    getattr(define, kind)(piece)
    with pytest.raises(QsweepError, match=rf"the {kind} unseeded gives another result each time"):
        Instance.draw(3, 1, 5, **{kind: "unseeded"})


def test_a_loss_in_float32_is_told_about_its_precision():
    @define.loss
    def single(predictions, labels):
        residuals = predictions.astype(np.float32) - labels.astype(np.float32)
        return residuals**2 / 2, residuals

    with pytest.raises(QsweepError, match="computes in float32, whose precision"):
        train(Instance.draw(4, 1, 14), loss="single")


@pytest.mark.parametrize("engine", ["gd", "flow", "erm", "sgd"])
def test_a_slope_that_turns_nan_names_its_loss(engine):
    @define.loss
    def holed(predictions, labels):
        residuals = predictions - labels
        near = np.abs(residuals).max() < 0.02
        return residuals**2 / 2, residuals + (np.nan if near else 0)

    with pytest.raises(QsweepError, match=r"calls.py, line \d+: the loss holed has a slope of NaN"):
        train(Instance.draw(3, 3, 30), engine, loss="holed", threshold=1e-9)


@pytest.fixture
def plugin(tmp_path, monkeypatch):
    """Writes an estimator that does this at n = 5."""
    monkeypatch.chdir(tmp_path)

    def write(statement):
        text = f"""
        import os, sys, numpy as np, qsweep

        @qsweep.define.estimator
        def mine(instance):
            if instance.n == 5:
                {statement}
            return np.eye(instance.d)
        """
        Path("pieces.py").write_text(textwrap.dedent(text))

    return write


GRID = {"d": 2, "n": [4, 5], "seeds": 1, "engine": "mine", "certify": False}


def test_a_piece_that_exits_fails_only_its_run(plugin):
    plugin("sys.exit()")
    sweep(Path("results"), GRID, plugins="pieces.py")
    (error,) = table("results")["error"].dropna()
    assert "pieces.py, line 7: the estimator mine raised SystemExit" in error


@pytest.mark.slow
def test_one_that_ends_the_process_never_gives_an_older_studys_tables(plugin):
    sweep(Path("results"), {"d": 2, "n": 4, "seeds": 1})
    plugin(f"os.getpid() == {os.getpid()} or os._exit(0)")
    with pytest.raises(QsweepError, match="the estimator mine ended Snakemake's process"):
        qsweep.run({"sweeps": GRID, "plugins": "pieces.py"}, progress=False)


def test_one_that_hangs_is_named_for_as_long_as_it_does(plugin, monkeypatch, caplog):
    said = threading.Semaphore(0)
    monkeypatch.setattr(slow_call_watchdog, "PERIOD", 0.01)
    monkeypatch.setattr(slow_call_watchdog.log, "filters", [lambda record: said.release() or True])
    monkeypatch.setattr(sys, "said", said, raising=False)
    plugin("[sys.said.acquire(timeout=60) for _ in range(3)]")
    Bundle.read(["pieces.py"])
    with slow_call_watchdog.naming_slow_calls():
        train(Instance.draw(2, 1, 5), "mine")
    assert caplog.text.count("your mine has not returned") >= 2
    assert "pieces.py, line 7" in caplog.text
