"""The store: finished work, filed by its settings, whatever job computed it.

A shelf is a folder of immutable shards for one Subject. A shard's name holds its range of
seeds and a checksum of its bytes, so workers never collide and damage is always seen.
"""

import contextlib
import hashlib
import io
import json
import logging
import re
import uuid
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from qsweep._util.errors import QsweepError
from qsweep.engines.recording import NOTHING, Recording
from qsweep.store import atomic_files, corrections, format_versions, provenance, schemas
from qsweep.store.arrow_conversion import to_arrow
from qsweep.store.identity import RunSpec
from qsweep.store.provenance import Origin

log = logging.getLogger("qsweep")
_SHARD_NAME = re.compile(r"(\d+)-(\d+)-([0-9a-f]{24})\.parquet")
_MISPLACED = "belongs to other settings"
_STREAMS, _RESULTS = "streams.txt", ("runs", "certificates", "checkpoints")


def _checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:24]


class Store:
    """The store under a study's output. If `repair`, damaged files are moved aside when met."""

    def __init__(self, output: Path, repair: bool = False, quiet: bool = False) -> None:
        self.root, self._repair, self._quiet = output / "store", repair, quiet
        self.damaged: dict[Path, str] = {}  # with what is wrong
        self._marker = self.root / "format.json"
        self._marked = False
        text = self.read(self._marker)
        if text is not None:
            try:
                version = int(json.loads(text)["format_version"])
            except (ValueError, KeyError, TypeError):
                self.set_aside(self._marker)  # each shard states its format too
            else:
                format_versions.refuse_newer(version, self._marker)
                self._marked = version == format_versions.current()

    def check_streams(self) -> bool:
        """Refuse to mix other random streams into the store. Returns whether it has none yet."""
        named = self.read(self.root / _STREAMS)
        if named is None and not any((self.root / kind).is_dir() for kind in _RESULTS):
            return True
        if (named or provenance.USUAL.encode()).strip() != provenance.fingerprint().encode():
            raise QsweepError(
                f"NumPy {np.__version__} draws other random numbers than those that filled "
                f"{self.root}, so a seed would stand for two instances; install the NumPy that "
                "its summary.md names, or choose another output"
            )
        return False

    def write(self, path: Path, data: bytes) -> None:
        """Add a file, after raising the store's format to ours."""
        if self.check_streams() and provenance.fingerprint() != provenance.USUAL:
            atomic_files.write(self.root / _STREAMS, provenance.fingerprint() + "\n")
        if not self._marked:
            atomic_files.write(
                self._marker, json.dumps({"format_version": format_versions.current()}) + "\n"
            )
            self._marked = True
        atomic_files.write(path, data)

    @staticmethod
    def read(path: Path) -> bytes | None:
        try:
            return path.read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise QsweepError(f"cannot read {path}: {error.strerror}") from None

    def set_aside(self, path: Path, why: str = "is damaged") -> None:
        if path in self.damaged:
            return
        self.damaged[path] = why
        if not self._repair:
            if not self._quiet:
                log.warning("%s %s; the workflow sets it aside and computes it again", path, why)
            return
        target = self.root / "damaged" / f"{path.parent.name}-{uuid.uuid4().hex[:6]}-{path.name}"
        try:
            target.parent.mkdir(exist_ok=True)
            path.rename(target)
        except FileNotFoundError:
            return  # another worker was first
        except OSError as error:
            raise QsweepError(f"cannot set {path} aside: {error.strerror}") from None
        log.warning("%s %s; moved to %s", path, why, target)

    def read_shard(self, shard: "Shard") -> bytes | None:
        data = self.read(shard.path)
        if data is not None and _checksum(data) != shard.checksum:
            self.set_aside(shard.path)
            return None
        return data

    def read_checkpoint(self, path: Path) -> bytes | None:
        data = self.read(path)
        if data is not None and _checksum(data[:-24]).encode() != data[-24:]:
            self.set_aside(path)
            return None
        return data

    def specs(self) -> Iterator[RunSpec]:
        """Of every shelf that has a sound shard: runs, then certificates."""
        for folder in [*sorted(self.root.glob("runs/*/")), *sorted(self.root.glob("cert*/*/"))]:
            for shard in _shards(folder):
                if (data := self.read_shard(shard)) is None:
                    continue
                about = schemas.description(pq.read_schema(pa.BufferReader(data)))
                format_versions.refuse_newer(about["format_version"], shard.path)
                spec = _spec(about["settings"])
                if spec and folder == self.root / spec.kind / spec.key:
                    yield spec
                    break
                self.set_aside(shard.path, _MISPLACED)

    def shard_set(self, spec: RunSpec, recording: Recording = NOTHING) -> "ShardSet":
        return ShardSet(self, spec, recording if spec.training else NOTHING)


class Shard(NamedTuple):
    first_seed: int
    last_seed: int
    checksum: str
    path: Path

    def overlaps(self, first_seed: int, last_seed: int) -> bool:
        return self.first_seed <= last_seed and self.last_seed >= first_seed


def _shards(folder: Path) -> list[Shard]:
    paths = folder.iterdir() if folder.is_dir() else []
    named = [(_SHARD_NAME.fullmatch(path.name), path) for path in paths]
    return sorted(Shard(int(m[1]), int(m[2]), m[3], path) for m, path in named if m)


def _spec(settings: Mapping[str, Any]) -> RunSpec | None:
    try:
        return RunSpec.from_settings(settings)
    except QsweepError:
        return None


