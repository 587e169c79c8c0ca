"""The store: finished runs, certificates and checkpoints on disk, filed by their settings.

A shard is a Parquet file of results that is never modified. A shard set is the folder of all the
shards of one run spec, whichever jobs computed them. A shard's file name holds its range of seeds
and a checksum of its bytes, so two workers never overwrite each other's results, and a damaged file
is always detected.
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
from qsweep.engines.recording_settings import NOTHING, Recording
from qsweep.store import atomic_files, corrected_bugs, format_versions, provenance, schemas
from qsweep.store.arrow_conversion import to_arrow
from qsweep.store.provenance import Origin
from qsweep.store.run_identity import RunSpec

log = logging.getLogger("qsweep")
_SHARD_NAME = re.compile(r"(\d+)-(\d+)-([0-9a-f]{24})\.parquet")
_MISPLACED = "belongs to other settings"
_STREAMS, _RESULTS = "streams.txt", ("runs", "certificates", "checkpoints")


def _checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:24]


class Store:
    """The folder `store` in a study's output, which holds all finished results and checkpoints.

    Opening a store of a newer format raises a QsweepError.

    Args:
        output: The study's output folder.
        repair: Whether to move each damaged file that is found to `store/damaged`. Otherwise the
            file is only skipped.
        quiet: Whether to skip damaged files without a warning, when `repair` is off.
    """

    def __init__(self, output: Path, repair: bool = False, quiet: bool = False) -> None:
        self.root, self._repair, self._quiet = output / "store", repair, quiet
        self.damaged: dict[Path, str] = {}  # each bad file that was found, and its fault
        self._marker = self.root / "format.json"
        self._marked = False
        text = self.read(self._marker)
        if text is not None:
            try:
                version = int(json.loads(text)["format_version"])
            except (ValueError, KeyError, TypeError):
                self.set_aside(self._marker)  # harmless: each shard states its own format
            else:
                format_versions.refuse_newer(version, self._marker)
                self._marked = version == format_versions.current()

    def check_streams(self) -> bool:
        """Raise a QsweepError if the store was filled with other random streams than this NumPy's.

        Mixing the two would let one seed stand for two different data sets.

        Returns:
            Whether the store is still empty, and so is not yet tied to any random streams.
        """
        recorded = self.read(self.root / _STREAMS)
        if recorded is None and not any((self.root / kind).is_dir() for kind in _RESULTS):
            return True
        if (recorded or provenance.USUAL.encode()).strip() != provenance.fingerprint().encode():
            raise QsweepError(
                f"NumPy {np.__version__} draws other random numbers than those that filled "
                f"{self.root}, so one seed would give two different data sets; install the "
                "NumPy version that the study's summary.md names, or choose another output"
            )
        return False

    def write(self, path: Path, data: bytes) -> None:
        """Write a file into the store atomically.

        Before that, check that NumPy draws the same random numbers as those that filled the store,
        and record the current format version in the store's `format.json`.
        """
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
        """Return the bytes of a file, or None if the file does not exist."""
        try:
            return path.read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise QsweepError(f"cannot read {path}: {error.strerror}") from None

    def set_aside(self, path: Path, why: str = "is damaged") -> None:
        """Record a bad file in `damaged` and, if the store repairs, move it to `store/damaged`.

        `why` is the fault, in words that follow the file's name in a warning.
        """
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
            return  # another worker has moved the file already
        except OSError as error:
            raise QsweepError(f"cannot move {path} to {target.parent}: {error.strerror}") from None
        log.warning("%s %s; moved to %s", path, why, target)

    def read_shard(self, shard: "Shard") -> bytes | None:
        """Return the bytes of a shard, or None if it is missing or fails its checksum."""
        data = self.read(shard.path)
        if data is not None and _checksum(data) != shard.checksum:
            self.set_aside(shard.path)
            return None
        return data

    def read_checkpoint(self, path: Path) -> bytes | None:
        """Return the bytes of a checkpoint, or None if it is missing or fails its checksum.

        The checksum is the last 24 bytes of the file, and is included in the result.
        """
        data = self.read(path)
        if data is not None and _checksum(data[:-24]).encode() != data[-24:]:
            self.set_aside(path)
            return None
        return data

    def specs(self) -> Iterator[RunSpec]:
        """Yield the run spec of every shard set with an intact shard: runs, then certificates."""
        for folder in [*sorted(self.root.glob("runs/*/")), *sorted(self.root.glob("cert*/*/"))]:
            for shard in _list_shards(folder):
                if (data := self.read_shard(shard)) is None:
                    continue
                about = schemas.description(pq.read_schema(pa.BufferReader(data)))
                format_versions.refuse_newer(about["format_version"], shard.path)
                spec = _parse_spec(about["settings"])
                if spec and folder == self.root / spec.kind / spec.key:
                    yield spec
                    break
                self.set_aside(shard.path, _MISPLACED)

    def shard_set(self, spec: RunSpec, recording: Recording = NOTHING) -> "ShardSet":
        """Return the shard set of a run spec, limited to runs that have the given recording."""
        return ShardSet(self, spec, recording if spec.training else NOTHING)


class Shard(NamedTuple):
    """One Parquet file of results in the store, with the seed range and checksum in its name."""

    first_seed: int
    last_seed: int
    checksum: str
    path: Path

    def overlaps(self, first_seed: int, last_seed: int) -> bool:
        """Return whether the shard's range of seeds meets this range. Both include their ends."""
        return self.first_seed <= last_seed and self.last_seed >= first_seed


