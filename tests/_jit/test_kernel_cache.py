"""Compiling, and the cache of compiled code. Most cases use toy kernels, made as real ones are."""

import ast
import importlib
import inspect
import re
import runpy
import tomllib
from importlib.metadata import version
from pathlib import Path

import numba
import pytest
from numba.core.codegen import CPUCodeLibrary
from numba.core.compiler import CompileResult
from packaging.requirements import Requirement
from studies import ROOT

from qsweep import QsweepError
from qsweep._jit import compiler, kernel_cache, numba_internals
from qsweep._jit.struct_references import Reference

OPERATOR = """\
from typing import NamedTuple
from qsweep._jit.compiler import helper

class Operator(NamedTuple):
    size: int

    @helper
    def measure(self):
        return {} * self.size
"""


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    """For this process, whose other kernels must not hear of the settings that a test tries."""
    monkeypatch.setattr(kernel_cache, "directory", lambda: tmp_path / "kernels")
    monkeypatch.setattr(compiler, "_settings_seen", set())
    yield kernel_cache.directory()
    monkeypatch.undo()
    numba.config.reload_config()


def triple(x):
    return 3 * x


def square(x):
    return x * x


def tried(function=triple):
    """Its value at 7, and whether it had to be compiled."""
    kernel = compiler.entry_point(function, numba.int64)
    return kernel(7), bool(kernel.stats.cache_misses)


def names_in_kernels(tree):
    """The global names that a file's compiled functions use, also through its constants."""
    decorators = {"helper", "inline", "shared", "operation", "Kernel"}
    functions = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))
    compiled = [f for f in functions if decorators & set(map(ast.unparse, f.decorator_list))]
    constants = {
        target.id: node.value
        for node in tree.body
        if isinstance(node, ast.Assign)
        for target in ast.walk(node.targets[0])
        if isinstance(target, ast.Name)
    }
    todo, found = [statement for function in compiled for statement in function.body], set()
    while todo:
        new = {node.id for node in ast.walk(todo.pop()) if isinstance(node, ast.Name)} - found
        found |= new
        todo += [constants[name] for name in new & constants.keys()]
    return found


def test_kernels_use_nothing_from_a_file_whose_edits_recompile_nothing():
    sources, used = kernel_cache.kernel_sources(), set()
    for text in sources.values():
        names = names_in_kernels(tree := ast.parse(text))
        for node in tree.body:
            if isinstance(node, ast.ImportFrom) and node.module.startswith("qsweep"):
                owner = importlib.import_module(node.module)
                for alias in (a for a in node.names if (a.asname or a.name) in names):
                    value = getattr(owner, alias.name)
                    used.add(Path((value if inspect.ismodule(value) else owner).__file__))
    assert len(used) > 15
    assert used <= sources.keys()
    assert not {"solver_choice.py", "trainer.py", "lbfgs.py"} & {p.name for p in sources}


@pytest.mark.parametrize(
    "setting",
    ["OPT=max", "BOUNDSCHECK=1", "LOOP_VECTORIZE=0", "SLP_VECTORIZE=1", "DEBUGINFO=1"],
)
def test_a_setting_of_the_compiler_has_its_own_code(empty_cache, monkeypatch, setting):
    assert tried() == (21, True)
    name, value = f"NUMBA_{setting}".split("=")
    monkeypatch.setenv(name, value)
    assert [tried(), tried()] == [(21, True), (21, False)]
    monkeypatch.delenv(name)
    assert tried(square) == (49, True)  # its helpers might date from the setting
    compiler._settings_seen.clear()  # as in a new process
    assert [tried(), tried(square)] == [(21, False), (49, True)]


def test_a_file_of_settings_counts_and_harmless_ones_do_not(empty_cache, tmp_path, monkeypatch):
    tried()
    monkeypatch.setenv("NUMBA_THREADING_LAYER", "workqueue")
    monkeypatch.setenv("NUMBA_CACHE_LOCATOR_CLASSES", "ZipCacheLocator")
    assert tried() == (21, False)
    monkeypatch.chdir(tmp_path)
    (tmp_path / ".numba_config.yaml").write_text("boundscheck: 1")
    assert tried() == (21, True)


