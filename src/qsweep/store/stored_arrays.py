"""The store's copies of users' teacher and input files, which are named by their digests."""

import io
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from qsweep._util import file_latency
from qsweep._util.errors import QsweepError
from qsweep.model import array_files
from qsweep.model.array_files import ArrayFile
from qsweep.store.run_identity import RunSpec
from qsweep.store.shards import Store


def used_by(specs: Iterable[RunSpec]) -> dict[str, ArrayFile]:
    """Return the teacher and input files that the run specs use, by their path within the store."""
    custom_settings = (value for spec in specs for value in spec.custom_settings.values())
    return {
        f"arrays/{file.digest}.npy": file for file in custom_settings if isinstance(file, ArrayFile)
    }


def fetch(path: Path) -> bytes:
    """Return a file's bytes, waiting for it on a shared file system, or b"" if it never comes."""
    file_latency.wait_for(path)
    return Store.read(path) or b""


def missing_or_changed(path: Path) -> QsweepError:
    """Return the error for a copy in the store that is missing or does not match its hash."""
    return QsweepError(f"{path} is missing or has changed; start the sweep again to restore it")


def load_arrays(root: Path, specs: Iterable[RunSpec]) -> None:
    """Load the arrays that the run specs use from the store in the folder `root`.

    A copy that is missing or has changed raises QsweepError.
    """
    for name, file in used_by(specs).items():
        try:
            values = np.load(io.BytesIO(fetch(root / name)), allow_pickle=False)
        except (ValueError, EOFError):
            raise missing_or_changed(root / name) from None
        if array_files.digest_of(values) != file.digest:
            raise missing_or_changed(root / name)
        array_files.FETCHED[file.digest] = values