def _list_shards(folder: Path) -> list[Shard]:
    """Return the shards in a folder, sorted by their first seed. Other files are ignored."""
    paths = folder.iterdir() if folder.is_dir() else []
    matches = [(_SHARD_NAME.fullmatch(path.name), path) for path in paths]
    return sorted(
        Shard(int(match[1]), int(match[2]), match[3], path) for match, path in matches if match
    )


def _parse_spec(settings: Mapping[str, Any]) -> RunSpec | None:
    """Return the run spec for a shard's stored settings, or None if the settings are invalid."""
    try:
        return RunSpec.from_settings(settings)
    except QsweepError:
        return None


class ShardSet:
    """The stored results and checkpoints of one run spec, with methods to read and add them.

    Args:
        store: The store that holds the files.
        spec: The settings that all the results share.
        recording: What must have been recorded along the runs. Shards and checkpoints that lack it
            are ignored.
    """

    def __init__(self, store: Store, spec: RunSpec, recording: Recording) -> None:
        self._store, self.spec, self.recording = store, spec, recording
        self._schema = schemas.shard(spec.kind, recording)
        self._folder = store.root / spec.kind / spec.key
        self._settings = spec.settings()
        self.origins: dict[Shard, Origin] = {}  # what computed each shard that has been read

    def shards(self) -> list[Shard]:
        """Return the shard files that are in this set's folder, sorted by their first seed."""
        return _list_shards(self._folder)

    def read(self, shard: Shard, columns: Sequence[str] | None = None) -> pa.Table | None:
        """Read a shard's valid rows as an Arrow table in the current format.

        The table has the given `columns`, or by default all. The result is None if the shard is
        missing or damaged, belongs to other settings, or lacks the wanted recording.
        """
        data = self._store.read_shard(shard)
        return None if data is None else self.decode(shard, data, columns)

    def decode(self, shard: Shard, data: bytes, columns: Sequence[str] | None) -> pa.Table | None:
        """Parse `data`, the bytes of a shard, into an Arrow table with these columns, or all.

        An older format is upgraded, and rows that a later correction to the numerics can affect are
        dropped. The result is None if the shard belongs to other settings, or lacks the wanted
        recording.
        """
        file = pq.ParquetFile(pa.BufferReader(data))
        about, spec = schemas.description(file.schema_arrow), self.spec
        format_versions.refuse_newer(about["format_version"], shard.path)
        if about["settings"] != self._settings and not self._is_same_spec(about["settings"]):
            self._store.set_aside(shard.path, _MISPLACED)
            return None
        if self.recording.record and not Recording.from_dict(about).covers(self.recording):
            return None
        self.origins[shard] = Origin.of(about)
        later_corrections = corrected_bugs.since(about["numerics_version"], spec)
        columns = columns or self._schema.names
        up_to_date = about["format_version"] == format_versions.current() and not later_corrections
        if up_to_date and set(columns).issubset(file.schema_arrow.names):
            return file.read(columns, use_threads=False).replace_schema_metadata()
        table = format_versions.upgrade_shard(file.read(use_threads=False), spec.kind, about)
        table = format_versions.conform(table, self._schema)
        table = (
            corrected_bugs.still_valid(table, spec, later_corrections)
            if later_corrections
            else table
        )
        return table.select(columns)

    def _is_same_spec(self, settings: Mapping[str, Any]) -> bool:
        """Return whether the settings stored in a shard describe this set's run spec.

        Keys are compared, because another release of qsweep may list more settings or fewer.
        """
        spec = _parse_spec(settings)
        return spec is not None and spec.key == self.spec.key

    def scan(self, first_seed: int, last_seed: int, columns: Sequence[str]) -> Iterator[pa.Table]:
        """Yield a table of results from each usable shard that overlaps this range of seeds.

        Each table has the given `columns` and `error`. Rows with an error are dropped. Rows with
        seeds outside the range are not.
        """
        for shard in self.shards():
            if shard.overlaps(first_seed, last_seed):
                table = self.read(shard, [*columns, "error"])
                if table is not None:
                    errors = table["error"]
                    clean = errors.null_count == len(table)
                    yield table if clean else table.filter(errors.is_null())

    def add(self, rows: Sequence[Mapping[str, Any]]) -> None:
        """Store the rows as one new shard, then delete the checkpoints of the error-free rows."""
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
        """Write an encoded shard into this set's folder, named by its seed range and checksum."""
        name = f"{min(seeds)}-{max(seeds)}-{_checksum(data)}.parquet"
        self._store.write(self._folder / name, data)

    def _checkpoint(self, seed: int, n: int) -> Path:
        """Return the path of the checkpoint file of the run with this seed and sample size."""
        return self._store.root / "checkpoints" / self._folder.name / f"{seed}-{n}.state"

    def checkpoints(self) -> set[tuple[int, int]]:
        """Return the (seed, n) of every run in this set that has a checkpoint file."""
        names = (path.name for path in self._checkpoint(0, 0).parent.glob("*.state"))
        matches = (re.fullmatch(r"(\d+)-(\d+)\.state", name) for name in names)
        return {(int(match[1]), int(match[2])) for match in matches if match}

    def save_checkpoint(self, seed: int, n: int, arrays: Mapping[str, Any]) -> None:
        """Save `arrays`, the state of an unfinished run, in place of its earlier checkpoint.

        The file is an .npz archive followed by its checksum. No lock is needed: two workers on the
        same run compute the same trajectory, so either one's state is valid.
        """
        buffer = io.BytesIO()
        versions = {
            "format_version": format_versions.current(),
            "numerics_version": corrected_bugs.current(),
        }
        owner = f"{self.spec.key} {seed} {n}"
        recording = json.dumps(self.recording.to_dict())
        about: dict[str, Any] = {"owner": owner, "recording": recording, **versions}
        np.savez(buffer, allow_pickle=False, **arrays, **about)
        data = buffer.getvalue()
        self._store.write(self._checkpoint(seed, n), data + _checksum(data).encode())

    def load_checkpoint(self, seed: int, n: int) -> dict[str, Any] | None:
        """Return the saved state of an unfinished run as named arrays, in the current format.

        The result is None if the checkpoint is missing, is damaged, belongs to another run, has a
        different recording than the wanted one, or predates a correction that affects it.
        """
        path = self._checkpoint(seed, n)
        data = self._store.read_checkpoint(path)
        if data is None:
            return None
        with np.load(io.BytesIO(data[:-24])) as saved:
            arrays = dict(saved)
        version = int(arrays.pop("format_version", 1))
        format_versions.refuse_newer(version, path)
        owner = f"{self.spec.key} {seed} {n}"
        if str(arrays.pop("owner", owner)) != owner:  # checkpoints of format 1 name no owner
            self._store.set_aside(path, _MISPLACED)
            return None
        recorded = Recording.from_dict(json.loads(str(arrays.pop("recording", "{}"))))
        requested = self.recording
        saved_layout, wanted_layout = (
            (recording.kept, recording.plugin_observables, recording.record_times)
            for recording in (recorded, requested)
        )
        if requested.record and saved_layout != wanted_layout:
            return None
        later = corrected_bugs.since(int(arrays.pop("numerics_version", 1)), self.spec)
        arrays = format_versions.upgrade_checkpoint(arrays, version)
        return (
            None
            if any(correction.checkpoint(self.spec, arrays) for correction in later)
            else arrays
        )
