"""Stores of every format, new columns, and corrections to the numerics."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pytest
from studies import (
    ROOT,
    contents,
    pending_jobs,
    poison_checkpoint,
    stored_keys,
    study_of,
    sweep,
    table,
)

import qsweep
from qsweep import QsweepError
from qsweep.store import corrected_bugs, format_versions, schemas
from qsweep.store.corrected_bugs import Correction
from qsweep.store.merging import merge
from qsweep.store.run_identity import IMPLIED, SETTING_NAMES, RunSpec
from qsweep.store.shards import Store
from qsweep.sweep import worker
from qsweep.sweep.config import load_config

SMALL = {"d": 4, "n": [6, 12], "seeds": 3}
VERSIONS = range(1, format_versions.current() + 1)


def as_released(sweeps):
    """With the learning rate that was the default in formats 1 to 3."""
    return [{"learning_rate": 0.003} | entry for entry in sweeps]


def opened(folder, version):
    """A copy of the fixture's store, its sweeps, and its finished runs."""
    fixture = ROOT / f"tests/data/format-{version}"
    shutil.copytree(fixture / "store", folder / "store")
    return as_released(load_config([fixture / "config.yaml"]).sweeps), pd.read_csv(
        fixture / "runs.csv"
    )


@pytest.mark.parametrize("version", VERSIONS)
def test_a_stored_study_opens_whole_and_grows(tmp_path, version):
    sweeps, expected = opened(tmp_path, version)
    before = contents(tmp_path / "store")
    assert pending_jobs(tmp_path, sweeps[:-1]) == []
    sweep(tmp_path, sweeps[:-1])
    assert contents(tmp_path / "store") == before
    pd.testing.assert_frame_equal(
        table(tmp_path)[list(expected)], expected, check_dtype=False, rtol=1e-12
    )

    # Old and new shards now share a shelf, and today's engines give the stored answers.
    more = [entry | {"seeds": 3} for entry in sweeps[:-1]]
    assert sweep(tmp_path, more) == len(expected) / 2
    marker = json.loads((tmp_path / "store/format.json").read_text())
    assert marker == {"format_version": format_versions.current()}
    sweep(tmp_path / "fresh", more)
    columns = ["outcome", "time", "population_loss", "learning_rate", "unique"]
    pd.testing.assert_frame_equal(
        table(tmp_path)[columns], table(tmp_path / "fresh")[columns], rtol=1e-3
    )


@pytest.mark.parametrize("version", VERSIONS)
def test_a_stored_checkpoint_resumes(tmp_path, version):
    stopped = opened(tmp_path, version)[0][-1]
    sweep(tmp_path / "fresh", stopped)
    shutil.copytree(tmp_path / "store", tmp_path / "marked/store")
    assert sweep(tmp_path, stopped) == 1
    assert table(tmp_path)["time"][0] == pytest.approx(table(tmp_path / "fresh")["time"][0])
    poison_checkpoint(tmp_path / "marked", stopped)
    sweep(tmp_path / "marked", stopped)
    assert table(tmp_path / "marked", "curves")["train_loss"][0] == -1


@pytest.mark.parametrize("entry", range(7))
def test_the_checkpoint_of_each_method_resumes(tmp_path, entry):
    fixture = ROOT / "tests/data/midway-2"
    config = load_config([fixture / "config.yaml"])
    stopped, record = as_released(config.sweeps)[entry], {"record": config.record}
    shutil.copytree(fixture / "store", tmp_path / "store")
    assert poison_checkpoint(tmp_path, stopped, **record)
    sweep(tmp_path, stopped, **record)
    sweep(tmp_path / "fresh", stopped, **record)
    resumed, fresh = table(tmp_path), table(tmp_path / "fresh")
    assert resumed["outcome"][0] == fresh["outcome"][0]
    # Adam ends in chaos, which each CPU rounds its own way. Few units go on with another solver.
    within, floor = 5e-3 if "m" in stopped else 1e-3, 1e-7 if "online" in stopped else 1e-9
    assert resumed["mse"][0] == pytest.approx(fresh["mse"][0], rel=within, abs=floor)
    assert table(tmp_path, "curves")["train_loss"][0] == -1 or "starts" in stopped
    overlaps = [table(f, "trajectories")["overlap"][:9] for f in (tmp_path, tmp_path / "fresh")]
    assert overlaps[0].tolist() == pytest.approx(
        overlaps[1].tolist(), rel=within if "m" in stopped else 1e-4
    )


