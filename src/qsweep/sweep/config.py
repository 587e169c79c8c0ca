"""A study's config: its validated sections, and how it is loaded from files and overrides."""

import functools
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PlainValidator

from qsweep._util.errors import QsweepError
from qsweep._util.settings_validation import Real, Section, Whole, to_choice, to_list, to_real
from qsweep.analysis.fit_settings import Fit
from qsweep.engines.recording_settings import Recording, to_entries
from qsweep.engines.settings import Training
from qsweep.model.model_settings import Model
from qsweep.plugins.plugin_registry import all_keys
from qsweep.plugins.source_bundle import Bundle
from qsweep.sweep.plugin_versions import Versions
from qsweep.sweep.yaml_reader import parse_yaml, read_yaml

# The sections whose keys apply to every sweep entry that does not set them itself.
_SHARED_SECTIONS: dict[str, type[Section]] = {"model": Model, "training": Training}
DEFAULT_FILES = [Path("config/config.yaml"), Path("config/config.yml")]
DEFAULT_SWEEPS = [
    {"d": [4, 8, 16, 32], "m_star": 1},
    {"d": 8, "m_star": [1, 2, 3, 4, 5, 6, 7, 8, 10, 12]},
    {"d": 16, "m_star": [1, 2, 4, 8, 16]},
]


def _to_output(value: object) -> str:
    """Validate the config key `output`, and return it as a folder's path with `~` expanded."""
    if isinstance(value, bool) or not isinstance(value, str | int | Path) or not str(value).strip():
        raise ValueError("must be the path of a folder")
    text = str(value).strip()
    if any(character in "{}" or not character.isprintable() for character in text):
        raise ValueError("must not contain braces, which Snakemake reserves, or control characters")
    try:
        os.fsencode(text)
        return str(Path(text).expanduser())
    except UnicodeEncodeError:
        raise ValueError(
            "has characters that this locale cannot encode; set PYTHONUTF8=1"
        ) from None
    except RuntimeError:
        raise ValueError("starts with the home folder of an unknown user") from None


def _to_plugins(value: object) -> tuple[str, ...]:
    """Validate the config key `plugins`, and return its file or module names without repeats."""
    entries = to_entries(value)
    if not all(isinstance(entry, str | os.PathLike) for entry in entries):
        raise ValueError("must list .py files or modules")
    return tuple(dict.fromkeys(str(entry).strip() for entry in entries))


def _to_auto_or_positive(value: object) -> object:
    """Return "auto" or a positive float for a config value, and refuse any other value."""
    if to_choice(value) == "auto":
        return "auto"
    if to_real(value) <= 0:
        raise ValueError("must be 'auto' or a positive number")
    return to_real(value)


AutoOrPositive = Annotated[float | Literal["auto"], BeforeValidator(_to_auto_or_positive)]


class Jobs(Section):
    """The config section `jobs`: how a study's work is divided into jobs, and where they run.

    No result depends on these settings, with two exceptions: `threads` can change a result's last
    bits, and `device` can change a result within the solver's tolerance.
    """

    minutes: AutoOrPositive = Field(
        default="auto",
        description="The length to aim for in each job, in minutes. `auto` is 1/300 of the work, "
        "but between a minute and an hour",
    )
    max_minutes: Whole = Field(
        default=1440,
        ge=1,
        le=10**6,
        description="The longest time limit, in minutes, that a job asks Slurm for, if the "
        "partition allows it",
    )
    max_memory_gb: AutoOrPositive = Field(
        default="auto",
        description="The most memory, in GB, for one job on a cluster, or for all jobs together "
        "on one machine. `auto` is what the partition or the machine has",
    )
    threads: Whole = Field(
        default=1,
        ge=1,
        le=1024,
        description="The number of cores for a job with large runs (n·d² ≥ 4·10⁶). For a GPU job, "
        "it is the number that draw instances, besides the core that drives the GPU",
    )
    device: Annotated[Literal["cpu", "cuda"], BeforeValidator(to_choice)] = Field(
        default="cpu",
        description="Where to compute. `cuda` sends large runs and certificates to a GPU",
    )
    max_gpu_memory_gb: AutoOrPositive = Field(
        default="auto",
        description="The memory of one GPU, in GB. Work that needs more is refused. `auto` is "
        "that of this machine's smallest GPU, or 300 on a cluster",
    )
    checkpoint_seconds: Real = Field(
        default=30.0, ge=0.01, le=60, description="How often a job saves its work, in seconds"
    )


