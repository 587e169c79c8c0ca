"""Copying a study's plugin files and array files into its store, and loading them in jobs.

The copies are named by a hash of their content. Jobs use the copies, so editing the originals does
not affect a sweep that has been launched.
"""

import contextlib
import hashlib
import io
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from qsweep._util import file_latency
from qsweep._util.errors import QsweepError
from qsweep.model import array_files
from qsweep.model.array_files import ArrayFile
from qsweep.plugins.source_bundle import Bundle
from qsweep.store.run_identity import RunSpec
from qsweep.store.shards import Store


def _zip_name(data: bytes) -> str:
    """Return the path within the store for a zip of plugin files, from a hash of its bytes."""
    return f"code/{hashlib.sha256(data).hexdigest()[:24]}.zip"


def code_name(code: Bundle) -> str | None:
    """Return the path within the store of the zipped plugin files, or None if there are none."""
    return _zip_name(code.to_zip()) if code.modules else None


def _array_files(specs: Iterable[RunSpec]) -> dict[str, ArrayFile]:
    """Return the teacher and input files that the run specs use, by their path within the store."""
    custom_settings = (value for spec in specs for value in spec.custom_settings.values())
    return {
        f"arrays/{file.digest}.npy": file for file in custom_settings if isinstance(file, ArrayFile)
    }


def keep(store: Store, code: Bundle, specs: Iterable[RunSpec]) -> None:
    """Copy into the store the plugin files, their new version records and the specs' arrays.

    A copy that is already there is rewritten only if it differs, which repairs a damaged one.
    """

    def put(name: str, data: bytes) -> None:
        if store.read(store.root / name) != data:
            store.write(store.root / name, data)

    if name := code_name(code):
        put(name, code.to_zip())
    for name, record in code.records.items():
        put(name, record.encode())
    for name, file in _array_files(specs).items():
        np.save(buffer := io.BytesIO(), file.values)
        put(name, buffer.getvalue())


def _fetch(path: Path) -> bytes:
    """Return a file's bytes, waiting for it on a shared file system, or b"" if it never comes."""
    file_latency.wait_for(path)
    return Store.read(path) or b""


def _missing_or_changed(path: Path) -> QsweepError:
    """Return the error for a copy in the store that is missing or does not match its hash."""
    return QsweepError(f"{path} is missing or has changed; start the sweep again to restore it")


@contextlib.contextmanager
def load_staged(store: Store, code: str | None, specs: Iterable[RunSpec]) -> Iterator[None]:
    """Load the store's copies of the plugin files and arrays, for use in a `with` block.

    The process then has them as they were at the sweep's launch. A copy that is missing or has
    changed raises QsweepError.

    Args:
        store: The store into which `keep` has copied them.
        code: The path within the store of the zipped plugin files, or None if there are none.
        specs: The run specs whose teacher and input files are needed.
    """
    for name, file in _array_files(specs).items():
        try:
            values = np.load(io.BytesIO(_fetch(store.root / name)), allow_pickle=False)
        except (ValueError, EOFError):
            raise _missing_or_changed(store.root / name) from None
        if array_files.digest_of(values) != file.digest:
            raise _missing_or_changed(store.root / name)
        array_files.FETCHED[file.digest] = values
    if code is None:
        yield
        return
    if _zip_name(data := _fetch(store.root / code)) != code:
        raise _missing_or_changed(store.root / code)
    bundle = Bundle.from_zip(data)
    folder = Path(bundle.working_folder)  # a plugin's relative paths start from here
    with contextlib.chdir(folder if folder.is_dir() else "."):
        bundle.run()
        with bundle.serving():
            yield
