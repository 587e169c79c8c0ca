"""Merging one store of results into another, as the command `qsweep merge` does.

Every file is written atomically, so a merge can be interrupted at any point and run again.
"""

import io
import itertools
import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from qsweep.engines.recording_settings import Recording
from qsweep.engines.settings import UNSTABLE
from qsweep.store import schemas
from qsweep.store.run_identity import RunSpec
from qsweep.store.shards import ShardSet, Store

# Two stored copies of a run conflict if their convergence times, or else their final losses, differ
# by more than this fraction. Another CPU rounds differently, and so takes different adaptive steps.
# The value is a heuristic: a lower one reports more false conflicts, and a higher misses real ones.
SAME_WITHIN = 0.02
# The columns that are compared when both stores have the same result.
_COMPARED = {
    "runs": ["outcome", "time", "population_loss"],
    "certificates": ["n_not_unique", "n_unique"],
}
# Users' plugin code and arrays. They are named by their content, so they are copied unchanged.
_COPIED_FILES = ("code/*.zip", "arrays/*.npy", "pieces/*.json")
# The rows of a shard set, by (seed, n).
Rows = dict[tuple[int, int], dict[str, Any]]


@dataclass
class Merged:
    """The report of a merge: how many results were added or already present, and the conflicts.

    Attributes:
        added: The number of items added to the target store, by kind: "runs", "certificates",
            "recordings" or "checkpoints".
        known: The number of results that the target already had, by kind.
        conflicts: The run spec, the target's row and the source's row of each result on which the
            two stores disagree.
    """

    added: Counter[str] = field(default_factory=Counter)
    known: Counter[str] = field(default_factory=Counter)
    conflicts: list[tuple[RunSpec, dict[str, Any], dict[str, Any]]] = field(default_factory=list)


def _agree(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> bool:
    """Return whether two stored rows for the same run or certificate are consistent.

    Runs must have the same outcome, and nearly the same convergence time or, without one, final
    loss. For certificates, every n that either row shows not to be unique must be below every n
    that either shows to be unique.
    """
    if "outcome" not in ours:
        low = max(row["n_not_unique"] or 0 for row in (ours, theirs))
        return all(low < (row["n_unique"] or math.inf) for row in (ours, theirs))
    if ours["outcome"] != theirs["outcome"]:
        return False
    if ours["outcome"] in UNSTABLE:  # rounding decides where an unstable run ends
        return True
    name = "population_loss" if ours["time"] is None else "time"
    return math.isclose(ours[name], theirs[name], rel_tol=SAME_WITHIN, abs_tol=1e-20)


def _successful_rows(table: pa.Table) -> Rows:
    """Return the table's rows that have no error, as dicts keyed by (seed, n)."""
    return {(row["seed"], row["n"]): row for row in table.to_pylist() if row["error"] is None}


def _stored_rows(shard_set: ShardSet) -> Rows:
    """Return every result in a shard set by (seed, n), with the columns that a merge compares."""
    columns = ["seed", "n", *_COMPARED[shard_set.spec.kind]]
    return {
        key: row
        for table in shard_set.scan(0, 2**63, columns)
        for key, row in _successful_rows(table).items()
    }


def _filter_shard(data: bytes, wanted: set[tuple[int, int]]) -> bytes:
    """Return the bytes of a shard cut down to the `wanted` (seed, n), with its metadata kept."""
    table, buffer = pq.read_table(pa.BufferReader(data)), io.BytesIO()
    keys = zip(table["seed"].to_pylist(), table["n"].to_pylist(), strict=True)
    chosen = [key in wanted for key in keys]
    if all(chosen):
        return data
    pq.write_table(table.filter(chosen), buffer)
    return buffer.getvalue()


def _merge_shard_set(source: Store, target: Store, spec: RunSpec, merged: Merged) -> None:
    """Copy to `target` the results for one run spec that it lacks, and count them in `merged`.

    A run that the target has is copied too if the source recorded more along it.
    """
    shard_set, columns = source.shard_set(spec), ["seed", "n", "error", *_COMPARED[spec.kind]]
    ours, seen = _stored_rows(target.shard_set(spec)), set()
    recorded: dict[Recording, set[tuple[int, int]]] = {}
    for shard in shard_set.shards():
        data = source.read_shard(shard)
        table = None if data is None else shard_set.decode(shard, data, columns)
        if data is None or table is None:
            continue
        recording = Recording.from_dict(schemas.description(pq.read_schema(pa.BufferReader(data))))
        if recording.record and recording not in recorded:
            recorded[recording] = set(_stored_rows(target.shard_set(spec, recording)))
        present, new = recorded.get(recording, ours), {}
        for key, row in _successful_rows(table).items():
            if key in ours and not _agree(ours[key], row):
                merged.conflicts += [(spec, ours[key], row)] * (key not in seen)
            elif key not in present:
                new[key] = row
            elif key not in seen:
                merged.known[spec.kind] += 1
            seen.add(key)
        if new:
            target.shard_set(spec).put(_filter_shard(data, set(new)), [seed for seed, _ in new])
            merged.added[spec.kind] += len(new.keys() - ours.keys())
            merged.added["recordings"] += len(new.keys() & ours.keys())
            ours |= {key: row for key, row in new.items() if key not in ours}
            recorded.get(recording, set()).update(new)


def merge(source: Store, target: Store) -> Merged:
    """Add to the store `target` the results, checkpoints and users' files that only `source` has.

    Where the stores disagree on a result, the target's is kept and the conflict is listed in the
    returned report. Damaged files of the source are skipped, and are listed in `source.damaged`.
    """
    merged = Merged()
    source.check_streams()
    for spec in source.specs():
        _merge_shard_set(source, target, spec, merged)
    for path in itertools.chain(*map(source.root.glob, _COPIED_FILES)):
        destination = target.root / path.relative_to(source.root)
        if not destination.exists() and (data := source.read(path)) is not None:
            target.write(destination, data)
    specs = {spec.key: spec for spec in target.specs()}
    for folder in sorted(source.root.glob("checkpoints/*/")):
        finished = (
            _stored_rows(target.shard_set(specs[folder.name])) if folder.name in specs else {}
        )
        done = {f"{seed}-{n}" for seed, n in finished}
        for path in sorted(folder.glob("*.state")):
            destination = target.root / path.relative_to(source.root)
            wanted = not destination.exists() and path.stem not in done
            if wanted and (data := source.read_checkpoint(path)) is not None:
                target.write(destination, data)
                merged.added["checkpoints"] += 1
    return merged