def test_a_damaged_kernel_is_compiled_again(empty_cache):
    tried(), tried(square)
    other, path = sorted(empty_cache.iterdir())
    whole = path.read_bytes()
    starts = range(0, len(whole), 2048)
    holes = [(whole[:at] + bytes(4096) + whole[at + 4096 :])[: len(whole)] for at in starts]
    for damaged in [*holes, b"", whole[:40], whole[:-1], whole + b"\n", other.read_bytes()]:
        path.write_bytes(damaged)
        assert [tried(), tried()] == [(21, True), (21, False)]


def test_a_kernel_from_other_sources_is_compiled_again(empty_cache, tmp_path, monkeypatch):
    tried()
    moved = empty_cache.rename(tmp_path / "other sources")
    monkeypatch.setattr(kernel_cache, "directory", lambda: moved)
    assert tried() == (21, True)


def test_a_kernel_that_cannot_be_kept_runs_and_leaves_nothing(empty_cache):
    tried()
    (path,) = empty_cache.iterdir()
    path.unlink()
    path.mkdir()
    assert tried() == tried() == (21, True)
    assert list(empty_cache.iterdir()) == [path]


def test_each_closure_has_its_own_code(empty_cache):
    def times(factor):
        return lambda x: factor * x

    assert [tried(times(k)) for k in (2, 5, 2)] == [(14, True), (35, True), (14, False)]


@compiler.operation
def measure(operator):
    return 0


def measured(operator):
    return measure(operator)


def test_an_edit_of_an_operator_outside_the_package_recompiles(empty_cache, tmp_path, monkeypatch):
    """One process cannot hold two classes of one name, so the edit is only seen to miss."""
    path = tmp_path / "outside.py"
    path.write_text(OPERATOR.format(3))
    monkeypatch.syspath_prepend(tmp_path)
    reference = Reference(importlib.import_module("outside").Operator(7))

    def compiles():
        kernel = compiler.entry_point(measured, numba.typeof(reference))
        assert kernel(reference) == 21
        return bool(kernel.stats.cache_misses)

    assert [compiles(), compiles()] == [True, False]
    path.write_text(OPERATOR.format(4))
    assert compiles()


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (CPUCodeLibrary, "_optimize_functions"),
        (CPUCodeLibrary, "_optimize_final_module"),
        (CPUCodeLibrary, "_finalize_final_module"),
        (CompileResult, "_reduce"),
        (numba.core.typed_passes, "NopythonRewrites"),
    ],
)
def test_a_change_in_numba_is_a_clear_error(monkeypatch, owner, name):
    monkeypatch.delattr(owner, name)
    with pytest.raises(QsweepError, match=f"numba {numba.__version__} .*{name}"):
        runpy.run_path(numba_internals.__file__)


def test_numba_calls_our_overrides(empty_cache):
    """If not, a helper would have machine code, and an entry point a copy that others can call."""
    double = compiler.helper(lambda x: 2 * x)
    kernel = compiler.entry_point(lambda x: double(x) + double(5), numba.int64)
    assert kernel(1) == 12
    (helper,), (whole,) = double.overloads.values(), kernel.overloads.values()
    assert helper.library._compiled_object is None
    assert "mul nsw i64 2," in helper.library.get_llvm_str()  # not yet a shift
    assert helper.fndesc.mangled_name not in whole.library.get_llvm_str()


def test_one_file_reaches_into_numba_whose_minor_version_is_held():
    sources = (ROOT / "src").rglob("*.py")
    reaching = [path.name for path in sources if re.search(r"numba\.core\b", path.read_text())]
    assert reaching == ["numba_internals.py"]
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    allowed = {
        needed.name: needed.specifier for needed in map(Requirement, project["dependencies"])
    }
    for name in ("numba", "llvmlite"):
        major, minor = map(int, version(name).split(".")[:2])
        admitted = [f"{major}.{minor + step}.9" in allowed[name] for step in (-1, 0, 1)]
        assert admitted == [False, True, False]


def test_no_size_compiles_anything_new():
    from qsweep import Instance, train
    from qsweep.engines.solvers.flow.compiled_flow import leap
    from qsweep.engines.solvers.gd.compiled_descent import descend

    train(Instance.draw(2, 1, 5))
    before = [len(kernel.compiled) for kernel in (descend, leap)]
    for d, n in [(3, 5), (9, 31), (4, 200)]:
        train(
            Instance.draw(d, 1, n, label_noise=n % 2), threshold=1, weight_decay=0, record=["mse"]
        )
    assert [len(kernel.compiled) for kernel in (descend, leap)] == before
