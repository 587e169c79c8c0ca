"""Adding another store's work to this one. Files arrive whole, so it may stop anywhere."""

import io
import itertools
import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from qsweep.engines.recording import Recording
from qsweep.engines.settings import UNSTABLE
from qsweep.store import schemas
from qsweep.store.identity import RunSpec
from qsweep.store.shards import ShardSet, Store

# Another CPU rounds differently, and so leaps differently. Beyond this share, two runs disagree.
SAME_WITHIN = 0.02
_COMPARED = {
    "runs": ["outcome", "time", "population_loss"],
    "certificates": ["n_not_unique", "n_unique"],
}
_KEPT_WHOLE = ("code/*.zip", "arrays/*.npy", "pieces/*.json")
Rows = dict[tuple[int, int], dict[str, Any]]


@dataclass
class Merged:
    added: Counter[str] = field(default_factory=Counter)  # by kind
    known: Counter[str] = field(default_factory=Counter)
    conflicts: list[tuple[RunSpec, dict[str, Any], dict[str, Any]]] = field(default_factory=list)


def _agree(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> bool:
    if "outcome" not in ours:
        low = max(row["n_not_unique"] or 0 for row in (ours, theirs))
        return all(low < (row["n_unique"] or math.inf) for row in (ours, theirs))
    if ours["outcome"] != theirs["outcome"]:
        return False
    if ours["outcome"] in UNSTABLE:  # where these end is a matter of rounding
        return True
    name = "population_loss" if ours["time"] is None else "time"
    return math.isclose(ours[name], theirs[name], rel_tol=SAME_WITHIN, abs_tol=1e-20)


def _rows(table: pa.Table) -> Rows:
    return {(row["seed"], row["n"]): row for row in table.to_pylist() if row["error"] is None}


def _held(shard_set: ShardSet) -> Rows:
    columns = ["seed", "n", *_COMPARED[shard_set.spec.kind]]
    return {
        key: row for table in shard_set.scan(0, 2**63, columns) for key, row in _rows(table).items()
    }


def _only(data: bytes, wanted: set[tuple[int, int]]) -> bytes:
    """A shard of some of another's rows, with its versions."""
    table, buffer = pq.read_table(pa.BufferReader(data)), io.BytesIO()
    keys = zip(table["seed"].to_pylist(), table["n"].to_pylist(), strict=True)
    chosen = [key in wanted for key in keys]
    if all(chosen):
        return data
    pq.write_table(table.filter(chosen), buffer)
    return buffer.getvalue()


def _merge_shard_set(source: Store, target: Store, spec: RunSpec, merged: Merged) -> None:
    shard_set, columns = source.shard_set(spec), ["seed", "n", "error", *_COMPARED[spec.kind]]
    ours, seen = _held(target.shard_set(spec)), set()
    recorded: dict[Recording, set[tuple[int, int]]] = {}
    for shard in shard_set.shards():
        data = source.read_shard(shard)
        table = None if data is None else shard_set.decode(shard, data, columns)
        if data is None or table is None:
            continue
        recording = Recording.from_dict(schemas.description(pq.read_schema(pa.BufferReader(data))))
        if recording.record and recording not in recorded:
            recorded[recording] = set(_held(target.shard_set(spec, recording)))
        present, new = recorded.get(recording, ours), {}
        for key, row in _rows(table).items():
            if key in ours and not _agree(ours[key], row):
                merged.conflicts += [(spec, ours[key], row)] * (key not in seen)
            elif key not in present:
                new[key] = row
            elif key not in seen:
                merged.known[spec.kind] += 1
            seen.add(key)
        if new:
            target.shard_set(spec).put(_only(data, set(new)), [seed for seed, _ in new])
            merged.added[spec.kind] += len(new.keys() - ours.keys())
            merged.added["recordings"] += len(new.keys() & ours.keys())
            ours |= {key: row for key, row in new.items() if key not in ours}
            recorded.get(recording, set()).update(new)


def merge(source: Store, target: Store) -> Merged:
    """Where the two disagree, the target's result stays. Damage is left in `source.damaged`."""
    merged = Merged()
    source.check_streams()
    for spec in source.specs():
        _merge_shard_set(source, target, spec, merged)
    for path in itertools.chain(*map(source.root.glob, _KEPT_WHOLE)):
        into = target.root / path.relative_to(source.root)
        if not into.exists() and (data := source.read(path)) is not None:
            target.write(into, data)
    specs = {spec.key: spec for spec in target.specs()}
    for folder in sorted(source.root.glob("checkpoints/*/")):
        finished = _held(target.shard_set(specs[folder.name])) if folder.name in specs else {}
        done = {f"{seed}-{n}" for seed, n in finished}
        for path in sorted(folder.glob("*.state")):
            into = target.root / path.relative_to(source.root)
            wanted = not into.exists() and path.stem not in done
            if wanted and (data := source.read_checkpoint(path)) is not None:
                target.write(into, data)
                merged.added["checkpoints"] += 1
    return merged
