"""`qsweep merge`, and the stored work that `qsweep status` names."""

import shutil

import pytest
import yaml
from studies import (
    ROOT,
    assert_same_tables,
    checkout,
    contents,
    stored_keys,
    study_of,
    sweep,
    table,
)

from qsweep.store import atomic_files
from qsweep.store.shards import Store

OURS = {"d": 4, "n": [7, 12], "seeds": 4}
THEIRS = [{"d": 4, "n": [12, 16], "seeds": [2, 3, 4, 5]}, {"d": 3, "n": 9, "seeds": 2, "m": 2}]


@pytest.fixture
def pair(tmp_path):
    checkout(tmp_path, {"sweeps": OURS})
    sweep(tmp_path / "results", OURS)
    sweep(tmp_path / "other/results", THEIRS)
    return tmp_path / "results", tmp_path / "other/results"


def test_overlapping_stores_give_their_union(command, pair, tmp_path):
    ours, theirs = pair
    before = contents(theirs)
    said = command("merge", "other")
    assert "added 8 runs, 4 certified seeds; 2 runs, 2 certified seeds were here" in said
    assert "added nothing" in command("merge", theirs / "store")
    assert contents(theirs) == before
    assert set(stored_keys(ours).values()) == {1}
    assert sweep(ours, [OURS, *THEIRS]) == 0
    sweep(tmp_path / "whole", [OURS, *THEIRS])
    assert_same_tables(ours, tmp_path / "whole")


def test_recordings_checkpoints_and_the_first_format_come_in(command, pair, tmp_path):
    ours, old = pair[0], ROOT / "tests/data/format-1"
    sweep(tmp_path / "recorded", OURS, record="mse")
    said = command("merge", "recorded", old)
    assert "added 8 recordings" in said
    assert "1 runs saved midway" in said
    assert sweep(ours, OURS, record="mse") == 0
    finished = yaml.safe_load((old / "config.yaml").read_text())["sweeps"][:2]
    assert sweep(ours, finished, training={"learning_rate": 0.003}) == 0


def test_damage_is_named_and_left_out(command, pair):
    ours, theirs = pair
    (shard,) = theirs.glob("store/runs/d4*/*.parquet")
    stray = shutil.copy(next(theirs.glob("store/runs/d3*/*.parquet")), shard.parent)
    shard.write_bytes(shard.read_bytes()[:-1])
    before = contents(theirs)
    said = command("merge", theirs, ok=False)
    assert f"{shard} is damaged" in said
    assert f"{stray} belongs to other settings" in said
    assert contents(theirs) == before
    assert sweep(ours, [OURS, THEIRS[1]]) == 0
    assert sweep(ours, THEIRS) == 6


def test_a_run_that_disagrees_is_reported_and_ours_is_kept(command, pair, tmp_path):
    ours, before = pair[0], table(pair[0])
    spec = study_of(OURS).groups[0].spec
    shard_set = Store(ours).shard_set(spec)
    rows = [row for row in shard_set.read(shard_set.shards()[0]).to_pylist() if row["time"]][-3:]
    rows[0]["time"] *= 1.001  # as on another CPU
    rows[1]["time"] *= 2
    rows[2] |= {"outcome": "overfit", "time": None}
    Store(tmp_path / "odd").shard_set(spec).add([*rows, rows[0] | {"seed": 99}])
    said = command("merge", "odd", ok=False)
    assert "added 1 runs" in said
    assert "2 results disagree" in said
    assert "seeds: [3]}: outcome recovered" in said
    assert sweep(ours, OURS) == 0
    assert table(ours).equals(before)


@pytest.mark.parametrize("written", range(4))
def test_an_interrupted_merge_leaves_the_store_whole(command, pair, monkeypatch, written):
    ours, sync, left = pair[0], atomic_files._sync, iter(range(2 * written))

    def interrupt(path):
        if next(left, None) is None:
            raise KeyboardInterrupt
        sync(path)

    with monkeypatch.context() as patch:
        patch.setattr(atomic_files, "_sync", interrupt)
        command("merge", "other", ok=False)
    assert sweep(ours, OURS) == 0
    command("merge", "other")
    assert sweep(ours, [OURS, *THEIRS]) == 0
    assert set(stored_keys(ours).values()) == {1}
    assert not (ours / "store/damaged").exists()


def test_what_cannot_be_merged_is_refused_before_anything_comes_in(command, pair, tmp_path):
    before = contents(pair[0])
    atomic_files.write(tmp_path / "new/store/format.json", '{"format_version": 99}')
    for source, reason in [("new", "format 99"), ("config", "no store in"), (".", "very store")]:
        assert reason in command("merge", "other", source, ok=False)
    assert contents(pair[0]) == before


def test_status_gives_the_entries_that_show_the_rest(command, pair, tmp_path):
    ours, shared = pair[0], {"training": {"weight_decay": 0.1}, "model": {"delta": 0.1}}
    assert "does not ask for" not in command("status")
    sweep(ours, [*THEIRS, {"d": 5, "train": False, "seeds": 2}, OURS | {"d": 2, "certify": False}])
    checkout(tmp_path, {"sweeps": OURS} | shared)
    entries = yaml.safe_load(command("status").partition("`sweeps`:")[2])
    assert sweep(ours, entries, **shared) == 0
    assert len(table(ours)) == len(stored_keys(ours))
    checkout(tmp_path, {"sweeps": entries} | shared)
    said = command("status")
    assert (said.count(" 0 left"), "does not ask for" in said) == (2, False)


@pytest.mark.parametrize("output", [None, "runs/first", "."])
def test_work_goes_where_the_study_looks_for_it(command, pair, tmp_path, output):
    command("init", "st")
    if output:
        (tmp_path / "st/config/config.yaml").write_text(f"output: {output}")
    assert "added 10 runs" in command("merge", "other", "--into", "st")
    store = tmp_path / "st" / (output or "results") / "store"
    assert list(tmp_path.glob("st/**/store")) == [store]
    assert "added 6 runs" in command("merge", "results", "--into", store)
    assert sweep(store.parent, [OURS, *THEIRS]) == 0


def test_a_stray_store_hides_nothing_and_can_be_brought_in(command, pair, tmp_path):
    sweep(tmp_path / "other", OURS | {"d": 2})
    command("merge", "other", "--into", "new")
    assert sweep(tmp_path / "new", [OURS | {"d": 2}, *THEIRS]) == 0
    shutil.move(tmp_path / "other/store", tmp_path)
    assert "added 8 runs" in command("merge", ".")
    assert sweep(pair[0], OURS | {"d": 2}) == 0


def test_a_copied_study_may_name_an_output_that_is_ours_or_is_not_here(command, pair, tmp_path):
    for output in ("/absent/results", pair[0]):
        checkout(tmp_path / "other", {"output": str(output)})
        assert "other/results: added" in command("merge", "other")
    assert sweep(pair[0], THEIRS) == 0
