"""The users' code and arrays that a study's jobs need, which its store keeps by their content."""

import contextlib
import hashlib
import io
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from qsweep._util import late_files
from qsweep._util.errors import QsweepError
from qsweep.model import array_files
from qsweep.model.array_files import ArrayFile
from qsweep.plugins.bundle import Bundle
from qsweep.store.identity import RunSpec
from qsweep.store.shards import Store


def _zip_name(data: bytes) -> str:
    return f"code/{hashlib.sha256(data).hexdigest()[:24]}.zip"


def code_name(code: Bundle) -> str | None:
    """Its place in the store."""
    return _zip_name(code.to_zip()) if code.modules else None


def _files(specs: Iterable[RunSpec]) -> dict[str, ArrayFile]:
    own = (value for spec in specs for value in spec.own.values())
    return {f"arrays/{file.digest}.npy": file for file in own if isinstance(file, ArrayFile)}


def keep(store: Store, code: Bundle, specs: Iterable[RunSpec]) -> None:
    """This also mends a copy that has been damaged."""

    def put(name: str, data: bytes) -> None:
        if store.read(store.root / name) != data:
            store.write(store.root / name, data)

    if name := code_name(code):
        put(name, code.to_zip())
    for name, record in code.records.items():
        put(name, record.encode())
    for name, file in _files(specs).items():
        np.save(buffer := io.BytesIO(), file.values)
        put(name, buffer.getvalue())


def _fetch(path: Path) -> bytes:
    late_files.wait_for(path)
    return Store.read(path) or b""


def _changed(path: Path) -> QsweepError:
    return QsweepError(f"{path} is missing or has changed; start the sweep again to restore it")


@contextlib.contextmanager
def provided(store: Store, code: str | None, specs: Iterable[RunSpec]) -> Iterator[None]:
    """Meanwhile, this process has the plugins and the arrays as they were at the launch."""
    for name, file in _files(specs).items():
        try:
            values = np.load(io.BytesIO(_fetch(store.root / name)), allow_pickle=False)
        except (ValueError, EOFError):
            raise _changed(store.root / name) from None
        if array_files.digest_of(values) != file.digest:
            raise _changed(store.root / name)
        array_files.FETCHED[file.digest] = values
    if code is None:
        yield
        return
    if _zip_name(data := _fetch(store.root / code)) != code:
        raise _changed(store.root / code)
    bundle = Bundle.from_zip(data)
    folder = Path(bundle.working_folder)  # where a piece looks for files of its own
    with contextlib.chdir(folder if folder.is_dir() else "."):
        bundle.run()
        with bundle.serving():
            yield
