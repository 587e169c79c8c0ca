"""Kernels that fresh processes compile and share. Toy kernels are made as the real ones are."""

import os
import shutil
import subprocess
import sys

import pytest
from studies import ROOT, run

from qsweep._jit.simd import WIDE

HELPER = "from toy.native.compiler import helper\n\n@helper\ndef scaled(x):\n    return {} * x\n"
MAIN = """\
import gc

gc.disable()  # to start sooner
from numba import float64, int64
from toy.methods.helpers import scaled
from toy.native.compiler import entry_point

def whole(x):
    return scaled(x)

def real(x):
    return scaled(x) / 2

kernels = entry_point(whole, int64), entry_point(real, float64)
print(kernels[0](7), kernels[1](1), sum(kernel.stats.cache_misses.total() for kernel in kernels))
"""
COMMAND = [sys.executable, "-B", "-m", "toy.main"]
COMPILED, LOADED = ["21", "1.5", "2"], ["21", "1.5", "0"]


@pytest.fixture
def toy(tmp_path, monkeypatch):
    """Run a package of two kernels in a process of its own."""
    for folder in ("native", "methods"):
        (tmp_path / "toy" / folder).mkdir(parents=True)
    for name in ("compiler.py", "kernel_cache.py"):
        source = (ROOT / "src/qsweep/_jit" / name).read_text()
        own = "from toy.native import kernel_cache\nfrom qsweep._jit import "
        source = source.replace("from qsweep._jit import kernel_cache, ", own)
        (tmp_path / "toy/native" / name).write_text(source)
    (tmp_path / "toy/methods/helpers.py").write_text(HELPER.format(3))
    (tmp_path / "toy/main.py").write_text(MAIN)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("NUMBA_CACHE_DIR", raising=False)
    return lambda **env: run(COMMAND, tmp_path, env=env).split()


def test_concurrent_first_starts_serve_another_install_until_a_source_changes(toy, tmp_path):
    starts = [subprocess.Popen(COMMAND, cwd=tmp_path, stdout=subprocess.PIPE) for _ in range(6)]
    assert {tuple(start.communicate()[0].split()[:2]) for start in starts} == {(b"21", b"1.5")}
    assert [path.suffix for path in tmp_path.glob("cache/*/*/*")] == [".kernel"] * 2
    shutil.copytree(tmp_path / "toy", tmp_path / "other/toy", copy_function=shutil.copy)
    assert run(COMMAND, tmp_path / "other").split() == LOADED
    (tmp_path / "toy/methods/helpers.py").write_text(HELPER.format(4))
    assert toy() == ["28", "2.0", "2"]
    (tmp_path / "toy/methods/plain.py").write_text("NO_KERNEL = 'is here'")
    assert toy() == ["28", "2.0", "0"]


def test_each_cpu_and_level_of_optimisation_has_its_own_code_outside_the_install(toy, tmp_path):
    before = sorted((tmp_path / "toy").rglob("*"))
    assert toy(NUMBA_OPT="0") == toy() == toy(NUMBA_CPU_NAME="generic") == COMPILED
    assert toy() == toy(NUMBA_CPU_NAME="generic") == LOADED
    assert toy(XDG_CACHE_HOME=os.devnull) == COMPILED
    assert sorted((tmp_path / "toy").rglob("*")) == before


def test_the_real_kernels_are_right_at_the_other_width_and_without_avx():
    """LLVM lowers vectors of any width on any CPU."""
    files = [
        "tests/engines/solvers/gd/test_exact_descent.py",
        "tests/engines/objectives/test_few_units.py",
        "tests/engines/solvers/sgd/test_optimisers.py",
        "tests/engines/objectives/test_rank_one_kernels.py",
    ]
    files += ["tests/engines/solvers/flow/test_gradient_flow.py"] * ("QSWEEP_SLOW" in os.environ)
    chosen = "exact_descent.py or (gradient_flow.py and (not time_matches_scipy or 0-7-))"
    chosen += " or full_batches or rank_one_kernels.py or between_its_steps"
    code = (
        "import sys, pytest; from qsweep._jit import compiler as jit; "
        f"jit.cpu_features = lambda: {'' if WIDE else '+avx512f'!r}; "
        "sys.exit(pytest.main(sys.argv[1:]))"
    )
    command = [sys.executable, "-c", code, "-q", *files, "-k", chosen]
    assert " passed" in run(command, ROOT, env={"NUMBA_CPU_NAME": "generic"})