def test_a_stored_run_of_users_pieces_keeps_its_identity(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/data/pieces-3", tmp_path / "study"))
    config = load_config([Path("config.yaml")])
    assert sweep(Path(), config.sweeps, plugins=config.plugins, record=config.record) == 0
    assert table(".")["final_spectrum"][0].tolist() == pytest.approx([0.5, 0.5])
    assert table(".", "trajectories")["trace"].tolist()[-1] == pytest.approx(1)


def test_a_key_does_not_depend_on_the_defaults():
    assert {"d", "m_star", *IMPLIED} == set(SETTING_NAMES)
    (group,) = study_of({"d": 8, "engine": "gd-exact", "learning_rate": 0.003}).groups
    assert group.key == "d8-m1-53840d57bf35026d"  # as in each format's fixture
    stored = group.spec.settings()
    first = {name: stored[name] for name in ("d", "m_star", "engine", "max_steps")}
    assert RunSpec.from_settings(first).key == group.key


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("name", ["plan", "status"])
def test_runs_of_a_former_default_are_named_with_the_line_that_finds_them(
    tmp_path, command, caplog, version, name
):
    fixture = ROOT / f"tests/data/format-{version}"
    shutil.copytree(fixture / "store", tmp_path / "results/store")
    command(name, fixture / "config.yaml")
    assert "add `learning_rate: 0.003` under `training`" in caplog.text
    caplog.clear()
    command(name, fixture / "config.yaml", "--config", "training={learning_rate: 0.003}")
    assert "no longer the default" not in caplog.text


def test_runs_at_the_former_threshold_are_named_too(tmp_path, command, caplog):
    tiny = SMALL | {"teacher_scale": 1e-3}
    sweep(tmp_path / "results", tiny | {"learning_rate": 0.003, "threshold": 1e-5})
    Path("tiny.yaml").write_text(json.dumps({"sweeps": tiny | {"seeds": 5}}))
    command("plan", "tiny.yaml")
    assert "has 6 of these runs with `learning_rate: 0.003` and `threshold: 1e-05`" in caplog.text


def test_a_newer_format_is_refused(tmp_path, monkeypatch):
    newer = format_versions.current() + 1
    with monkeypatch.context() as patch:
        patch.setattr(
            format_versions,
            "MIGRATIONS",
            [*format_versions.MIGRATIONS, format_versions.Migration()],
        )
        sweep(tmp_path, SMALL)
    before = contents(tmp_path)
    with pytest.raises(QsweepError, match=rf"format {newer}.*Upgrade"):
        Store(tmp_path)
    assert contents(tmp_path) == before
    (tmp_path / "store/format.json").unlink()
    with pytest.raises(QsweepError, match=f"format {newer}"):
        sweep(tmp_path, SMALL)


def test_a_new_column_is_null_in_older_shards(tmp_path, monkeypatch):
    sweep(tmp_path, SMALL)
    field, cells = pa.field("novel", pa.float64()), worker._stored_values
    monkeypatch.setitem(schemas.SHARDS, "runs", schemas.SHARDS["runs"].append(field))
    monkeypatch.setattr(schemas, "RUNS", schemas.RUNS.append(field))
    monkeypatch.setattr(worker, "_stored_values", lambda result: cells(result) | {"novel": 1.0})
    assert sweep(tmp_path, SMALL | {"seeds": 4}) == 2
    assert table(tmp_path)["novel"].fillna(0).tolist() == [0] * 6 + [1] * 2


def is_flow(spec):
    return spec.training is not None and spec.training.engine == "flow"


@pytest.mark.parametrize(
    ("rows", "redone"), [([], 6), ([lambda spec, table: table["n"].to_numpy() == 6], 3)]
)
def test_a_correction_recomputes_only_what_it_can_affect(tmp_path, monkeypatch, rows, redone):
    grid = SMALL | {"engine": ["gd", "flow"]}
    sweep(tmp_path, grid)
    before = table(tmp_path)
    later = [*corrected_bugs.CORRECTIONS, Correction(is_flow, *rows)]
    monkeypatch.setattr(corrected_bugs, "CORRECTIONS", later)
    ((spec, _),) = (part for job in pending_jobs(tmp_path, grid) for part in job.parts)
    assert is_flow(spec)
    assert sweep(tmp_path, grid) == redone
    assert sweep(tmp_path, grid) == 0
    pd.testing.assert_frame_equal(table(tmp_path), before)


def test_a_correction_drops_only_the_checkpoints_that_it_concerns(tmp_path, monkeypatch):
    groups = study_of(SMALL | {"engine": ["flow", "gd"]}).groups
    shelves = [Store(tmp_path).shard_set(group.spec) for group in groups]
    for shard_set in shelves:
        shard_set.save_checkpoint(0, 6, {"time": 1.0})
    later = [*corrected_bugs.CORRECTIONS, Correction(is_flow)]
    monkeypatch.setattr(corrected_bugs, "CORRECTIONS", later)
    assert [shard_set.load_checkpoint(0, 6) for shard_set in shelves] == [None, {"time": 1.0}]


# In the second fixture, entry 5 is a sound run of erm but for its curve.
@pytest.mark.slow
@pytest.mark.parametrize(
    ("version", "places"), [(1, range(7)), (2, [0, 1, 2, 3, 5]), (3, range(4))]
)
def test_wrong_runs_of_a_release_are_computed_again_and_no_others(tmp_path, version, places):
    fixture = ROOT / f"tests/data/corrected-{version}"
    shutil.copytree(fixture / "store", tmp_path / "store")
    entries = as_released(load_config([fixture / "config.yaml"]).sweeps)
    wrong = [entry for k, entry in enumerate(entries) if k in places]
    sound = [entry for entry in entries if entry not in wrong]
    assert pending_jobs(tmp_path, sound) == []
    assert sweep(tmp_path, entries) == len(wrong)
    assert pending_jobs(tmp_path, wrong) == []
    sweep(tmp_path, wrong)
    sweep(tmp_path / "fresh", wrong)
    pd.testing.assert_frame_equal(table(tmp_path), table(tmp_path / "fresh"))


def test_runs_of_an_engine_and_a_sensing_that_a_user_had_registered_still_open(tmp_path):
    shutil.copytree(ROOT / "tests/data/registered-3", tmp_path / "old")
    results = qsweep.load(tmp_path / "old")
    assert results.runs[["engine", "sensing"]].to_numpy().tolist() == [["euler", "plain"]] * 4
    assert qsweep.plot.losses(results).axes
    merge(Store(tmp_path / "old"), Store(tmp_path / "new"))
    assert stored_keys(tmp_path / "new") == stored_keys(tmp_path / "old")
    assert stored_keys(tmp_path / "new").total() == 4
