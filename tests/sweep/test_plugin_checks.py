"""Users' pieces in a sweep: their identity, their stored code, and their mistakes."""

import json
import re
import sys
import textwrap
import zipfile
from pathlib import Path

import every_kind
import numpy as np
import pytest
from studies import PLUGIN, ROOT, checkout, pending_jobs, snakemake, study_of, sweep, table

import qsweep
from qsweep import QsweepError
from qsweep.analysis.fit_settings import Fit
from qsweep.plugins.plugin_registry import PLUGINS
from qsweep.sweep import report_stages
from qsweep.sweep.config import load_config
from qsweep.sweep.grid import resolve

OUT = Path("results")
TINY = {"d": 2, "n": 3, "seeds": 1, "certify": False}
# The student is SIZE·I, so a run's spectrum tells which code made it.
CONSTANT = """
import numpy as np
from qsweep import define
{top}

@define.estimator{options}
def {name}(instance):
    {inside}
    return {size} * np.eye(instance.d)
"""


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(textwrap.dedent(text))


def constant(file="pieces.py", name="mine", size=1, top="", inside="", options=""):
    write(file, CONSTANT.format(**locals()))


def sizes(output=OUT):
    return [spectrum[0] for spectrum in table(output)["final_spectrum"]]


def test_an_edit_recomputes_the_runs_of_its_file_and_undoing_it_brings_them_back(command):
    constant("b.py", "other", 7)
    study = [TINY | {"engine": ["mine", "other"]}], {"plugins": ["pieces.py", "b.py"]}
    for size, computed in [(1, 2), (2, 1), (1, 0), (2, 0)]:
        constant(size=size)
        assert sweep(OUT, study[0], **study[1]) == computed
        assert sizes() == [size, 7]
    Path("pieces.py").write_bytes(
        b"\xef\xbb\xbf" + Path("pieces.py").read_bytes().replace(b"\n", b"\r\n")
    )
    assert sweep(OUT, study[0], **study[1]) == 0
    kept = [zipfile.ZipFile(path).read("pieces.py") for path in OUT.glob("store/code/*.zip")]
    assert sorted(re.search(rb"return (\d)", text)[1] for text in kept) == [b"1", b"2"]
    write("config/config.yaml", json.dumps({"sweeps": study[0], **study[1]}))
    assert "1 results of other versions of your plugins" in command("status")


@pytest.mark.parametrize(
    ("helper", "top", "inside"),
    [
        ("helper.py", "from helper import SIZE", ""),
        ("helper.py", "", "from helper import SIZE"),
        ("helper.py", "from between import SIZE", ""),
        ("lib/deep/values.py", "from lib.deep.values import SIZE", ""),
        ("pack/values.py", "from pack import SIZE", ""),
        ("helper.py", "import importlib; SIZE = importlib.import_module('helper').SIZE", ""),
        ("far/away.py", "import sys; sys.path.append('far')", "from away import SIZE"),
    ],
)
def test_an_edit_of_an_imported_file_is_seen_however_it_is_imported(helper, top, inside):
    write("between.py", "from helper import *")
    write("pack/__init__.py", "from .values import SIZE")
    constant(size="SIZE", top=top, inside=inside)
    for size, computed in [(1, 1), (2, 1), (1, 0)]:
        write(helper, f"SIZE = {size}")
        assert sweep(OUT, TINY | {"engine": "mine"}, plugins="pieces.py") == computed
        assert sizes() == [size]


def test_a_version_stands_for_the_code_and_a_module_for_a_file():
    for size, version, computed in [(1, "a", 1), (2, "a", 0), (3, "b", 1)]:
        constant("lab/pieces.py", size=size, options=f"(version='{version}')")
        assert sweep(OUT, TINY | {"engine": "mine"}, plugins="lab.pieces") == computed
    assert sizes() == [3]


@pytest.mark.parametrize("file", ["random.py", "my pieces.py", "sub/numpy.py"])
def test_a_plugin_hides_no_module(file):
    constant(file, top="import random; random.Random")
    assert sweep(OUT, TINY | {"engine": "mine"}, plugins=file) == 1


def test_an_observables_code_is_known_and_its_keys_are_axes():
    def record(factor, power):
        text = Path(PLUGIN).read_text().replace("return np.trace", f"return {factor} * np.trace")
        write("pieces.py", text)
        entry = TINY | {"engine": "sgd", "max_steps": 2, "init_scale": 3, "power": power}
        count = sweep(OUT, entry, plugins="pieces.py", record="moment")
        return count, table(OUT, "trajectories").query("time == 0")["moment"].round().tolist()

    assert record(1, [1, 2]) == (2, [6, 18])
    assert table(OUT)["power"].tolist() == [1, 2]
    assert record(2, 2) == (1, [36])
    assert record(1, 2) == (0, [18])


