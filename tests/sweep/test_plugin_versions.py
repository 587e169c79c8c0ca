"""Stored runs are reused if, and only if, their pieces still compute what they did."""

import shutil
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
from studies import ROOT, pending_jobs, sweep, table

from qsweep import QsweepError
from qsweep.store.merging import merge
from qsweep.store.shards import Store
from qsweep.sweep.config import Config, load_config
from qsweep.sweep.grid import resolve
from qsweep.sweep.worker import Worker

OUT = Path("results")
GRID = {"d": 3, "n": 12, "teacher": "mine", "engine": "flow"}
TEACHER = """
import numpy as np
from qsweep import define
{top}

@define.teacher
def mine(rng, d, m_star):
    return {size} * np.diag([1.0] + [0] * (d - 1))
"""


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(textwrap.dedent(text))


def notes(sweeps, **sections):
    return " ".join(resolve(Config.parse({"sweeps": sweeps, **sections}))[1])


def learned():
    return [round(spectrum[0]) for spectrum in table(OUT)["final_spectrum"]]


NUMBA = """
from numba import njit
from helper import inner

@njit(cache=True)
def outer():
    return inner()
"""
# What stands at the top of the plugin, what it takes for S, and the file that sets S.
ROUTES = {
    "file at the call": ("", "float(open('S.txt').read())", "S.txt", "{}"),
    "file at the import": ("S = np.loadtxt('S.txt')", "S", "S.txt", "{}"),
    "environment": ("import os", "float(os.environ['SIZE'])", "unread", ""),
    "importlib": ("import importlib", "importlib.import_module('found').S", "found.py", "S = {}"),
    "installed": ("import installed", "installed.S", "site-packages/installed.py", "S = {}"),
    "another plugin": ("import library", "library.S", "other.py", "import library; library.S = {}"),
    "numba's cache": (
        NUMBA,
        "outer()",
        "helper.py",
        "import numba\ninner = numba.njit(lambda: {}.0)",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("route", ROUTES)
def test_a_change_is_seen_by_whatever_route_it_comes(route, monkeypatch):
    top, size, file, text = ROUTES[route]
    write("pieces.py", TEACHER.format(top=top, size=size))
    for name in ("other.py", "library.py", "site-packages/installed.py"):
        write(name, "S = 0")
    sys.path.append(str(Path("site-packages").absolute()))
    plugins = {"plugins": ["pieces.py", "other.py"]}
    for value, seeds, computed, changed in [(1, 2, 2, False), (5, 4, 4, True), (1, 3, 1, False)]:
        write(file, text.format(value))
        monkeypatch.setenv("SIZE", str(value))
        sys.modules.pop("installed", None)  # a launch is a new process
        assert ("the teacher mine has changed" in notes(GRID, **plugins)) == changed
        assert sweep(OUT, GRID | {"seeds": seeds}, **plugins) == computed
        assert learned() == [value] * seeds


def test_a_part_of_a_file_that_no_probe_reads_counts_too():
    write("pieces.py", TEACHER.format(top="", size="np.load('S.npy')[rng.integers(1000)]"))
    sizes = np.ones(1000)
    for computed in (1, 1, 0):
        np.save("S.npy", sizes)
        assert sweep(OUT, GRID | {"seeds": 1}, plugins="pieces.py") == computed
        sizes[0] = 2
    np.save("S.npy", np.append(sizes, 3))
    assert "has changed in the file S.npy" in notes(GRID, plugins="pieces.py")


@pytest.mark.parametrize("route", ["file at the call", "environment"])
def test_a_job_stores_nothing_of_a_piece_that_has_changed_since_the_launch(route, monkeypatch):
    top, size, file, _ = ROUTES[route]
    write("pieces.py", TEACHER.format(top=top, size=size))
    write(file, "1")
    monkeypatch.setenv("SIZE", "1")
    sweep(OUT, GRID | {"seeds": 1}, plugins="pieces.py")
    (job,) = pending_jobs(OUT, GRID | {"seeds": 2}, plugins="pieces.py")
    write(file, "5")
    monkeypatch.setenv("SIZE", "5")
    with pytest.raises(QsweepError, match="since the launch, the teacher mine has changed"):
        Worker(OUT, job).run()
    assert len([*OUT.glob("store/runs/*/*")]) == 1


def test_nor_of_one_whose_file_changes_while_it_runs():
    write("pieces.py", TEACHER.format(top="", size="np.loadtxt('S.txt')"))
    write("S.txt", "1")
    sweep(OUT, GRID | {"seeds": 1}, plugins="pieces.py")
    (job,) = pending_jobs(OUT, GRID | {"seeds": 3}, plugins="pieces.py")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("qsweep.sweep.worker.late_slope", lambda _: write("S.txt", "5"))
        with pytest.raises(QsweepError, match=r"has changed in the file S\.txt"):
            Worker(OUT, job).run()
    assert len([*OUT.glob("store/runs/*/*")]) == 1


def test_merging_keeps_apart_two_versions_that_have_one_text(monkeypatch):
    top, size, *_ = ROUTES["environment"]
    write("pieces.py", TEACHER.format(top=top, size=size))
    for value, folder, seeds in [(5, Path("other"), [1]), (1, OUT, [0])]:
        monkeypatch.setenv("SIZE", str(value))
        sweep(folder, GRID | {"seeds": seeds}, plugins="pieces.py")
    merge(Store(Path("other")), Store(OUT))
    assert (sweep(OUT, GRID | {"seeds": 2}, plugins="pieces.py"), learned()) == (1, [1, 1])
    monkeypatch.setenv("SIZE", "5")
    assert (sweep(OUT, GRID | {"seeds": 2}, plugins="pieces.py"), learned()) == (1, [5, 5])


def test_the_runs_of_format_3_are_found_and_then_outlast_a_comment(monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/data/pieces-3", "study"))
    config = load_config([Path("config.yaml")])
    sections = {"plugins": config.plugins, "record": config.record, "output": "."}
    for addition, computed in [("", 0), ("# a comment\n", 0), ("SIZE = 0.5\n", 1)]:
        Path("sizes.py").write_text(Path("sizes.py").read_text() + addition)
        assert ("has changed" in notes(config.sweeps, **sections)) == bool(computed)
        assert (
            sweep(Path(), config.sweeps, plugins=config.plugins, record=config.record) == computed
        )


EVERY_KIND = '''
"""{doc}"""
import os

import numpy as np
from qsweep import define
{gap}
def factor(name):{comment}
    return float(os.environ[name]) * np.loadtxt(name + ".txt")

@define.teacher
def teacher(rng, d, m_star):
    """{doc}"""
    return {teacher} * factor({quote}teacher{quote}) * np.eye(d){comment}
{gap}
@define.inputs
def inputs(rng, n, d):
    return ({inputs} * factor("inputs"){line} * rng.standard_normal((n, d)))

@define.init
def init(rng, instance, m):
    return {init} * factor("init") * rng.standard_normal((m, instance.d))

@define.loss
def loss(predictions, labels):
    weight = {loss} * factor("loss")
    return weight * (predictions - labels) ** 2 / 2, weight * (predictions - labels)

@define.optimiser
def optimiser(weights, gradient, state, rng):
    return weights - 1e-4 * {optimiser} * factor("optimiser") * gradient

@define.estimator
def estimator(instance):
    return {estimator} * factor("estimator") * np.eye(instance.d)

@define.observable
def observable(student, instance):
    return {observable} * factor("observable") * np.trace(student)

@define.sensing
class sensing:
    def draw(self, rng, n, d):
        return rng.standard_normal((n, d))

    def measure(self, samples, matrix):
        return {sensing} * factor("sensing") * np.sum(samples @ matrix * samples, 1)

    def adjoint(self, samples, values):
        return {sensing} * factor("sensing") * (samples.T * values) @ samples
'''
KEYS = {"optimiser": "engine", "estimator": "engine", "observable": "record"}
KINDS = ["teacher", "inputs", "init", "loss", "sensing", *KEYS]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_random_edits_recompute_exactly_when_they_change_a_piece(seed, monkeypatch):
    """Each piece multiplies by three factors: from its code, a file and the environment."""
    rng, kind = np.random.default_rng(seed), KINDS[seed]
    entry = {"d": 3, "n": 9, "seeds": 1, "certify": False, "engine": "adam", "max_steps": 2}
    entry[KEYS.get(kind, kind)] = kind
    factors, seen = {"code": 1, "file": 1, "environment": 1}, {}
    for _ in range(12):
        if (edit := rng.choice([*factors, "looks", "looks"])) in factors:
            factors[edit] = int(rng.choice([1, 2, 3]))
        looks = {
            "doc": f"Version {rng.integers(99)}.",
            "comment": rng.choice(["", "  # a remark"]),
            "gap": "\n" * rng.integers(3),
            "quote": rng.choice(["'", '"']),
            "line": rng.choice(["", "\n        "]),
        }
        write(
            "pieces.py",
            EVERY_KIND.format(**dict.fromkeys(KINDS, 1) | {kind: factors["code"]}, **looks),
        )
        write(f"{kind}.txt", str(factors["file"]))
        monkeypatch.setenv(kind, str(factors["environment"]))
        version = tuple(factors.values())
        assert sweep(OUT, entry, plugins="pieces.py") == (version not in seen)
        trace = table(OUT, "trajectories").get("observable", [0])[0]
        result = table(OUT)["train_loss"][0], trace
        seen[version] = result
        for other, known in seen.items():
            assert (known == pytest.approx(result, rel=1e-10)) == (
                np.prod(other) == np.prod(version)
            )
