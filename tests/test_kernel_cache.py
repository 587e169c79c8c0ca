"""The cache of compiled code. Most cases use a toy kernel, compiled as the real ones are."""

import os
import shutil
import subprocess
import sys

import pytest
from studies import ROOT, run

HELPER = "from .native.jit import helper\n\n@helper\ndef scaled(x):\n    return {} * x\n"
MAIN = """\
from numba import float64, int64
from toy.helpers import scaled
from toy.native import jit

def whole(x):
    return scaled(x)

def real(x):
    return scaled(x) / 2

kernels = jit.entry_point(whole, int64), jit.entry_point(real, float64)
hits = sum(sum(kernel.stats.cache_hits.values()) for kernel in kernels)
print(kernels[0](7), kernels[1](1), hits)
"""
COMMAND = [sys.executable, "-B", "-m", "toy.main"]


@pytest.fixture
def toy(tmp_path, monkeypatch):
    (tmp_path / "toy/native").mkdir(parents=True)
    for name in ("jit.py", "cache.py"):
        source = (ROOT / "src/qsweep/engines/native" / name).read_text()
        own = source.replace("qsweep.engines.native import", "toy.native import")
        (tmp_path / "toy/native" / name).write_text(own)
    (tmp_path / "toy/helpers.py").write_text(HELPER.format(3))
    (tmp_path / "toy/main.py").write_text(MAIN)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("NUMBA_CACHE_DIR", raising=False)
    return lambda **env: run(COMMAND, tmp_path, env=env).split()


def test_concurrent_first_starts(toy, tmp_path):
    starts = [subprocess.Popen(COMMAND, cwd=tmp_path, stdout=subprocess.PIPE) for _ in range(6)]
    assert {tuple(start.communicate()[0].split()[:2]) for start in starts} == {(b"21", b"1.5")}
    assert toy() == ["21", "1.5", "2"]


def test_an_edit_in_another_file_recompiles(toy, tmp_path):
    toy()
    (tmp_path / "toy/helpers.py").write_text(HELPER.format(4))
    assert toy() == ["28", "2.0", "0"]


def test_an_edit_in_a_subfolder_recompiles(toy, tmp_path):
    (tmp_path / "toy/methods").mkdir()
    (tmp_path / "toy/helpers.py").write_text("from .methods.deep import scaled\n")
    for factor in (3, 4):
        (tmp_path / "toy/methods/deep.py").write_text(HELPER.format(factor).replace(" .", " .."))
        assert toy()[0] == str(7 * factor)


def test_another_install_shares_the_code(toy, tmp_path):
    toy()
    shutil.copytree(tmp_path / "toy", tmp_path / "other/toy", copy_function=shutil.copy)
    assert run(COMMAND, tmp_path / "other").split() == ["21", "1.5", "2"]


def test_each_cpu_has_its_own_code(toy):
    toy()
    assert toy(NUMBA_CPU_NAME="generic") == ["21", "1.5", "0"]
    assert toy() == toy(NUMBA_CPU_NAME="generic") == ["21", "1.5", "2"]


def test_nothing_is_written_to_the_install_and_no_cache_is_needed(toy, tmp_path):
    before = sorted((tmp_path / "toy").rglob("*"))
    assert toy()[:2] == toy(XDG_CACHE_HOME=os.devnull)[:2] == ["21", "1.5"]
    assert sorted((tmp_path / "toy").rglob("*")) == before


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
def test_a_damaged_cache_heals(toy, tmp_path, suffix):
    toy()
    for path in tmp_path.rglob(f"*.{suffix}"):
        path.write_bytes(path.read_bytes()[:40])
    assert toy()[:2] == toy()[:2] == ["21", "1.5"]
    assert toy()[2] == "2"


def test_the_real_kernels_are_right_at_the_other_width_and_without_avx():
    """LLVM lowers vectors of any width on any CPU."""
    from qsweep.engines.native.intrinsics import WIDE

    files = ["tests/test_exact_descent.py", "tests/test_optimisers.py"]
    files += ["tests/test_flow.py"] * ("QSWEEP_SLOW" in os.environ)
    chosen = "exact_descent.py or (flow.py and (not time_matches_scipy or 0-7-)) or full_batches"
    code = (
        "import sys, pytest; from qsweep.engines.native import jit; "
        f"jit.cpu_features = lambda: {'' if WIDE else '+avx512f'!r}; "
        "sys.exit(pytest.main(sys.argv[1:]))"
    )
    command = [sys.executable, "-c", code, "-q", *files, "-k", chosen]
    assert " passed" in run(command, ROOT, env={"NUMBA_CPU_NAME": "generic"})


def test_no_size_compiles_anything_new():
    from qsweep import Instance, train
    from qsweep.engines.course import review
    from qsweep.engines.methods.exact import descend
    from qsweep.engines.methods.implicit import leap

    train(Instance.draw(2, 1, 5))
    before = [len(kernel.compiled) for kernel in (descend, leap, review)]
    for d, n in [(3, 5), (9, 31), (4, 200)]:
        train(
            Instance.draw(d, 1, n, label_noise=n % 2), threshold=1, weight_decay=0, record=["mse"]
        )
    assert [len(kernel.compiled) for kernel in (descend, leap, review)] == before
