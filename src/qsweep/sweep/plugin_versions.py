"""Versions of plugins, by which a study reuses only the runs that its current plugins made.

A version has a label, which is part of the key of its runs, and a record in `store/pieces/`. The
record holds a digest of the plugin's syntax, a digest of each file that the plugin was seen to
read, and what the plugin returned when it was probed, that is, called on fixed arguments. A plugin
is still that version for as long as all three match.
"""

import contextlib
import dataclasses
import functools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from qsweep._util import file_latency
from qsweep._util.errors import QsweepError
from qsweep.model import plugin_draws
from qsweep.model.model_settings import Ensemble
from qsweep.plugins.config_keys import Value
from qsweep.plugins.plugin_registry import PLUGINS, SHARED, Plugin, PluginUse
from qsweep.plugins.source_bundle import Bundle
from qsweep.plugins.source_digests import digest, file_digest, watching_files
from qsweep.store import schemas
from qsweep.store.shards import Store
from qsweep.sweep import plugin_probes
from qsweep.sweep.plugin_probes import Summary

# The release that wrote store format 3 called a plugin once for each block of this many samples.
_FORMAT_3_BLOCK = 64


class Version(NamedTuple):
    """The record of one version of a plugin, as it is kept in the store.

    Attributes:
        label: The version's name, which is part of the key of its runs.
        syntax: A digest of the plugin file and its local imports, ignoring comments and layout.
        files: The digest of each file that the plugin read, by its path from the working folder.
        probes: A summary of what the plugin returned on fixed arguments, or None if two such calls
            gave different results.
    """

    label: str
    syntax: str
    files: dict[str, str | None]
    probes: Summary | None

    def changed_file(self, digests: "FileDigests") -> str | None:
        """Return the path of a file whose current digest differs from the recorded one, or None."""
        return next((path for path in self.files if digests[path] != self.files[path]), None)

    def returns_the_same(self, use: PluginUse, summary: Summary | None) -> bool:
        """Return whether a new probe's `summary` matches the recorded one, up to rounding.

        None, which marks a plugin whose results are not repeatable, matches only None.
        """
        if self.probes is None or summary is None:
            return self.probes is summary
        return plugin_probes.agree(use, self.probes, summary)


class FileDigests(dict[str, str | None]):
    """A cache of files' digests by path, each computed when it is first looked up."""

    def __missing__(self, path: str) -> str | None:
        return self.setdefault(path, file_digest(path))


def _record_prefix(use: PluginUse, ensemble: Ensemble) -> str:
    """Return the path prefix, within the store, of a plugin's version records.

    The prefix depends on the plugin's arguments, and on the model's sizes that its probe uses.
    """
    return f"pieces/{digest(plugin_probes.context(use, ensemble))}"


def _read_record(path: Path) -> Version | None:
    """Return the version record in a file, or None if the file is missing or damaged."""
    with contextlib.suppress(ValueError, TypeError):  # a damaged record counts as missing
        return Version(**json.loads(Store.read(path) or b""))
    return None


def _relative_to_working_folder(path: str) -> str:
    """Return a path relative to the working folder if it lies inside it, and else unchanged."""
    inside = Path(path).is_relative_to(Path.cwd())
    return str(Path(path).relative_to(Path.cwd())) if inside else path


def _format_3_runs_are_valid(use: PluginUse, d: int) -> bool:
    """Return whether the runs that store format 3 holds for a plugin can be reused.

    The release that wrote format 3 turned list arguments into tuples, and drew samples 64 at a
    time. Its runs are valid only if neither matters to this plugin at dimension d.
    """
    keys = use.plugin.keys
    for name, value in use.arguments:
        passed = keys[name].passed(value)
        if isinstance(value, tuple) and repr(value) != repr(passed):
            return False
    if use.kind not in ("inputs", "sensing"):
        return True
    with contextlib.suppress(QsweepError):
        rng = np.random.default_rng(0)
        first, second = (plugin_draws.draw(use, rng, _FORMAT_3_BLOCK, d) for _ in range(2))
        whole = plugin_draws.draw(use, np.random.default_rng(0), 2 * _FORMAT_3_BLOCK, d)
        if np.array_equal(first, whole[:_FORMAT_3_BLOCK]):
            return np.array_equal(second, whole[_FORMAT_3_BLOCK:])
    return not plugin_draws.draws_made_once(use, d)


