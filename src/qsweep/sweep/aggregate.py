"""From the store to tables of exactly the configured runs, a few thousand at a time."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from qsweep._util import late_files
from qsweep._util.errors import QsweepError
from qsweep.engines.recording import LOWEST, NAMES, Recording
from qsweep.store import atomic_files, early_stopping, output_stamps, provenance, schemas
from qsweep.store.arrow_conversion import to_integers
from qsweep.store.provenance import Origin
from qsweep.store.run_grid import Grid
from qsweep.store.shards import Shard, ShardSet, Store
from qsweep.store.study import Group, Study
from qsweep.sweep.costs import estimates
from qsweep.sweep.output_files import TABLES, tables_stamp

Columns = dict[str, pa.ChunkedArray]
WINDOW_ROWS, WINDOW_BYTES = 10_000, 1e8
_UNREPEATED = ("train_loss", "population_loss", *NAMES)
_SAMPLE_KEYS = ("n", "alpha", "seed", "learning_rate")


def _windows(
    shard_set: ShardSet, grid: Grid, partial: bool, used: set[Origin]
) -> Iterator[pa.Table]:
    """The stored rows of `grid`, each once, ordered by seed and n. Their origins go in `used`."""
    spec, shards = shard_set.spec, shard_set.shards()
    fitting = WINDOW_BYTES // (estimates.recorded_bytes(spec, shard_set.recording) + 1)
    for window in grid.windows(int(min(max(fitting, 1), WINDOW_ROWS))):
        for again in late_files.looks():
            shards = shard_set.shards() if again else shards
            table = _gather(shard_set, shards, window, used)
            found = 0 if table is None else len(table)
            if found == window.total or partial:
                break
        else:
            pieces = " or ".join(f"the {use.kind} {use}" for use in spec.uses)
            raise QsweepError(
                f"{window.total - found} {spec.kind} of {spec.key} are missing from "
                "the store; run snakemake again, with a longer --latency-wait if files come late"
                + f". Or else {pieces} has ended its job's process"
                * bool(pieces)
            )
        if found:
            yield table


def _gather(
    shard_set: ShardSet, shards: list[Shard], window: Grid, used: set[Origin]
) -> pa.Table | None:
    tables, places, seeds = [], [], window.pairs()[0]
    for shard in shards:
        if not shard.overlaps(seeds[0], seeds[-1]):
            continue
        table = shard_set.read(shard)
        if table is not None:
            found = window.locate(to_integers(table["seed"]), to_integers(table["n"]))
            tables.append(table.filter(found >= 0))
            places.append(found[found >= 0])
            used.update([shard_set.origins[shard]] if len(places[-1]) else [])
    if not tables:
        return None
    table, place = pa.concat_tables(tables), np.concatenate(places)
    order = np.argsort(table["error"].is_valid().to_numpy(), kind="stable")  # results first
    return table.take(order[np.unique(place[order], return_index=True)[1]])


def _table(schema: pa.Schema, constants: Mapping[str, object], columns: Columns) -> pa.Table:
    length = len(columns["seed"])
    arrays = [
        pa.repeat(pa.scalar(constants[f.name], f.type), length)
        if f.name in constants
        else columns[f.name]
        for f in schema
    ]
    return pa.table(arrays, schema=schema)


def _columns(table: pa.Table) -> Columns:
    return dict(zip(table.column_names, table.columns, strict=True))


def _uniqueness(group: Group, bounds: pa.Table) -> pa.Table:
    """The certified bounds of the seeds for which this group asked for them."""
    seeds = pa.array(Grid.union(group.certified()).seeds)
    return bounds.filter(pc.is_in(bounds["seed"], seeds))


def _unique(runs: pa.Table, bounds: pa.Table) -> pa.ChunkedArray:
    """On nested data, a witness at one n also settles every n beyond it."""
    own = bounds.take(pc.index_in(runs["seed"], bounds["seed"]))
    above = pc.fill_null(pc.greater_equal(runs["n"], own["n_unique"]), False)
    below = pc.fill_null(pc.less_equal(runs["n"], own["n_not_unique"]), False)
    return pc.if_else(pc.or_(above, below), above, None)


def _samples(runs: Columns, prefix: str, names: Sequence[str]) -> Columns:
    """The runs' lists of values end to end, with the key of its run beside each time."""
    owners = pc.list_parent_indices(runs[f"{prefix}_time"])
    keys = {name: runs[name].take(owners) for name in _SAMPLE_KEYS}
    return keys | {name: pc.list_flatten(runs[f"{prefix}_{name}"]) for name in names}