class ShardSet:
    """The results and checkpoints of one Subject. Those that lack the `recording` are not seen."""

    def __init__(self, store: Store, spec: RunSpec, recording: Recording) -> None:
        self._store, self.spec, self.recording = store, spec, recording
        self._schema = schemas.shard(spec.kind, recording)
        self._folder = store.root / spec.kind / spec.key
        self._settings = spec.settings()
        self.origins: dict[Shard, Origin] = {}  # of those that have been read

    def shards(self) -> list[Shard]:
        return _shards(self._folder)

    def read(self, shard: Shard, columns: Sequence[str] | None = None) -> pa.Table | None:
        """The shard's valid rows as an Arrow table of today's format. None if it is of no use."""
        data = self._store.read_shard(shard)
        return None if data is None else self.decode(shard, data, columns)

    def decode(self, shard: Shard, data: bytes, columns: Sequence[str] | None) -> pa.Table | None:
        file = pq.ParquetFile(pa.BufferReader(data))
        about, spec = schemas.description(file.schema_arrow), self.spec
        format_versions.refuse_newer(about["format_version"], shard.path)
        if about["settings"] != self._settings and not self._owns(about["settings"]):
            self._store.set_aside(shard.path, _MISPLACED)
            return None
        if self.recording.record and not Recording.from_dict(about).covers(self.recording):
            return None
        self.origins[shard] = Origin.of(about)
        later = corrections.since(about["numerics_version"], spec)
        columns = columns or self._schema.names
        recent = about["format_version"] == format_versions.current() and not later
        if recent and set(columns).issubset(file.schema_arrow.names):
            return file.read(columns, use_threads=False).replace_schema_metadata()
        table = format_versions.upgrade_shard(file.read(use_threads=False), spec.kind, about)
        table = format_versions.conform(table, self._schema)
        table = corrections.still_valid(table, spec, later) if later else table
        return table.select(columns)

    def _owns(self, settings: Mapping[str, Any]) -> bool:
        """Another release may list more settings or fewer, at their implied values."""
        spec = _spec(settings)
        return spec is not None and spec.key == self.spec.key

    def scan(self, first_seed: int, last_seed: int, columns: Sequence[str]) -> Iterator[pa.Table]:
        """The results in the sound shards that may hold seeds in this range. Errors are none."""
        for shard in self.shards():
            if shard.overlaps(first_seed, last_seed):
                table = self.read(shard, [*columns, "error"])
                if table is not None:
                    errors = table["error"]
                    clean = errors.null_count == len(table)
                    yield table if clean else table.filter(errors.is_null())

    def add(self, rows: Sequence[Mapping[str, Any]]) -> None:
        """Store rows as one shard, then drop the checkpoints of those that have no error."""
        schema = schemas.described(self._schema, self._settings, **self.recording.to_dict())
        columns = [to_arrow([row.get(field.name) for row in rows], field.type) for field in schema]
        buffer = io.BytesIO()
        pq.write_table(
            pa.Table.from_arrays(columns, schema=schema),
            buffer,
            use_dictionary=["outcome", "curve_time.list.element"],
            write_statistics=False,
        )
        self.put(buffer.getvalue(), [row["seed"] for row in rows])
        finished = {(row["seed"], row["n"]) for row in rows if "error" not in row}
        for seed, n in self.checkpoints() & finished:
            with contextlib.suppress(OSError):
                self._checkpoint(seed, n).unlink()

    def put(self, data: bytes, seeds: Sequence[int]) -> None:
        name = f"{min(seeds)}-{max(seeds)}-{_checksum(data)}.parquet"
        self._store.write(self._folder / name, data)

    def _checkpoint(self, seed: int, n: int) -> Path:
        return self._store.root / "checkpoints" / self._folder.name / f"{seed}-{n}.state"

    def checkpoints(self) -> set[tuple[int, int]]:
        """The (seed, n) that were saved midway."""
        names = (path.name for path in self._checkpoint(0, 0).parent.glob("*.state"))
        matches = (re.fullmatch(r"(\d+)-(\d+)\.state", name) for name in names)
        return {(int(match[1]), int(match[2])) for match in matches if match}

    def save_checkpoint(self, seed: int, n: int, arrays: Mapping[str, Any]) -> None:
        """Two workers on one run follow the same path, so either one's state will do."""
        buffer = io.BytesIO()
        versions = {
            "format_version": format_versions.current(),
            "numerics_version": corrections.current(),
        }
        owner = f"{self.spec.key} {seed} {n}"
        recording = json.dumps(self.recording.to_dict())
        about: dict[str, Any] = {"owner": owner, "recording": recording, **versions}
        np.savez(buffer, allow_pickle=False, **arrays, **about)
        data = buffer.getvalue()
        self._store.write(self._checkpoint(seed, n), data + _checksum(data).encode())

    def load_checkpoint(self, seed: int, n: int) -> dict[str, Any] | None:
        path = self._checkpoint(seed, n)
        data = self._store.read_checkpoint(path)
        if data is None:
            return None
        with np.load(io.BytesIO(data[:-24])) as saved:
            arrays = dict(saved)
        version = int(arrays.pop("format_version", 1))
        format_versions.refuse_newer(version, path)
        owner = f"{self.spec.key} {seed} {n}"
        if str(arrays.pop("owner", owner)) != owner:  # format 1 names none
            self._store.set_aside(path, _MISPLACED)
            return None
        recorded = Recording.from_dict(json.loads(str(arrays.pop("recording", "{}"))))
        own = self.recording
        held, wanted = ((one.kept, one.own, one.record_times) for one in (recorded, own))
        if own.record and held != wanted:
            return None
        later = corrections.since(int(arrays.pop("numerics_version", 1)), self.spec)
        arrays = format_versions.upgrade_checkpoint(arrays, version)
        return None if any(c.checkpoint(self.spec, arrays) for c in later) else arrays
