"""Reading a user's `teacher_file` or `inputs_file`, and identifying it by a hash of its array."""

import functools
import hashlib
import os
import warnings
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np

from qsweep._util.array_types import Array
from qsweep._util.errors import QsweepError
from qsweep._util.text_encoding import decode
from qsweep.model import array_checks
from qsweep.plugins.plugin_registry import as_tuples

MAX_BYTES = 4e9
# The arrays that this job has loaded from the store, by their digests.
FETCHED: dict[str, Array] = {}


def digest_of(values: Array) -> str:
    """Return a hash of an array's shape and bytes, as 24 hexadecimal digits."""
    digest = hashlib.sha256(repr(values.shape).encode())
    digest.update(values.data)
    return digest.hexdigest()[:24]


def _read(path: Path) -> np.ndarray:
    """Return the array in a .npy, .npz or delimited text file, or raise a ValueError."""
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"it is over {MAX_BYTES / 1e9:g} GB")
    if path.suffix.lower() == ".npy":
        return np.asarray(np.load(path, allow_pickle=False))
    if path.suffix.lower() == ".npz":
        with np.load(path, allow_pickle=False) as archive:
            if len(archive) != 1:
                raise ValueError(f"it must hold one array, and holds {list(archive)}")
            return np.asarray(archive[archive.files[0]])
    lines = [line.rstrip(" \t,;") for line in decode(path.read_bytes(), "it").split("\n")]
    rows = [line for line in lines if line and not line.startswith("# ")]  # #N/A is no comment
    delimiter = next((mark for mark in ";," if rows and mark in rows[0]), None)
    try:
        with warnings.catch_warnings(action="ignore"):  # of an empty file, which is refused later
            table = np.loadtxt(rows, delimiter=delimiter, comments=None, ndmin=2, quotechar='"')
    except ValueError as error:
        raise ValueError(f"it must hold only numbers, with decimal points: {error}") from None
    for line, name in [(table[:1], "row"), (table.T[:1], "column")]:
        if line.size > 2 and (line == np.arange(line.size)).all():
            raise ValueError(
                f"its first {name} is 0, 1, 2, …, like the labels that pandas writes; leave those "
                "out or, if they are data, use a .npy file"
            )
    return table


@dataclass(frozen=True)
class ArrayFile:
    """A reference to a user's file of teachers or inputs, identified by the array's digest.

    The reference can be stored and read back without the array. `bound` holds the array if this
    process read the file.
    """

    digest: str
    shape: tuple[int, ...]
    name: str = field(compare=False)  # the path as the user gave it
    bound: Array | None = field(default=None, compare=False, repr=False)

    def __str__(self) -> str:
        return self.name

    @classmethod
    def read(cls, key: str, value: object) -> Self | None:
        """Read and check the file whose path is `value`, for the config key `key`.

        A `teacher_file` gives a stack of d × d teachers, and an `inputs_file` gives n × d inputs. A
        `value` that is None or already an `ArrayFile` is returned unchanged.
        """
        if value is None or isinstance(value, cls):
            return value
        if not isinstance(value, str | os.PathLike):
            raise QsweepError(f"{key}: must be the path of a .npy, .npz, .csv or text file")
        name = os.fspath(value)
        try:
            given = _read(Path(name).expanduser())
        except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
            reason = getattr(error, "strerror", None) or error
            raise QsweepError(f"{key}: cannot read {name}: {reason}") from None
        if key == "inputs_file":
            values = array_checks.checked(f"{key}: {name}", given, "n", "d")
        else:
            stack = given[None] if given.ndim == 2 else given
            d = array_checks.checked(f"{key}: {name}", stack, "teachers", "d", "d").shape[1]
            values = np.array(
                [array_checks.checked_psd(f"{key}: {name}", one, d)[0] for one in stack]
            )
        return cls(digest_of(values), values.shape, name, values)

    @property
    def values(self) -> Array:
        """The file's array, as it was read here or fetched from the store."""
        array = FETCHED.get(self.digest) if self.bound is None else self.bound
        if array is None:
            raise QsweepError(f"this needs the array of {self.name}, which is not loaded here")
        return array

    @functools.cached_property
    def rank(self) -> int:
        """The highest numerical rank among the teachers in a `teacher_file`."""
        return max(array_checks.checked_psd("", one, len(one))[1].least for one in self.values)

    def identity(self) -> str:
        """Return the array's digest, which stands for the file in a run's hash."""
        return self.digest

    def to_dict(self) -> dict[str, object]:
        """Return the reference, without the array, as a dict for JSON that `from_dict` reads."""
        return {"name": self.name, "digest": self.digest, "shape": list(self.shape)}

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> Self:
        return cls(saved["digest"], as_tuples(saved["shape"]), saved["name"])