def _trajectories(
    runs: Columns, recording: Recording, layout: pa.Schema, d: int, m: int
) -> Columns:
    """The columns of `layout` that only other groups record are null."""
    samples = _samples(runs, "track", ["time", *recording.names])
    shapes = {"eigenvalues": [d], "student": [d, d], "weights": [d, m], "hessian": [LOWEST]}
    for name in shapes.keys() & samples.keys():
        for size in shapes[name]:  # from the inside
            values = pa.chunked_array(samples[name]).combine_chunks()
            samples[name] = pa.ListArray.from_arrays(np.arange(0, len(values) + 1, size), values)
    counts = pc.list_value_length(runs["track_time"]).fill_null(0).to_numpy()
    for name in (
        use.name for use in recording.own if pa.types.is_list(layout.field(use.name).type)
    ):
        sizes = pc.list_value_length(runs[f"track_{name}"]).fill_null(0).to_numpy()
        ends = np.cumsum([0, *np.repeat(sizes // np.maximum(counts, 1), counts)])
        values = pa.chunked_array(samples[name]).combine_chunks()
        samples[name] = pa.ListArray.from_arrays(ends, values)
    samples = {f.name: pa.nulls(len(samples["time"]), f.type) for f in layout} | samples
    if recording.record_times is None:
        return samples
    wanted = pc.is_in(samples["time"], pa.array(recording.record_times))  # more may be stored
    return {name: values.filter(wanted) for name, values in samples.items()}


def aggregate(study: Study, store: Store, folder: Path, partial: bool = False) -> None:
    """Write the tables of runs, curves, certificates and trajectories. `partial` allows gaps."""
    about = {**study.to_dict(), "partial": partial}
    keys = schemas.Keys(group.spec for group in study.groups)
    settings = [keys.cells(group.spec) for group in study.groups]
    axes = {name for name in settings[0] if len({values[name] for values in settings}) > 1}
    recording = study.recording
    layouts = [keys.added_to(schemas.RUNS), keys.added_to(schemas.curves(axes), axes)]
    layouts += [schemas.CERTIFICATES, keys.added_to(schemas.trajectories(axes, recording), axes)]
    with contextlib.ExitStack() as stack:
        runs, curves, certificates, trajectories = writers = [
            stack.enter_context(
                pq.ParquetWriter(
                    stack.enter_context(atomic_files.replacing(folder / f"{name}.parquet")),
                    schemas.described(layout, about),
                    use_dictionary=[n for n in layout.names if n not in _UNREPEATED],
                )
            )
            for name, layout in zip(TABLES, layouts, strict=True)
        ]
        empty = schemas.SHARDS["certificates"].empty_table()
        bounds, errors, used = {}, 0, set[Origin]()
        for spec, grid in study.certificates():
            table = pa.concat_tables([empty, *_windows(store.shard_set(spec), grid, partial, used)])
            bounds[spec] = table
            errors += len(table) - table["error"].null_count
            certificates.write_table(_table(layouts[2], spec.columns(), _columns(table)))

        for group, constants in zip(study.groups, settings, strict=True):
            constants |= {"group": group.key, "delta": group.ensemble.noise_per_d}
            del constants["learning_rate"]  # each run states its own
            certified = _uniqueness(group, bounds.get(group.spec.certifier(), empty))
            for own, table in (
                (grid.recording, table)
                for grid in group.work()
                for table in _windows(
                    store.shard_set(group.spec, grid.recording), grid, partial, used
                )
            ):
                columns = _columns(table)
                errors += len(table) - table["error"].null_count
                n, d = to_integers(table["n"]), group.ensemble.d
                columns |= {"alpha": pa.array(n / d), "n_over_d2": pa.array(n / d**2)}
                columns["unique"] = _unique(table, certified)
                columns |= early_stopping.lowest(
                    table["curve_time"], table["curve_population_loss"]
                )
                runs.write_table(_table(layouts[0], constants, columns))
                samples = _samples(columns, "curve", schemas.CURVE_VALUES)
                curves.write_table(_table(layouts[1], constants, samples))
                if own.record:
                    samples = _trajectories(columns, own, layouts[3], d, group.ensemble.width)
                    trajectories.write_table(_table(layouts[3], constants, samples))

        runs.add_key_value_metadata(provenance.metadata(used))
        stamp = tables_stamp(study, partial, errors=errors > 0)
        for name, writer in zip(TABLES, writers, strict=True):
            writer.add_key_value_metadata(output_stamps.metadata(stamp, Path(f"{name}.parquet")))
