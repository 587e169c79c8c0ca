"""The Arrow schemas of all of qsweep's Parquet files, and the metadata that each file carries.

`SHARDS` has the schemas of the store's files. `RUNS`, `CERTIFICATES`, `CELLS`, `THRESHOLDS` and
`LIMITS` are those of the output tables, whose columns docs/reference/outputs.md explains.
"""

import json
import typing
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pyarrow as pa

from qsweep.engines.recording_settings import Recording
from qsweep.engines.settings import CURVE_VALUES
from qsweep.model.array_files import ArrayFile
from qsweep.store import corrected_bugs, format_versions, provenance
from qsweep.store.run_identity import DECLARED, SETTING_NAMES, RunSpec

_REAL, _WHOLE, _TEXT = pa.float64(), pa.int64(), pa.string()


def _fields(kind: pa.DataType, names: str) -> list[pa.Field]:
    """Return an Arrow field of the type `kind` for each of the space-separated names."""
    return [pa.field(name, kind) for name in names.split()]


def _setting_type(annotation: Any) -> pa.DataType:
    """Return the Arrow type of a setting's column, given the setting's type annotation.

    A union takes the type of its first member. Named choices, tuples and files are stored as text.
    """
    if annotation in (int, float, str, bool):
        return {int: _WHOLE, float: _REAL, str: _TEXT, bool: pa.bool_()}[annotation]
    if typing.get_origin(annotation) in (typing.Literal, tuple) or annotation is ArrayFile:
        return _TEXT
    return _setting_type(typing.get_args(annotation)[0])


def _settings(names: Iterable[str]) -> list[pa.Field]:
    """Return the Arrow field of each of the named settings."""
    return [pa.field(name, _setting_type(DECLARED[name].annotation)) for name in names]


# The settings that came after plugins could add their own columns, and so stand last in each table.
_LATE_NAMES = ("weight_decay_times_n", "field")
_LATE = _settings(_LATE_NAMES)
# One column for each other setting. The first two are d and m_star.
SETTINGS = _settings(name for name in SETTING_NAMES if name not in _LATE_NAMES)
# The settings in the order in which they joined the table of thresholds: a first batch, a second,
# and then all others. `THRESHOLDS` places each batch apart, so that older columns keep their
# position.
_FIRST_SETTINGS = {
    *["teacher", "teacher_scale", "spectrum", "spectrum_exponent", "inputs", "label_noise", "m"],
    *["init", "init_scale", "engine", "learning_rate", "threshold", "max_steps", "weight_decay"],
}
_SECOND_SETTINGS = {
    *["sensing", "starts", "covariance_exponent", "max_time", "batch_size", "online", "momentum"],
}
_GROUP = pa.field("group", _TEXT)
_PLUGIN_COLUMNS = _fields(_TEXT, "pieces estimated_on")
_TEACHER = pa.field("teacher_spectrum", pa.list_(_REAL))
NAME, _SUCCESS = _fields(_TEXT, "name success")
# Columns that came after plugins could add their own. A plugin's column of the same name replaces
# such a column, and all plugins' columns stand before them.
_LEAST_TRACE = _fields(_REAL, "alpha_least_trace alpha_least_trace_low alpha_least_trace_high")
YIELDING = (NAME.name, _SUCCESS.name, *_LATE_NAMES, "least_trace", *(f.name for f in _LEAST_TRACE))
_ERROR = pa.field("error", _TEXT)
_RUN_COORDINATES = [pa.field("n", _WHOLE), pa.field("alpha", _REAL), pa.field("seed", _WHOLE)]
_RESULT = [
    pa.field("outcome", _TEXT),
    *_fields(_REAL, "time final_time train_loss population_loss late_slope"),
    *_fields(_REAL, "stable_learning_rate cpu_seconds"),
    pa.field("final_spectrum", pa.list_(_REAL)),
]
_QUALITY = [*_fields(_REAL, "mse overlap"), pa.field("optimal", pa.bool_())]
_UNITS = _fields(_REAL, "n_over_d2 delta")
_BOUNDS = [*_fields(_WHOLE, "n_not_unique n_unique"), pa.field("cpu_seconds", _REAL)]

# The columns of the store's shards. They hold only results: the settings, which all rows of a shard
# share, are in the file's metadata.
SHARDS = {
    "runs": pa.schema(
        [
            *_fields(_WHOLE, "seed n"),
            *_RESULT,
            pa.field("learning_rate", _REAL),
            *(pa.field(f"curve_{name}", pa.list_(_REAL)) for name in CURVE_VALUES),
            _ERROR,
            *_QUALITY,
            _TEACHER,
        ]
    ),
    "certificates": pa.schema([*_fields(_WHOLE, "seed n"), *_BOUNDS, _ERROR]),
}

