"""Aggregation: copying exactly a study's results from the store into its Parquet tables.

Results are read and written a few thousand at a time, so that a large study fits in memory.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from qsweep._util import file_latency
from qsweep._util.errors import QsweepError
from qsweep.engines.recording_settings import LOWEST, NAMES, SCALARS, Recording
from qsweep.model.complex_field import COMPLEX
from qsweep.model.model_settings import CRITERIA, Ensemble
from qsweep.store import atomic_files, final_values, output_freshness, provenance, schemas
from qsweep.store.arrow_conversion import to_integers
from qsweep.store.provenance import Origin
from qsweep.store.run_identity import RunSpec
from qsweep.store.seed_and_size_sets import Grid
from qsweep.store.shards import Shard, ShardSet, Store
from qsweep.store.study_definition import Group, Study
from qsweep.sweep.costs import estimates
from qsweep.sweep.output_files import TABLES, tables_stamp

Columns = dict[str, pa.ChunkedArray]
# The most runs, and the most bytes of recordings, that are handled at a time. These heuristics
# trade memory against the number of times that a shard is read.
WINDOW_ROWS, WINDOW_BYTES = 10_000, 1e8
# The columns whose values seldom repeat, which are written without dictionary encoding.
_NO_DICTIONARY = ("train_loss", "population_loss", *NAMES)
# The columns of a run that are repeated beside each time point of its curve or trajectory.
_SAMPLE_KEYS = ("n", "alpha", "seed", "learning_rate", "weight_decay")
_NO_CERTIFICATES = schemas.SHARDS["certificates"].empty_table()


def _read_windows(
    shard_set: ShardSet, grid: Grid, partial: bool, origins: set[Origin]
) -> Iterator[pa.Table]:
    """Yield tables of the grid's stored results, a bounded number at a time, by seed and n.

    Each result appears once. A missing result is waited for, since a shared file system may be
    slow, and then raises QsweepError; with `partial`, it is skipped at once. The provenance of each
    shard that is used is added to `origins`.
    """
    spec, shards = shard_set.spec, shard_set.shards()
    rows_that_fit = WINDOW_BYTES // (estimates.recorded_bytes(spec, shard_set.recording) + 1)
    for window in grid.windows(int(min(max(rows_that_fit, 1), WINDOW_ROWS))):
        for attempt in file_latency.looks():
            shards = shard_set.shards() if attempt else shards
            table = _read_window(shard_set, shards, window, origins)
            row_count = 0 if table is None else len(table)
            if row_count == window.total or partial:
                break
        else:
            plugins = " or ".join(f"the {use.kind} {use}" for use in spec.uses)
            raise QsweepError(
                f"{window.total - row_count} {spec.kind} of {spec.key} are missing from "
                "the store; run snakemake again, with a longer --latency-wait if files come late"
                + f". Or else {plugins} has ended its job's process"
                * bool(plugins)
            )
        if row_count:
            yield table


def _read_window(
    shard_set: ShardSet, shards: list[Shard], window: Grid, origins: set[Origin]
) -> pa.Table | None:
    """Return one stored row for each (seed, n) of `window` that the shards hold, in grid order.

    Where a pair is stored twice, a result is preferred to an error. The result is None if no
    readable shard overlaps the window's seeds. The provenance of each shard that is used is added
    to `origins`.
    """
    tables, index_parts, seeds = [], [], window.pairs()[0]
    for shard in shards:
        if not shard.overlaps(seeds[0], seeds[-1]):
            continue
        table = shard_set.read(shard)
        if table is not None:
            indices = window.locate(to_integers(table["seed"]), to_integers(table["n"]))
            tables.append(table.filter(indices >= 0))
            index_parts.append(indices[indices >= 0])
            origins.update([shard_set.origins[shard]] if len(index_parts[-1]) else [])
    if not tables:
        return None
    table, all_indices = pa.concat_tables(tables), np.concatenate(index_parts)
    order = np.argsort(table["error"].is_valid().to_numpy(), kind="stable")  # errors go last
    return table.take(order[np.unique(all_indices[order], return_index=True)[1]])


def _build_table(schema: pa.Schema, constants: Mapping[str, object], columns: Columns) -> pa.Table:
    """Return a table of this schema, taking each field from `constants` or else from `columns`.

    A constant is repeated in every row.
    """
    length = len(columns["seed"])
    arrays = [
        pa.repeat(pa.scalar(constants[field.name], field.type), length)
        if field.name in constants
        else columns[field.name]
        for field in schema
    ]
    return pa.table(arrays, schema=schema)


def _columns(table: pa.Table) -> Columns:
    """Return an Arrow table's columns in a dict, by name."""
    return dict(zip(table.column_names, table.columns, strict=True))