def _refuse_recording_keys(values: object) -> None:
    """Raise QsweepError if a `model` or `training` section holds `record` or `record_times`."""
    for key in Recording.model_fields:
        if isinstance(values, Mapping) and key in values:
            raise QsweepError(f"'{key}' belongs at the top level, or in a sweep entry")


class Config(Recording):
    """The whole config of a study, with one field for each top-level key.

    The sections `model` and `training` supply the settings that a sweep entry leaves out.
    """

    # The names stay as text here, since they may be those of plugins. The property `recording`
    # validates them once the plugin files are loaded.
    record: Annotated[tuple[str, ...], PlainValidator(lambda v: tuple(to_entries(v)))] = Field(
        default=(), description=Recording.model_fields["record"].description
    )
    plugins: Annotated[tuple[str, ...], PlainValidator(_to_plugins)] = Field(
        default=(),
        description="The Python files or modules that define [your own "
        "plugins](../guides/plugins.md). Paths start from the working folder",
    )
    output: Annotated[str, BeforeValidator(_to_output)] = Field(
        default="results", description="The folder for everything that the study writes"
    )
    sweeps: Annotated[list[Any], BeforeValidator(to_list)] = Field(
        default=DEFAULT_SWEEPS,
        description="The list of sweep entries, which say which runs to compute. If left out, "
        "they are those of the default study",
    )
    paper_figures: bool = Field(
        default=False,
        description="Whether to draw the paper's figures too, as `config/paper.yaml` does",
    )
    extensive_figures: bool = Field(
        default=False,
        description="Whether to draw the figures that compare errors with the theory of extensive "
        "width, as `config/extensive.yaml` does",
    )
    # These two sections are validated with each sweep entry, where d is known and a list of values
    # becomes an axis of the grid.
    model: Any = None
    training: Any = None
    fit: Fit = Fit()
    jobs: Jobs = Jobs()

    @functools.cached_property
    def code(self) -> Bundle:
        """The bundle of the config's plugin files, which are read and executed on first access."""
        return Bundle.read(self.plugins) if self.plugins else Bundle()

    @functools.cached_property
    def versions(self) -> Versions:
        """The object that labels each plugin's current version, using the records in the store."""
        return Versions(Path(self.output), self.code)

    @functools.cached_property
    def recording(self) -> Recording:
        """The validated top-level `record` and `record_times` settings."""
        _ = self.code  # load the plugin files, which may define observables
        return Recording.from_dict(self.to_dict())

    def recording_of(self, entry: Mapping[str, object]) -> Recording:
        """Return the recording settings of one sweep entry.

        The entry's `record` and `record_times` replace those of the top level. An entry with
        `record: []` records nothing, and does not inherit the top level's times.
        """
        if not entry.keys() & Recording.model_fields.keys():
            return self.recording
        top_level = {"record": self.record, "record_times": self.record_times}
        records_nothing = "record" in entry and not to_entries(entry["record"])
        return Recording.from_dict(({} if records_nothing else top_level) | dict(entry))

    def shared_settings(self) -> dict[str, Any]:
        """Return the `model` and `training` sections as one flat dict, refusing unknown keys."""
        shared: dict[str, Any] = {}
        for name, section in _SHARED_SECTIONS.items():
            values = getattr(self, name) or {}
            _refuse_recording_keys(values)
            section.check_keys(values, name, extra=all_keys())
            shared |= values
        return shared