RUNS = pa.schema(
    [
        *SETTINGS[:2],
        *_RUN_COORDINATES,
        *SETTINGS[2:],
        *_RESULT,
        pa.field("unique", pa.bool_()),
        _GROUP,
        _ERROR,
        *_UNITS,
        *_QUALITY,
        *_fields(_REAL, "best_loss best_time"),
        *_PLUGIN_COLUMNS,
        _TEACHER,
        NAME,
        *_LATE,
        pa.field("least_trace", pa.bool_()),
    ]
)
CERTIFICATES = pa.schema(
    [
        *_fields(_WHOLE, "d m_star seed"),
        *_BOUNDS,
        _ERROR,
        pa.field("covariance_exponent", _REAL),
        NAME,
        *_settings(["field"]),
        *_fields(_WHOLE, "n_not_least_trace n_least_trace"),
    ]
)
CELLS = pa.schema(
    [
        *SETTINGS[:2],
        *_RUN_COORDINATES[:2],
        *SETTINGS[2:],
        pa.field("runs", _WHOLE),
        *_fields(_REAL, "recovered not_overfit unique median_time loss_q1 loss_median loss_q3"),
        pa.field("fitted", pa.bool_()),
        _GROUP,
        *_UNITS,
        *_fields(_REAL, "mse_mean mse_error mse_bayes mse_theory diverged"),
        *_fields(_REAL, "recovered_low recovered_high"),
        *_PLUGIN_COLUMNS,
        NAME,
        *_LATE,
        pa.field("least_trace", _REAL),
    ]
)
THRESHOLDS = pa.schema(
    [
        *SETTINGS[:2],
        pa.field("status", _TEXT),
        *_fields(_REAL, "alpha_c ci_low ci_high bootstrap_low bootstrap_high"),
        *_fields(_REAL, "window_low window_high theta amplitude"),
        pa.field("points", _WHOLE),
        *_fields(_REAL, "alpha_half alpha_paper alpha_statistical"),
        *_fields(_REAL, "alpha_unique alpha_unique_low alpha_unique_high"),
        pa.field("note", _TEXT),
        *(field for field in SETTINGS[2:] if field.name in _FIRST_SETTINGS),
        _GROUP,
        # New columns go last, so that a column's place in the CSV never changes.
        *_fields(_REAL, "correction alpha_c_plain ci_plain_low ci_plain_high alpha_predicted"),
        pa.field("warning", _TEXT),
        *(field for field in SETTINGS[2:] if field.name in _SECOND_SETTINGS),
        *_fields(_REAL, "alpha_half_low alpha_half_high transition_width precision"),
        pa.field("precision_reached", pa.bool_()),
        pa.field("search", _TEXT),
        *(field for field in SETTINGS[2:] if field.name not in _FIRST_SETTINGS | _SECOND_SETTINGS),
        *_PLUGIN_COLUMNS,
        NAME,
        _SUCCESS,
        *_LATE,
        *_LEAST_TRACE,
    ]
)
LIMITS = pa.schema(
    [
        SETTINGS[1],
        *_fields(_TEXT, "source status"),
        *_fields(_REAL, "alpha_limit ci_low ci_high form_low form_high alpha_conjectured"),
        pa.field("points", _WHOLE),
        *SETTINGS[2:],
        *_fields(_REAL, "log_slope log_slope_low log_slope_high"),
        pa.field("note", _TEXT),
        *_PLUGIN_COLUMNS,
        NAME,
        *_LATE,
    ]
)


def shard(kind: str, recording: Recording) -> pa.Schema:
    """Return the schema of a shard of "runs" or "certificates", as `kind` says.

    Each quantity that `recording` keeps adds a column `track_<name>`. It holds one flat list for
    each run, with the samples of all recorded times end to end. Each observable plugin also adds
    `last_<name>`, its value for the final student, which is null if that is an array.
    """
    names = ["time", *recording.kept] if recording.record else []
    tracks = [pa.field(f"track_{name}", pa.list_(_REAL)) for name in names]
    finals = [pa.field(f"last_{use.name}", _REAL) for use in recording.plugin_observables]
    return pa.schema([*SHARDS[kind], *tracks, *finals])