def test_arrays_are_known_by_their_content():
    def teacher(name, *diagonal):
        np.save(name, np.diag(diagonal)) if "npy" in name else np.savetxt(name, np.diag(diagonal))
        entry = TINY | {"d": 3, "teacher_file": name, "inputs_file": "x.npy", "max_steps": 5}
        return sweep(OUT, entry), table(OUT)["teacher_spectrum"][0].tolist()

    np.save("x.npy", np.random.default_rng(0).normal(size=(30, 3)))
    assert teacher("a.npy", 2, 1, 0) == (1, [2, 1, 0])
    assert teacher("a.npy", 3, 1, 0) == (1, [3, 1, 0])
    assert teacher("b.txt", 2, 1, 0) == (0, [2, 1, 0])
    row = table(OUT).iloc[0]
    assert (row["teacher_file"], row["m_star"], row["estimated_on"]) == (
        "b.txt",
        2,
        "held-out rows",
    )
    with pytest.raises(QsweepError, match="too few for n = 21"):
        study_of(TINY | {"d": 3, "n": 21, "inputs_file": "x.npy"})
    online = {"engine": "sgd", "online": True, "batch_size": 2}
    with pytest.raises(QsweepError, match="an inputs_file has none"):
        study_of(TINY | online | {"d": 3, "inputs_file": "x.npy"})


@pytest.mark.slow
def test_jobs_keep_the_code_of_their_launch():
    """The first run edits the plugin and its helper, which later jobs have yet to import."""
    edit = """if instance.n == 3:  # and not in the trial
        open("helper.py", "w").write("SIZE = 2"); open("pieces.py", "w").write("broken(")
    from helper import SIZE"""
    write("helper.py", "SIZE = 1")
    constant(size="SIZE", inside=edit)
    sweeps = TINY | {"engine": "mine", "n": [1, 3, 4, 5], "d": 3}
    checkout(Path.cwd(), {"sweeps": sweeps, "plugins": "pieces.py", "jobs": {"minutes": 1e-9}})
    said = snakemake(".", "results/runs.parquet", "--cores", "1")
    assert len(re.findall(r"Job \d of \d finished", said)) > 2
    assert (Path("pieces.py").read_text(), sizes()) == ("broken(", [1] * 4)


def test_results_outlive_the_code_and_never_run_it(command):
    write("pieces.py", Path(PLUGIN).read_text() + "\nopen('ran', 'w').close()\n")
    sweeps = [entry | {"n": [12, 20]} for entry in every_kind.SWEEPS]
    sweep(OUT, sweeps, plugins="pieces.py", record=every_kind.RECORD)
    config = qsweep.load(OUT).study.to_config()
    assert pending_jobs(OUT, **config) == []
    PLUGINS.clear()
    for name in ("pieces.py", "ran"):
        Path(name).unlink()

    report_stages.fit(OUT, Fit())
    assert "estimated on 4,096 fresh samples" in report_stages.summary(OUT)
    results = qsweep.load(OUT)
    thresholds = results.thresholds
    assert thresholds["gap"].dropna().tolist() == [0.5, 2]
    assert thresholds[["alpha_paper", "alpha_predicted"]].isna().all(axis=None)
    assert results.cells.query("engine != 'ridge'")["mse_bayes"].isna().all()
    assert results.runs.dropna(subset="unique")["engine"].unique().tolist() == ["ridge"]
    figure = qsweep.plot.trajectories(results, gap=2)
    assert {axes.get_ylabel() for axes in figure.axes} >= {"moment", "diagonal"}
    assert "gap" in command("fit", OUT / "runs.parquet")
    assert "added 16 runs" in command("merge", OUT, "--into", "copy")
    assert len([*Path("copy").rglob("code/*.zip")]) == 1
    assert not Path("ran").exists()


def test_a_run_that_a_piece_fails_is_an_error_and_the_others_go_on():
    constant(inside="assert instance.n != 4, 'unlucky'")
    sweep(OUT, TINY | {"engine": "mine", "n": [3, 4]}, plugins="pieces.py")
    errors = table(OUT)["error"].dropna().tolist()
    place = Path("pieces.py").absolute()
    assert errors == [f"{place}, line 8: the estimator mine raised AssertionError: unlucky"]


def test_a_damaged_copy_is_never_run():
    from qsweep.sweep.worker import Worker

    constant()
    sweep(OUT, TINY | {"engine": "mine"}, plugins="pieces.py")
    (copy,) = OUT.glob("store/code/*")
    copy.write_bytes(copy.read_bytes().replace(b"return 1", b"return 2"))
    more = TINY | {"engine": "mine", "seeds": 2}
    with pytest.raises(QsweepError, match="is missing or has changed"):
        Worker(OUT, pending_jobs(OUT, more, plugins="pieces.py")[0]).run()
    assert (sweep(OUT, more, plugins="pieces.py"), sizes()) == (1, [1, 1])


