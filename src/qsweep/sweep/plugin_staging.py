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

from qsweep.plugins.source_bundle import Bundle
from qsweep.store import stored_arrays
from qsweep.store.run_identity import RunSpec
from qsweep.store.shards import Store


def _zip_name(data: bytes) -> str:
    """Return the path within the store for a zip of plugin files, from a hash of its bytes."""
    return f"code/{hashlib.sha256(data).hexdigest()[:24]}.zip"


def code_name(code: Bundle) -> str | None:
    """Return the path within the store of the zipped plugin files, or None if there are none."""
    return _zip_name(code.to_zip()) if code.modules else None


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
    for name, file in stored_arrays.used_by(specs).items():
        np.save(buffer := io.BytesIO(), file.values)
        put(name, buffer.getvalue())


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
    stored_arrays.load_arrays(store.root, specs)
    if code is None:
        yield
        return
    if _zip_name(data := stored_arrays.fetch(store.root / code)) != code:
        raise stored_arrays.missing_or_changed(store.root / code)
    bundle = Bundle.from_zip(data)
    folder = Path(bundle.working_folder)  # a plugin's relative paths start from here
    with contextlib.chdir(folder if folder.is_dir() else "."):
        bundle.run()
        with bundle.serving():
            yield
