"""Incremental sweeps, checkpoints and faults, without Snakemake."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from studies import (
    assert_same_tables,
    contents,
    pending_jobs,
    poison_checkpoint,
    study_of,
    sweep,
    table,
)

import qsweep
from qsweep import QsweepError
from qsweep.engines.settings import ENGINES
from qsweep.model.model_settings import FILE_KEYS, MODEL_NAMES
from qsweep.store import provenance, schemas
from qsweep.store.merging import merge
from qsweep.store.shards import Store
from qsweep.sweep import aggregate, file_locks, jobs
from qsweep.sweep.worker import Worker

SMALL = {"d": 4, "n": [6, 12], "seeds": 3}
# One run of about a second, which only a checkpoint can split.
LONG = {"d": 8, "n": 24, "seeds": 1, "engine": "gd-exact", "threshold": 0, "max_steps": 6e6}
OFTEN = {"jobs": {"checkpoint_seconds": 0.05}}


@pytest.mark.parametrize(
    ("more", "new"),
    [({"seeds": 5}, 4), ({"n": [6, 9, 12]}, 3), ({"d": [4, 5]}, 6), ({"m_star": [1, 2]}, 6)],
)
def test_growing_a_grid_computes_only_the_new_runs(tmp_path, more, new):
    assert sweep(tmp_path / "a", SMALL) == 6
    assert sweep(tmp_path / "a", SMALL | more) == new
    assert sweep(tmp_path / "b", SMALL | more) == 6 + new
    assert_same_tables(tmp_path / "a", tmp_path / "b")
    assert sweep(tmp_path / "a", SMALL) == 0
    assert sorted(zip(table(tmp_path / "a")["seed"], table(tmp_path / "a")["n"], strict=True)) == [
        (seed, n) for seed in range(3) for n in (6, 12)
    ]


CHANGES = {
    "teacher_norm": "frobenius",
    "teacher": "orthonormal", "teacher_scale": 2, "spectrum": [2], "spectrum_exponent": 1,
    "inputs": "sphere", "label_noise": 0.1, "m": 2, "init": "gaussian", "init_scale": 0.1,
    "engine": "flow", "learning_rate": 0.002, "threshold": 1e-4, "max_steps": 1000,
    "weight_decay": 0.1, "sensing": "centred", "starts": 2, "max_time": 5,
    "covariance_exponent": 1, "batch_size": 2, "online": True, "momentum": 0.5,
    "teacher_file": "teacher.npy", "inputs_file": "inputs.npy", "init_overlap": 0.5,
    "loss": "amplitude", "loss_offset": 1, "constraint": "sphere", "temperature": 0.1,
}  # fmt: skip
NEEDS = {
    "init_overlap": {"init": "warm", "init_overlap": 0.1},
    "loss_offset": {"loss": "normalised"},
    **{name: {"max_steps": 999} for name in ("loss", "constraint")},
    **{name: {"engine": "sgd", "max_steps": 999} for name in ENGINES["sgd"].takes},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", [field.name for field in schemas.SETTINGS[2:]])
def test_a_changed_setting_never_serves_old_runs_and_changing_back_finds_them(
    tmp_path, monkeypatch, name
):
    monkeypatch.chdir(tmp_path)
    np.save("teacher.npy", np.diag([1, 0, 0, 0]))
    np.save("inputs.npy", np.random.default_rng(0).normal(size=(30, 4)))
    base = SMALL | NEEDS.get(name, {})
    sweep(tmp_path, base)
    before = table(tmp_path)
    assert sweep(tmp_path, base | {name: CHANGES[name]}) == 6
    after = table(tmp_path)
    assert not after[name].equals(before[name])
    assert not after["population_loss"].equals(before["population_loss"])
    assert sweep(tmp_path, base) == 0
    pd.testing.assert_frame_equal(table(tmp_path), before)


def test_rows_equal_the_python_interface_however_they_are_packed(tmp_path, monkeypatch):
    grid = {"d": 5, "m_star": 2, "n": [9, 12, 20], "seeds": [0, 3, 2**62]}
    sweep(tmp_path / "one", grid)
    monkeypatch.setattr(aggregate, "WINDOW_ROWS", 4)
    sweep(tmp_path / "many", grid, jobs={"minutes": 1e-5})
    assert len(list((tmp_path / "many").glob("store/runs/*/*"))) > 4
    assert_same_tables(tmp_path / "one", tmp_path / "many")
    curves = table(tmp_path / "one", "curves")
    for row in table(tmp_path / "one").itertuples():
        instance = qsweep.Instance.draw(5, 2, row.n, row.seed)
        run = qsweep.train(instance)
        assert (row.outcome, row.final_time, row.train_loss) == (
            run.outcome,
            run.final_time,
            run.train_loss,
        )
        assert np.isnan(row.time) == (run.time is None)
        assert row.unique == qsweep.certify(instance).unique
        assert np.array_equal(row.final_spectrum, run.spectrum)
        own = curves[(curves["n"] == row.n) & (curves["seed"] == row.seed)]
        assert np.array_equal(own[schemas.CURVE_VALUES], run.curve)


def test_an_automatic_rate_is_recorded_for_each_run(tmp_path):
    assert sweep(tmp_path, SMALL | {"learning_rate": ["auto", 0.003]}) == 12
    runs, curves = table(tmp_path), table(tmp_path, "curves")
    instances = [qsweep.Instance.draw(4, 1, row.n, row.seed) for row in runs[:6].itertuples()]
    chosen = [run.learning_rate for run in qsweep.train_many(instances, learning_rate="auto")]
    assert runs["learning_rate"].tolist() == [*chosen, *[0.003] * 6]
    assert len(set(chosen)) > 3
    by_run = curves.groupby(["group", "seed", "n"], sort=False)["learning_rate"]
    assert by_run.min().tolist() == by_run.max().tolist() == runs["learning_rate"].tolist()


def test_certificates_alone_and_none_at_all(tmp_path):
    grids = [
        {"d": 6, "train": False, "seeds": 4},
        SMALL | {"certify": False},
        SMALL | {"label_noise": 1},
    ]
    assert sweep(tmp_path, grids) == 12
    assert table(tmp_path, "certificates")["d"].tolist() == [6] * 4
    assert table(tmp_path)["unique"].isna().all()


def test_tables_describe_themselves(tmp_path):
    sweep(tmp_path, SMALL)
    for path in [*tmp_path.glob("*.parquet"), *tmp_path.glob("store/*/*/*.parquet")]:
        about = json.loads(pq.read_schema(path).metadata[b"qsweep"])
        assert about["format_version"] == 3
        assert about["packages"]["numpy"] == np.__version__
        assert '"m_star": 1' in json.dumps(about["settings"])


def interrupt(output):
    """Start the LONG run and send this process SIGTERM once it has a checkpoint."""

    def watch():
        while not list(output.glob("store/checkpoints/*/*.state")):
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGTERM)

    (job,) = pending_jobs(output, LONG, **OFTEN)
    threading.Thread(target=watch, daemon=True).start()
    with pytest.raises(QsweepError, match="saved"):
        Worker(output, job).run()
    return next(output.glob("store/checkpoints/*/*.state"))


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    output = tmp_path_factory.mktemp("undisturbed")
    sweep(output, LONG)
    return output


def test_a_run_stopped_by_sigterm_resumes_bit_for_bit(tmp_path, undisturbed, caplog):
    caplog.set_level("INFO", "qsweep")
    checkpoint = interrupt(tmp_path)
    poison_checkpoint(tmp_path, LONG)
    sweep(tmp_path, LONG, **OFTEN)
    assert "resuming seed 0" in caplog.text
    assert "seed 0 is at n = 24, t = " in caplog.text
    assert not checkpoint.exists()
    assert_same_tables(tmp_path, undisturbed, ["runs"])
    curves = table(tmp_path, "curves")
    assert curves["train_loss"][0] == -1
    pd.testing.assert_frame_equal(curves[1:], table(undisturbed, "curves")[1:], check_exact=True)


def test_a_damaged_checkpoint_is_set_aside(tmp_path, undisturbed, caplog):
    checkpoint = interrupt(tmp_path)
    checkpoint.write_bytes(checkpoint.read_bytes()[:-100])
    sweep(tmp_path, LONG)
    assert f"{checkpoint} is damaged" in caplog.text
    assert_same_tables(tmp_path, undisturbed)


@pytest.mark.slow
def test_two_workers_on_one_job(tmp_path, undisturbed):
    jobs.write_plan(tmp_path / "plan.zip", pending_jobs(tmp_path, LONG, **OFTEN))
    command = [
        sys.executable,
        "-m",
        "qsweep",
        "stage",
        "--log",
        "log",
        "train",
        ".",
        "plan.zip",
        "1",
        "1",
    ]
    workers = [subprocess.Popen(command, cwd=tmp_path) for _ in range(2)]
    assert [worker.wait(300) for worker in workers] == [0, 0]
    assert sweep(tmp_path, LONG) == 0
    assert_same_tables(tmp_path, undisturbed)


@pytest.mark.parametrize(
    "damage",
    [lambda b: b[: len(b) // 2], lambda b: b"", lambda b: b[:500] + bytes([b[500] ^ 1]) + b[501:]],
    ids=["truncated", "empty", "one bit"],
)
def test_a_damaged_shard_is_named_set_aside_and_recomputed(tmp_path, damage, caplog):
    grid = SMALL | {"m_star": [1, 2]}
    sweep(tmp_path, grid)
    before, shard = table(tmp_path), next(tmp_path.glob("store/runs/*/*.parquet"))
    shard.write_bytes(damaged := damage(shard.read_bytes()))
    assert sweep(tmp_path, grid) == 6
    assert f"{shard} is damaged" in caplog.text
    assert [path.read_bytes() for path in tmp_path.glob("store/damaged/*")] == [damaged]
    pd.testing.assert_frame_equal(table(tmp_path), before)


def test_a_damaged_format_marker_is_replaced(tmp_path):
    sweep(tmp_path, SMALL)
    (tmp_path / "store/format.json").write_text('{"form')
    assert sweep(tmp_path, SMALL | {"seeds": 4}) == 2
    assert json.loads((tmp_path / "store/format.json").read_text()) == {"format_version": 3}


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
@pytest.mark.parametrize("grid", [SMALL, SMALL | {"seeds": 4}], ids=["tables", "store"])
def test_a_failed_write_is_a_clear_error_and_harms_nothing(tmp_path, monkeypatch, code, grid):
    def fail(_):
        raise OSError(code, os.strerror(code))

    sweep(tmp_path, SMALL)
    before = contents(tmp_path)
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(QsweepError, match=f"cannot write .*{os.strerror(code)}"):
        sweep(tmp_path, grid)
    assert contents(tmp_path) == before


def test_missing_runs_are_not_passed_over(tmp_path):
    sweep(tmp_path, SMALL)
    with pytest.raises(QsweepError, match="missing"):
        aggregate.aggregate(study_of(SMALL | {"seeds": 4}), Store(tmp_path), tmp_path)


def test_files_in_another_groups_folder_are_set_aside_and_named(tmp_path, caplog):
    sweep(tmp_path, SMALL | {"m_star": [1, 2]})
    before = table(tmp_path)
    for kind in ("runs", "certificates"):
        own, other = sorted(tmp_path.glob(f"store/{kind}/*/*.parquet"))
        own.unlink()
        shutil.copy(other, own.parent)
    assert sweep(tmp_path, SMALL | {"m_star": [1, 2]}) == 6
    assert f"{own.parent / other.name} belongs to other settings; moved to" in caplog.text
    assert len(list(tmp_path.glob("store/damaged/*"))) == 2
    pd.testing.assert_frame_equal(table(tmp_path), before)


def test_another_runs_checkpoint_is_not_resumed(tmp_path, caplog):
    checkpoint = interrupt(tmp_path)
    moved = checkpoint.rename(checkpoint.with_name("1-24.state"))
    assert Store(tmp_path).shard_set(study_of(LONG).groups[0].spec).load_checkpoint(1, 24) is None
    assert f"{moved} belongs to other settings" in caplog.text


def test_a_setting_shares_certificates_only_if_it_cannot_change_a_verdict(tmp_path):
    sweep(tmp_path, SMALL)
    for name in set(MODEL_NAMES) - {
        "label_noise",
        "sensing",
        "covariance_exponent",
        "field",
        *FILE_KEYS,
    }:
        change = NEEDS.get(name, {}) | {name: CHANGES[name]}
        assert all(
            part[0].training for job in pending_jobs(tmp_path, SMALL | change) for part in job.parts
        )
        changed = qsweep.Instance.draw(4, 1, 12, **change)
        assert qsweep.unique_threshold(changed) == table(tmp_path, "certificates")["n_unique"][0]


def test_a_file_system_without_locks_stops_nothing(tmp_path, monkeypatch):
    with file_locks.acquire(tmp_path), pytest.raises(QsweepError, match="another sweep is running"):
        file_locks.acquire(tmp_path)

    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("fcntl.flock", unsupported)
    with (
        file_locks.acquire(tmp_path) as first,
        file_locks.acquire(tmp_path) as second,
    ):  # as after a kill
        assert not (first.closed or second.closed)


def test_other_random_streams_are_never_mixed_into_a_store(tmp_path, monkeypatch):
    assert provenance.fingerprint() == provenance.USUAL
    grid = {"d": 3, "n": 6, "seeds": 1}
    sweep(tmp_path / "old", grid)
    with monkeypatch.context() as patch:
        patch.setattr(provenance, "fingerprint", lambda: "of a later NumPy")
        assert sweep(tmp_path / "old", grid) == 0
        with pytest.raises(QsweepError, match="draws other random numbers"):
            sweep(tmp_path / "old", grid | {"seeds": 2})
        assert [sweep(tmp_path / "new", grid | {"seeds": k}) for k in (1, 2)] == [1, 1]
    with pytest.raises(QsweepError, match="draws other random numbers"):
        sweep(tmp_path / "new", grid | {"seeds": 3})
    with pytest.raises(QsweepError, match="draws other random numbers"):
        merge(Store(tmp_path / "new"), Store(tmp_path / "old"))