def extended(schema: pa.Schema, added: Sequence[pa.Field]) -> pa.Schema:
    """Return `schema` with the columns that plugins add to it, as `YIELDING` describes."""
    taken = {field.name for field in added}
    last = [field for field in schema if field.name in YIELDING and field.name not in taken]
    return pa.schema([*(field for field in schema if field.name not in YIELDING), *added, *last])


def runs(recording: Recording) -> pa.Schema:
    """Return the schema of runs.parquet, with a column for each recorded number's final value."""
    return extended(RUNS, [pa.field(name, _REAL) for name in recording.scalars])


class Keys:
    """The extra table columns that hold the arguments (config keys) of a study's plugins.

    Each column has the narrowest type that fits its values in all the given run specs: integer,
    float, boolean or else text.
    """

    def __init__(self, specs: Iterable[RunSpec]) -> None:
        kinds: dict[str, set[type]] = {}
        for spec in specs:
            for name, value in spec.arguments().items():
                kinds.setdefault(name, set()).update([] if value is None else [type(value)])
        types: list[tuple[set[type], pa.DataType]] = [
            ({int}, _WHOLE),
            ({int, float}, _REAL),
            ({bool}, pa.bool_()),
        ]
        self.fields = [
            pa.field(name, next((kind for allowed, kind in types if kinds[name] <= allowed), _TEXT))
            for name in sorted(kinds)
        ]

    def added_to(self, schema: pa.Schema, only: set[str] | None = None) -> pa.Schema:
        """Return `schema` with the plugins' columns added: all, or those named in `only`."""
        return extended(schema, [f for f in self.fields if only is None or f.name in only])

    def cells(self, spec: RunSpec, entry_name: str | None) -> dict[str, Any]:
        """Return a group's name, settings and plugin arguments as table cells, by column name.

        A plugin argument that this spec does not have is None.
        """
        absent = dict.fromkeys({f.name for f in self.fields} - spec.arguments().keys())
        values = {"name": entry_name} | spec.columns() | absent
        texts = [f.name for f in self.fields if f.type == _TEXT and values[f.name] is not None]
        return values | {name: str(values[name]) for name in texts}


def _along_runs(axes: set[str], values: list[pa.Field]) -> pa.Schema:
    """Return the schema of a table that has a row for each sampled time of each run.

    Such tables have many rows. So beside the `values` and the run's identity, they hold only the
    teacher, the engine, the learning rate and the settings that vary in the study, `axes`.
    """
    kept = [f for f in SETTINGS[2:] if f.name in axes | {"teacher", "engine", "learning_rate"}]
    named = [NAME] * ("name" in axes)
    late = [field for field in _LATE if field.name in axes]
    return pa.schema([*SETTINGS[:2], *_RUN_COORDINATES, *kept, *values, _GROUP, *named, *late])


def curves(axes: set[str]) -> pa.Schema:
    """Return the schema of curves.parquet. `axes` names the settings that vary in the study."""
    return _along_runs(axes, [pa.field(name, _REAL) for name in CURVE_VALUES])


def trajectories(axes: set[str], recording: Recording) -> pa.Schema:
    """Return the schema of trajectories.parquet, with a column for each recorded quantity.

    `axes` names the settings that vary in the study, which get columns too.
    """
    kinds = {"eigenvalues": pa.list_(_REAL), "student": pa.list_(pa.list_(_REAL))}
    kinds |= {"weights": kinds["student"], "hessian": kinds["eigenvalues"]}
    kinds |= {
        use.name: pa.list_(_REAL) for use in recording.plugin_observables if "array" in use.traits
    }
    return _along_runs(axes, [pa.field(n, kinds.get(n, _REAL)) for n in ("time", *recording.names)])


def described(schema: pa.Schema, settings: Mapping[str, object], **more: object) -> pa.Schema:
    """Return `schema` with qsweep's metadata attached, as JSON under the key `qsweep`.

    The metadata has the format and numerics versions, the resolved `settings`, the software and CPU
    of this process, and any further entries in `more`.
    """
    about = {
        "format_version": format_versions.current(),
        "numerics_version": corrected_bugs.current(),
        "settings": settings,
        **provenance.here(),
    }
    return schema.with_metadata({"qsweep": json.dumps(about | more)})


def description(schema: pa.Schema) -> dict[str, Any]:
    """Return the metadata that `described` attached to a schema, decoded into a dict."""
    about: dict[str, Any] = json.loads(schema.metadata[b"qsweep"])
    return about