class Versions:
    """The source of version labels for the plugins of one launch of a sweep.

    A plugin that matches a record in the store gets that record's label. Any other gets a new
    label, and its record is kept in `code.records` until `plugin_staging.keep` writes it to the
    store.

    Attributes:
        changes: A note for the user on each plugin that has changed since its runs were stored.
        files: The files that the plugins read, besides their own modules.
    """

    def __init__(self, output: Path, code: Bundle) -> None:
        self._root, self._code, self._digests = output / "store", code, FileDigests()
        self._labels: dict[str, str] = {}
        # The files that each plugin opened in any of its probes, since it may read a file only once
        # and cache it.
        self._opened: dict[Plugin, set[str]] = {}
        self.changes: set[str] = set()
        self.files: set[str] = set()

    @functools.cached_property
    def _stored_labels(self) -> set[tuple[str, str, str]]:
        """The (kind, name, label) of each plugin that a stored run has used or recorded."""
        labels = set()
        for path in self._root.glob("runs/*/*.parquet"):
            with contextlib.suppress(OSError, KeyError, TypeError, ValueError, pa.ArrowException):
                about = schemas.description(pq.read_schema(path))
                for saved in [*about["settings"].get("pieces", {}).values(), *about["record"]]:
                    if isinstance(saved, dict) and saved.keys() >= {"kind", "name", "code"}:
                        labels.add((saved["kind"], saved["name"], saved["code"]))
        return labels

    def _current_version(self, use: PluginUse, ensemble: Ensemble) -> Version:
        """Return a record of a plugin as it is now: its digests, and results of test calls."""
        opened = self._opened.setdefault(use.plugin, set(self._code.opened))
        with watching_files(opened), self._code.serving():
            first, second = plugin_probes.probe(use, ensemble), plugin_probes.probe(use, ensemble)
        module = self._code.files()[str(use.plugin.file)]
        module_files = {self._code.modules[name].file for name in self._code.statically_imported()}
        paths = sorted(map(_relative_to_working_folder, opened - module_files))
        self.files.update(paths)
        files = {path: self._digests[path] for path in paths}
        return Version(
            "",
            self._code.syntax(module),
            files,
            first if plugin_probes.agree(use, first, second) else None,
        )

    def _difference(self, use: PluginUse, known: Version, current: Version) -> str | None:
        """Return words for how a plugin's current version differs from a known one, or None.

        The words are "its code", "the file …" or "what it returns".
        """
        if known.syntax != current.syntax:
            return "its code"
        if path := known.changed_file(self._digests):
            return f"the file {path}"
        return None if known.returns_the_same(use, current.probes) else "what it returns"

    def _new_label(
        self, use: PluginUse, ensemble: Ensemble, current: Version, taken: set[str]
    ) -> str:
        """Return a label, not among those `taken`, for a plugin version that has no record yet.

        The label is usually a digest of the version's syntax, files and probe. Store format 3 kept
        no records, and labelled a plugin by a digest of its text. The first version that is seen
        with the same text takes over that label, if the runs stored under it are still valid.
        """
        text_label = use.plugin.code
        stored = (use.kind, use.name, text_label) in self._stored_labels
        if stored and not taken and _format_3_runs_are_valid(use, ensemble.d):
            return text_label
        rounded = [f"{value:.4e}" for row in current.probes or [] for value in row]
        label = digest([current.syntax, sorted(map(str, current.files.values())), rounded])
        return digest([label, current.probes]) if label in taken else label

    def _label(self, use: PluginUse, ensemble: Ensemble, prefix: str) -> str:
        """Return the label of the stored record that a plugin matches, or else make a new label.

        `prefix` starts the paths of the plugin's records. A new label also gets a new record and,
        if the store knows other versions of the plugin, a note in `changes`.
        """
        current = self._current_version(use, ensemble)
        paths = sorted(self._root.glob(f"{prefix}-*.json"), key=lambda path: path.stat().st_mtime)
        known = [version for version in map(_read_record, paths) if version]
        differences = [self._difference(use, version, current) for version in known]
        if None in differences:
            return known[differences.index(None)].label
        label = self._new_label(use, ensemble, current, {version.label for version in known})
        self._code.records[f"{prefix}-{label}.json"] = json.dumps(
            current._replace(label=label)._asdict()
        )
        recorded = {path.stem.partition("-")[2] for path in self._root.glob("pieces/*.json")}
        stored_labels = {
            code for *plugin, code in self._stored_labels if plugin == [use.kind, use.name]
        }
        if known or stored_labels - recorded - {label}:
            self.changes.add(
                f"the {use.kind} {use} has changed in {differences[-1] if known else 'its code'}, "
                "so the runs that are stored for it are not reused"
            )
        return label

    def labelled(self, use: PluginUse, ensemble: Ensemble) -> PluginUse:
        """Return a copy of `use` that carries the label of the plugin's current version.

        `use` is returned unchanged if the user has fixed the version with `version=`, or if the
        plugin is not from the config's plugin files.

        Args:
            use: The plugin, with its arguments.
            ensemble: The model in which it is used. A plugin sensing there must be labelled first.
        """
        if use.plugin.version or use.plugin.file not in self._code.files():
            return use
        if (prefix := _record_prefix(use, ensemble)) not in self._labels:
            self._labels[prefix] = self._label(use, ensemble, prefix)
        use.plugin.labels.add(self._labels[prefix])
        return dataclasses.replace(use, code=self._labels[prefix], bound=use.plugin)

    def is_current(self, use: PluginUse, ensemble: Ensemble) -> bool:
        """Return whether a stored run was made by the current version of a plugin.

        Args:
            use: The plugin with the arguments and the label that the stored run has.
            ensemble: The stored run's model.
        """
        if (plugin := _plugin_named(use)) is None or dict(
            use.arguments
        ).keys() - plugin.keys.keys():
            return False
        present = dataclasses.replace(use, code=plugin.code, bound=plugin)
        return self.labelled(present, ensemble).code == use.code