def _merge(base: Mapping[str, Any], update: Mapping[str, Any]) -> dict[str, Any]:
    """Return `base` with `update` merged into it recursively, expanding dotted keys to nesting."""
    merged = dict(base)
    for key, value in update.items():
        head, dot, rest = str(key).partition(".")  # training.engine means training: {engine: …}
        if dot:
            key, value = head, {rest: value}
        if isinstance(value, Mapping):
            value = _merge(merged[key] if isinstance(merged.get(key), dict) else {}, value)
        merged[key] = value
    return merged


def parse_overrides(entries: Iterable[str]) -> dict[str, Any]:
    """Parse `KEY=VALUE` texts, as given to `--config`, into a nested dict of config values.

    Each value is read as YAML, except that an unquoted `output` path is taken as it was typed.
    """
    overrides: dict[str, Any] = {}
    for entry in entries:
        key, equals, text = entry.partition("=")
        if not equals:
            raise QsweepError(f"--config takes KEY=VALUE (got {entry!r})")
        verbatim = key == "output" and not text.startswith(("'", '"'))
        value = text if verbatim else parse_yaml(text, f"--config {key}")
        overrides = _merge(overrides, {key: value})
    return overrides


def _default_files(has_sweeps: bool) -> list[Path]:
    """Return the working folder's config file, `config/config.yaml` or `.yml`, in a list.

    It is an error if both files exist. It is also an error if neither exists, unless `has_sweeps`
    says that the command line gives the sweeps; the list is then empty.
    """
    existing = [path for path in DEFAULT_FILES if os.path.lexists(path)]
    if len(existing) > 1:
        raise QsweepError(
            f"both {existing[0]} and {existing[1]} exist; remove one, or name the one to use"
        )
    if existing or has_sweeps:
        return existing
    here = Path.cwd()
    parent_studies = [p for p in here.parents if any((p / name).exists() for name in DEFAULT_FILES)]
    similar_files = sorted({*Path().glob("config/[Cc]onfig*"), *Path().glob("[Cc]onfig.*")})
    advice = "name a config file, or make a study with `qsweep init`"
    if similar_files:
        advice = f"if you mean {similar_files[0]}, rename it or name it on the command line"
    elif parent_studies:
        advice = f"run this in {parent_studies[0]}, which has one"
    raise QsweepError(f"there is no {DEFAULT_FILES[0]} in {here}; {advice}")


def _read_nonempty(path: Path) -> dict[str, Any]:
    """Return the keys and values of a config file, and raise QsweepError if it has none."""
    values = read_yaml(path)
    if not values:
        raise QsweepError(f"{path} is empty; it needs at least a line like 'sweeps: {{d: 8}}'")
    return values


def load_config(
    files: Iterable[Path],
    overrides: Mapping[str, Any] | None = None,
    declared: Mapping[str, Any] | None = None,
) -> Config:
    """Read config files, apply overrides, and return the validated config.

    Later files win over earlier ones, key by key, and `overrides` win over all files.

    Args:
        files: The config files. With none, the working folder's `config/config.yaml` is read.
        overrides: Values for single keys, such as those given with `--config`.
        declared: The values that a Snakefile's `configfile:` line has loaded. If `files` is empty,
            they are used in place of the working folder's config file.
    """
    paths, overrides = list(files), _merge({}, overrides or {})
    values = dict(declared) if declared and not paths else {}
    paths = paths or ([] if values else _default_files("sweeps" in overrides))
    read = read_yaml if "sweeps" in overrides or len(paths) > 1 else _read_nonempty
    for layer in [*map(read, paths), overrides]:
        values = _merge(values, layer)
    return config_of(values)


def config_of(values: Mapping[str, Any]) -> Config:
    """Return the validated config for a mapping of top-level keys, which may be dotted."""
    if not values:
        raise QsweepError("the config is empty; it needs at least 'sweeps', as in {'d': 8}")
    values = _merge({}, values)
    for name, section in _SHARED_SECTIONS.items():
        for key in values.keys() & section.model_fields.keys():
            raise QsweepError(f"'{key}' belongs under '{name}:', or in a sweep entry")
    return Config.parse(values)