def _certified_bounds(group: Group, criterion: str, tables: Mapping[RunSpec, pa.Table]) -> pa.Table:
    """Return the stored certificates by one criterion, for the seeds that the group certifies."""
    bounds = tables.get(group.spec.certificate_spec(criterion), _NO_CERTIFICATES)
    seeds = pa.array(Grid.union(group.certified(criterion)).seeds)
    return bounds.filter(pc.is_in(bounds["seed"], seeds))


def _both_criteria(spec: RunSpec, tables: Mapping[RunSpec, pa.Table]) -> Columns:
    """Return the columns of `certificates` for a model, with a row for each seed."""
    parts = [tables.get(spec.certificate_spec(name), _NO_CERTIFICATES) for name in CRITERIA]
    seeds = pa.array(np.union1d(*(to_integers(part["seed"]) for part in parts)))
    unique, least = (part.take(pc.index_in(seeds, part["seed"].combine_chunks())) for part in parts)
    seconds = unique["cpu_seconds"], least["cpu_seconds"]
    return _columns(unique) | {
        "seed": pa.chunked_array([seeds]),
        "n_not_least_trace": least["n_not_unique"],
        "n_least_trace": least["n_unique"],
        "cpu_seconds": pc.coalesce(pc.add(*seconds), *seconds),
        "error": pc.coalesce(unique["error"], least["error"]),
    }


def _unique_column(runs: pa.Table, bounds: pa.Table) -> pa.ChunkedArray:
    """Return, for each run, whether the teacher is the only fit to its data, or null if unknown.

    `bounds` gives each seed's smallest n that is certified unique, and its largest n that is
    certified not to be. A seed's data sets are nested, so the first verdict holds at every larger
    n, and the second at every smaller n.
    """
    seed_bounds = bounds.take(pc.index_in(runs["seed"], bounds["seed"]))
    above = pc.fill_null(pc.greater_equal(runs["n"], seed_bounds["n_unique"]), False)
    below = pc.fill_null(pc.less_equal(runs["n"], seed_bounds["n_not_unique"]), False)
    return pc.if_else(pc.or_(above, below), above, None)


def _flatten_series(runs: Columns, prefix: str, names: Sequence[str]) -> Columns:
    """Flatten the runs' time series into columns with one row for each run and time.

    The series are the list-valued columns `{prefix}_{name}`, for each of `names`. Each row also
    gets its run's n, α, seed, learning rate and weight decay.
    """
    run_indices = pc.list_parent_indices(runs[f"{prefix}_time"])
    keys = {name: runs[name].take(run_indices) for name in _SAMPLE_KEYS}
    return keys | {name: pc.list_flatten(runs[f"{prefix}_{name}"]) for name in names}