@pytest.mark.parametrize(
    ("plugin", "entry", "message"),
    [
        ({"top": "x = ("}, {}, r"pieces.py, line 4: SyntaxError"),
        ({"top": "import nowhere"}, {}, r"pieces.py, line 4: ModuleNotFoundError"),
        ({"inside": "1 / 0"}, {}, r"pieces.py, line 8: the estimator mine raised ZeroDivision"),
        ({"size": "np.nan"}, {}, r"pieces.py, line 6: the estimator mine returned NaN"),
        ({"name": "erm"}, {}, r"pieces.py, line 6: qsweep has its own engine called erm"),
        ({"top": "import qsweep; qsweep.run({'plugins': 'pieces.py'})"}, {}, "starts a study"),
        ({}, {"engine": "mien"}, "'adam'.* or 'mine'"),
        ({}, {"batch_size": 2}, "engine mine has none"),
        ({"top": "@define.init\ndef a(rng, i, m, *, seeds=1): ..."}, {}, "seeds is taken"),
        ({"top": "@define.init\ndef a(rng, i, m, *, k=1): ..."}, {"k": 2}, "no sweep uses"),
        ({"top": "@define.init\ndef a(rng, i, m, *, k): ..."}, {"init": "a"}, "k is required"),
        (
            {"top": "@define.optimiser\ndef a(w, g, s, r): s['k'] = [w]; return w"},
            {"engine": "a"},
            r"only arrays and numbers; state\['k'\] is list",
        ),
        ({"top": "@define.optimiser\ndef a(w, g, s, r): return w / 0"}, {"engine": "a"}, "NaN"),
    ],
)
def test_a_mistake_is_found_when_the_config_is_read(plugin, entry, message):
    constant(**plugin)
    with pytest.raises(QsweepError, match=message):
        study_of(TINY | {"engine": "mine"} | entry, plugins="pieces.py")


def test_a_piece_that_jobs_could_not_find_is_refused_with_advice():
    cell = CONSTANT.format(top="", options="", name="mine", inside="", size=1)
    exec(compile(cell, "<cell>", "exec"), {"__name__": "__main__"})
    with pytest.raises(QsweepError, match="%%writefile"):
        qsweep.run({"sweeps": TINY | {"engine": "mine"}})
    exec(compile(cell, "/lab/pieces.py", "exec"), {"__name__": "pieces"})
    with pytest.raises(QsweepError, match=r"add plugins: \[/lab/pieces.py\]"):
        qsweep.run({"sweeps": TINY | {"engine": "mine"}})
    for name, message in [("gone.py", "cannot read the plugin"), ("gone", "no module 'gone'")]:
        with pytest.raises(QsweepError, match=message):
            study_of(TINY, plugins=name)
    constant("a.py"), constant("b.py")
    with pytest.raises(QsweepError, match=r"a.py defines mine too"):
        study_of(TINY, plugins=["a.py", "b.py"])


def test_a_piece_that_needs_room_is_tried_at_the_studys_own_size():
    constant(inside="instance.inputs[0, 9]")
    assert study_of(TINY | {"d": 10, "engine": "mine"}, plugins="pieces.py").groups


def test_a_key_is_an_axis_only_for_the_pieces_that_have_it():
    entry = TINY | {"teacher": ["gaussian", "spiked"], "engine": "noisy_lion"}
    sections = {"model": {"gap": [10, 2, "2.0"]}, "training": {"betas": [[0.5, 0.6]]}}
    groups = study_of(entry, plugins=PLUGIN, **sections).groups
    assert [group.spec.columns().get("gap") for group in groups] == [None, 2, 10]
    assert {group.spec.columns()["betas"] for group in groups} == {"0.5 0.6"}


def test_a_plan_counts_the_time_that_a_piece_takes(monkeypatch):
    """On a clock that only the piece moves, so that no real time is tested."""
    import time

    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now.__setitem__(0, now[0] + 1e-3) or now[0])
    monkeypatch.setattr(time, "spend", lambda s: now.__setitem__(0, now[0] + s), raising=False)
    constant(top="import time", inside="time.spend(1e-3 * instance.d**2)")
    entry = TINY | {"d": 400, "n": 400, "seeds": 10, "engine": "mine"}
    jobs = pending_jobs(OUT, entry, plugins="pieces.py")
    assert sum(job.seconds for job in jobs) == pytest.approx(1600, rel=0.1)
    assert now[0] < 5


@pytest.mark.parametrize("name", ["completion", "robust"])
def test_the_examples_are_short_and_pass_their_trials(name, monkeypatch):
    monkeypatch.chdir(ROOT)
    assert len(Path(f"config/examples/{name}.py").read_text().splitlines()) < 30
    study = resolve(load_config([Path(f"config/examples/{name}.yaml")]))[0]
    assert all(group.spec.uses for group in study.groups)