def _plugin_named(use: PluginUse) -> Plugin | None:
    """Return the plugin of this kind and name that is loaded in this process, or None."""
    return next((p for p in PLUGINS.values() if (p.kind, p.name) == (use.kind, use.name)), None)


class PluginGuard:
    """A job's check that its plugins are still the versions that the sweep's launch recorded.

    It raises QsweepError before any result of a changed plugin can be stored.
    """

    def __init__(self, store: Store) -> None:
        self._root = store.root
        self._verified: list[tuple[PluginUse, Version]] = []

    def verify(self, use: PluginUse, ensemble: Ensemble, arguments: Mapping[str, Value]) -> None:
        """Probe a loaded plugin, and raise QsweepError unless it returns what it did at launch.

        The plugin is registered under the label in `use`, and `check_files` then watches its files.
        A plugin whose version the user has fixed with `version=` is not checked.

        Args:
            use: The plugin with the label that the job's plan gives it.
            ensemble: The model in which the plugin is used.
            arguments: The values of the plugin's config keys.
        """
        plugin = _plugin_named(use)
        if plugin is None or plugin.version:
            return
        plugin.labels.add(use.code)
        plugin_arguments = tuple(
            (key, arguments[key]) for key in sorted(plugin.keys.keys() - set(SHARED))
        )
        use = dataclasses.replace(use, arguments=plugin_arguments)
        name = f"{_record_prefix(use, ensemble)}-{use.code}.json"
        file_latency.wait_for(self._root / name)
        if (version := _read_record(self._root / name)) is None:
            raise QsweepError(
                f"{self._root / name} is missing; start the sweep again to restore it"
            )
        self._verified.append((use, version))
        summary = None if version.probes is None else plugin_probes.probe(use, ensemble)
        if not version.returns_the_same(use, summary):
            raise _changed_error(use, "what it returns, which may also differ from host to host")

    def check_files(self) -> None:
        """Raise QsweepError if a data file that a verified plugin reads has changed since launch.

        Python files are not checked, because a job runs the store's copy of them.
        """
        digests = FileDigests()
        for use, version in self._verified:
            data = {
                path: recorded
                for path, recorded in version.files.items()
                if not path.endswith(".py")
            }
            if path := version._replace(files=data).changed_file(digests):
                raise _changed_error(use, f"the file {path}")


def _changed_error(use: PluginUse, what: str) -> QsweepError:
    """Return the error for a plugin that has changed since the launch, in the respect `what`."""
    return QsweepError(
        f"since the launch, the {use.kind} {use} has changed in {what}. "
        "No result of the changed plugin is stored; start the sweep again"
    )