def _trajectories(
    runs: Columns, recording: Recording, schema: pa.Schema, ensemble: Ensemble
) -> Columns:
    """Return the columns of the table `trajectories` for some runs, one row for each run and time.

    Recorded vectors and matrices get their shapes back, from the model's sizes. A row of complex
    numbers has their real and imaginary parts in turn. Columns of `schema` that these runs do not
    record are null.
    """
    samples = _flatten_series(runs, "track", ["time", *recording.names])
    d, m, row = ensemble.d, ensemble.width, ensemble.d * (1 + (ensemble.field == COMPLEX))
    shapes = {"eigenvalues": [d], "student": [row, d], "weights": [row, m], "hessian": [LOWEST]}
    for name in shapes.keys() & samples.keys():
        for size in shapes[name]:  # the innermost axis first
            values = pa.chunked_array(samples[name]).combine_chunks()
            samples[name] = pa.ListArray.from_arrays(np.arange(0, len(values) + 1, size), values)
    counts = pc.list_value_length(runs["track_time"]).fill_null(0).to_numpy()
    for name in (
        use.name
        for use in recording.plugin_observables
        if pa.types.is_list(schema.field(use.name).type)
    ):
        sizes = pc.list_value_length(runs[f"track_{name}"]).fill_null(0).to_numpy()
        offsets = np.cumsum([0, *np.repeat(sizes // np.maximum(counts, 1), counts)])
        values = pa.chunked_array(samples[name]).combine_chunks()
        samples[name] = pa.ListArray.from_arrays(offsets, values)
    samples = {field.name: pa.nulls(len(samples["time"]), field.type) for field in schema} | samples
    if recording.record_times is None:
        return samples
    wanted = pc.is_in(samples["time"], pa.array(recording.record_times))  # the store may hold more
    return {name: values.filter(wanted) for name, values in samples.items()}


def aggregate(study: Study, store: Store, folder: Path, partial: bool = False) -> None:
    """Write a study's tables of runs, curves, certificates and trajectories from its store.

    The four Parquet files go in `folder`. A result that is missing from the store raises
    QsweepError, unless `partial` is true.
    """
    about = {**study.to_dict(), "partial": partial}
    keys = schemas.Keys(group.spec for group in study.groups)
    settings = [keys.cells(group.spec, group.name) for group in study.groups]
    axes = {name for name in settings[0] if len({values[name] for values in settings}) > 1}
    axes |= {"name"} if any(group.name for group in study.groups) else set()
    recording = study.recording
    table_schemas = [
        keys.added_to(schemas.runs(recording)),
        keys.added_to(schemas.curves(axes), axes),
    ]
    table_schemas += [
        schemas.CERTIFICATES,
        keys.added_to(schemas.trajectories(axes, recording), axes),
    ]
    with contextlib.ExitStack() as stack:
        runs, curves, certificates, trajectories = writers = [
            stack.enter_context(
                pq.ParquetWriter(
                    stack.enter_context(atomic_files.replacing(folder / f"{name}.parquet")),
                    schemas.described(schema, about),
                    use_dictionary=[n for n in schema.names if n not in _NO_DICTIONARY],
                )
            )
            for name, schema in zip(TABLES, table_schemas, strict=True)
        ]
        bounds, errors, origins = {}, 0, set[Origin]()
        for spec, grid in study.certificates():
            table = pa.concat_tables(
                [_NO_CERTIFICATES, *_read_windows(store.shard_set(spec), grid, partial, origins)]
            )
            bounds[spec] = table
            errors += len(table) - table["error"].null_count
        for spec, entry_name in study.certificate_names.items():
            constants, columns = spec.columns() | {"name": entry_name}, _both_criteria(spec, bounds)
            certificates.write_table(_build_table(table_schemas[2], constants, columns))

        for group, constants in zip(study.groups, settings, strict=True):
            constants |= {"group": group.key, "delta": group.ensemble.noise_per_d}
            del constants["learning_rate"]  # each run states its own
            if group.training.weight_decay_times_n:
                del constants["weight_decay"]
            constants |= dict.fromkeys(SCALARS if group.ensemble.is_blind else ())
            for name in set(recording.names).difference(
                SCALARS
            ):  # an observable may be called `name`
                constants.pop(name, None)
            unique, least_trace = (_certified_bounds(group, name, bounds) for name in CRITERIA)
            for grid_recording, table in (
                (grid.recording, table)
                for grid in group.work()
                for table in _read_windows(
                    store.shard_set(group.spec, grid.recording), grid, partial, origins
                )
            ):
                columns = _columns(table)
                errors += len(table) - table["error"].null_count
                recorded = [name for name in recording.scalars if name in grid_recording.names]
                columns["least_trace"] = _unique_column(table, least_trace)
                columns |= dict.fromkeys(recording.scalars, pa.nulls(len(table), pa.float64()))
                columns |= final_values.derived(table, group.spec, recorded)
                decays = group.training.weight_decay_times_n / to_integers(table["n"])
                columns["weight_decay"] = pa.chunked_array([decays])
                columns["unique"] = _unique_column(table, unique)
                runs.write_table(_build_table(table_schemas[0], constants, columns))
                samples = _flatten_series(columns, "curve", schemas.CURVE_VALUES)
                curves.write_table(_build_table(table_schemas[1], constants, samples))
                if grid_recording.record:
                    samples = _trajectories(
                        columns, grid_recording, table_schemas[3], group.ensemble
                    )
                    trajectories.write_table(_build_table(table_schemas[3], constants, samples))

        runs.add_key_value_metadata(provenance.metadata(origins))
        stamp = tables_stamp(study, partial, errors=errors > 0)
        for name, writer in zip(TABLES, writers, strict=True):
            writer.add_key_value_metadata(output_freshness.metadata(stamp, Path(f"{name}.parquet")))
