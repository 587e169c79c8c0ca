"""Kernels read a Reference's fields as Python does."""

import gc
from typing import Any, NamedTuple

import numpy as np
import pytest

from qsweep import QsweepError
from qsweep._jit import struct_references
from qsweep._jit.compiler import Kernel
from qsweep._jit.struct_references import Reference


class Inner(NamedTuple):
    pair: tuple[float, float]
    cube: Any
    flag: bool


class Outer(NamedTuple):
    count: int
    inner: Inner
    key: np.uint64
    record: Any
    out: Any


@Kernel
def read(given, i, j):
    inner, out = given.inner, given.out
    out[0], out[1], out[2], out[3] = given.count, inner.pair[1], inner.flag, given.key
    out[4], out[5], out[6] = inner.cube[i, j, -1], inner.cube[i].T[0, j], inner.cube.size
    given.record[0].steps += 1
    return 0


def example(cube, flag=True):
    record = np.zeros(1, [("rate", "f8"), ("steps", "i8")])
    return Outer(-3, Inner((0.5, 0.25), cube, flag), np.uint64(2**63), record, np.zeros(7))


@pytest.mark.parametrize("precision", [np.float64, np.float32])
def test_every_kind_of_field(precision):
    rng = np.random.default_rng(0)
    for shape in rng.integers(1, 6, (20, 3)):
        cube, (i, j, _) = rng.random(shape, precision), map(int, rng.integers(shape))
        given = example(cube, flag=bool(i % 2))
        read(Reference(given), i, j)
        expected = [-3, 0.25, i % 2, 2.0**63, cube[i, j, -1], cube[i, j, 0], cube.size]
        assert (given.out.tolist(), given.record["steps"][0]) == (expected, 1)


def test_fields_are_assigned_by_name_at_any_depth():
    given = example(np.ones((2, 2, 2)))
    reference = Reference(given)
    reference.assign(count=4, pair=(1.0, 2.0), cube=np.full((9, 99, 99), 7.0))
    gc.collect()
    read(reference, 0, 0)
    assert given.out.tolist() == [4, 2, 1, 2.0**63, 7, 7, 9 * 99 * 99]
    for wrong in ({"count": 0.5}, {"cube": np.ones((2, 2))}, {"pair": (1.0,)}):
        with pytest.raises(TypeError, match="has the type"):
            reference.assign(**wrong)


def test_a_reference_keeps_its_arrays_and_sees_their_changes():
    given = example(np.ones((9, 99, 99)))
    reference, out = Reference(given), given.out
    given.inner.cube[0, 0] = 5
    del given
    gc.collect()
    read(reference, 0, 0)
    assert out[4] == 5


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"cube": np.ones((4, 4, 4))[:, ::2]}, "contiguous arrays, and Outer.inner.cube is not"),
        ({"cube": np.ones((2, 3, 4)).T}, "contiguous arrays, and Outer.inner.cube is not"),
        ({"cube": np.ma.ones((2, 3, 4))}, "Outer.inner.cube, which is a MaskedArray"),
        ({"flag": "yes"}, "Outer.inner.flag, which is a str"),
        ({"pair": (np.ones(2), np.ones(2))}, "only of numbers, and Outer.inner.pair is not"),
    ],
)
def test_what_a_kernel_would_misread_is_refused_by_name(fields, message):
    given = example(np.ones((2, 2, 2)))
    with pytest.raises(QsweepError, match=message):
        Reference(given._replace(inner=given.inner._replace(**fields)))


@pytest.mark.parametrize(("offset", "step"), [("_DATA", 1), ("_DATA", -1), ("_SHAPE", 1)])
def test_another_layout_of_arrays_is_a_clear_error(monkeypatch, offset, step):
    monkeypatch.setattr(struct_references, offset, getattr(struct_references, offset) + step)
    with pytest.raises(QsweepError, match=f"cannot read the arrays of NumPy {np.__version__}"):
        struct_references._check_offsets()
