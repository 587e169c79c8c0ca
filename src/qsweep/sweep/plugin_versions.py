"""Which version of a piece a study uses, so that it reuses only runs that this version made.

A version has a label, which stands in the key of its runs, and a record in `store/pieces/`. The
record holds a digest of the piece's syntax, a digest of each file that it was seen to read, and
what it returned when it was probed. A piece is still that version while all three hold.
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

from qsweep._util import late_files
from qsweep._util.errors import QsweepError
from qsweep.model import plugin_draws
from qsweep.model.model_settings import Ensemble
from qsweep.plugins.bundle import Bundle
from qsweep.plugins.config_keys import Value
from qsweep.plugins.digests import digest, file_digest, watching_files
from qsweep.plugins.plugin_registry import PLUGINS, SHARED, Plugin, PluginUse
from qsweep.store import schemas
from qsweep.store.shards import Store
from qsweep.sweep import plugin_probes
from qsweep.sweep.plugin_probes import Summary

_FORMAT_3_BLOCK = 64  # format 3 called a piece again for each so many samples


class Version(NamedTuple):
    label: str
    syntax: str
    files: dict[str, str | None]  # digests, by their path from the working folder
    probes: Summary | None  # None for a piece that never returns the same twice

    def changed_file(self, digests: "Digests") -> str | None:
        return next((path for path in self.files if digests[path] != self.files[path]), None)

    def returns_the_same(self, use: PluginUse, summary: Summary | None) -> bool:
        if self.probes is None or summary is None:
            return self.probes is summary
        return plugin_probes.agree(use, self.probes, summary)


class Digests(dict[str, str | None]):
    """Those of files, each taken when it is first asked for."""

    def __missing__(self, path: str) -> str | None:
        return self.setdefault(path, file_digest(path))


def _place(use: PluginUse, ensemble: Ensemble) -> str:
    """The beginning of the names of a piece's records, for these arguments and sizes."""
    return f"pieces/{digest(plugin_probes.context(use, ensemble))}"


def _read(path: Path) -> Version | None:
    with contextlib.suppress(ValueError, TypeError):  # a damaged record is as good as none
        return Version(**json.loads(Store.read(path) or b""))
    return None


def _from_the_working_folder(path: str) -> str:
    inside = Path(path).is_relative_to(Path.cwd())
    return str(Path(path).relative_to(Path.cwd())) if inside else path


def _format_3_called_it_rightly(use: PluginUse, d: int) -> bool:
    """That format changed the type of list defaults, and drew samples 64 at a time."""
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
    """Labels the pieces of one launch. New records wait in `code.records` until jobs run.

    Attributes:
        changes: A note for each piece that is no longer a version that the store knows.
        files: The files that the pieces depend on, besides their modules.
    """

    def __init__(self, output: Path, code: Bundle) -> None:
        self._root, self._code, self._digests = output / "store", code, Digests()
        self._labels: dict[str, str] = {}
        self._opened: dict[Plugin, set[str]] = {}  # over all its probes, since it may cache a file
        self.changes: set[str] = set()
        self.files: set[str] = set()

    @functools.cached_property
    def _stored_labels(self) -> set[tuple[str, str, str]]:
        """The kind, name and label of each piece that a stored run has used or recorded."""
        found = set()
        for path in self._root.glob("runs/*/*.parquet"):
            with contextlib.suppress(OSError, KeyError, TypeError, ValueError, pa.ArrowException):
                about = schemas.description(pq.read_schema(path))
                for saved in [*about["settings"].get("pieces", {}).values(), *about["record"]]:
                    if isinstance(saved, dict) and saved.keys() >= {"kind", "name", "code"}:
                        found.add((saved["kind"], saved["name"], saved["code"]))
        return found

    def _examined(self, use: PluginUse, ensemble: Ensemble) -> Version:
        """The piece as it is now, with no label yet."""
        opened = self._opened.setdefault(use.plugin, set(self._code.opened))
        with watching_files(opened), self._code.serving():
            first, second = plugin_probes.probe(use, ensemble), plugin_probes.probe(use, ensemble)
        module = self._code.files()[str(use.plugin.file)]
        own = {self._code.modules[name].file for name in self._code.announced()}
        paths = sorted(map(_from_the_working_folder, opened - own))
        self.files.update(paths)
        files = {path: self._digests[path] for path in paths}
        return Version(
            "",
            self._code.syntax(module),
            files,
            first if plugin_probes.agree(use, first, second) else None,
        )

    def _difference(self, use: PluginUse, known: Version, now: Version) -> str | None:
        if known.syntax != now.syntax:
            return "its code"
        if path := known.changed_file(self._digests):
            return f"the file {path}"
        return None if known.returns_the_same(use, now.probes) else "what it returns"

    def _new_label(self, use: PluginUse, ensemble: Ensemble, now: Version, taken: set[str]) -> str:
        """Format 3 kept no records, and labelled a piece by its text. That label is taken over
        by the first version that is seen with that text."""
        by_text = use.plugin.code
        stored = (use.kind, use.name, by_text) in self._stored_labels
        if stored and not taken and _format_3_called_it_rightly(use, ensemble.d):
            return by_text
        rounded = [f"{value:.4e}" for row in now.probes or [] for value in row]
        label = digest([now.syntax, sorted(map(str, now.files.values())), rounded])
        return digest([label, now.probes]) if label in taken else label

    def _label(self, use: PluginUse, ensemble: Ensemble, place: str) -> str:
        now = self._examined(use, ensemble)
        paths = sorted(self._root.glob(f"{place}-*.json"), key=lambda path: path.stat().st_mtime)
        known = [version for version in map(_read, paths) if version]
        differences = [self._difference(use, version, now) for version in known]
        if None in differences:
            return known[differences.index(None)].label
        label = self._new_label(use, ensemble, now, {version.label for version in known})
        self._code.records[f"{place}-{label}.json"] = json.dumps(
            now._replace(label=label)._asdict()
        )
        recorded = {path.stem.partition("-")[2] for path in self._root.glob("pieces/*.json")}
        others = {code for *plugin, code in self._stored_labels if plugin == [use.kind, use.name]}
        if known or others - recorded - {label}:
            self.changes.add(
                f"the {use.kind} {use} has changed in {differences[-1] if known else 'its code'}, "
                "so the runs that are stored for it are not reused"
            )
        return label

    def labelled(self, use: PluginUse, ensemble: Ensemble) -> PluginUse:
        """A piece with the label of its present version. A `version=` of the user's is kept.

        Args:
            use: The piece, with its arguments.
            ensemble: The model in which it is used, whose sensing has its label already.
        """
        if use.plugin.version or use.plugin.file not in self._code.files():
            return use
        if (place := _place(use, ensemble)) not in self._labels:
            self._labels[place] = self._label(use, ensemble, place)
        use.plugin.labels.add(self._labels[place])
        return dataclasses.replace(use, code=self._labels[place], bound=use.plugin)

    def is_current(self, use: PluginUse, ensemble: Ensemble) -> bool:
        """Whether a stored run was made by the present version of a piece.

        Args:
            use: The piece as the run has it.
            ensemble: The run's model.
        """
        if (plugin := _plugin_named(use)) is None or dict(
            use.arguments
        ).keys() - plugin.keys.keys():
            return False
        present = dataclasses.replace(use, code=plugin.code, bound=plugin)
        return self.labelled(present, ensemble).code == use.code


def _plugin_named(use: PluginUse) -> Plugin | None:
    return next((p for p in PLUGINS.values() if (p.kind, p.name) == (use.kind, use.name)), None)


class Guard:
    """Makes sure that a job stores only runs of the versions that its launch found."""

    def __init__(self, store: Store) -> None:
        self._root = store.root
        self._admitted: list[tuple[PluginUse, Version]] = []

    def admit(self, use: PluginUse, ensemble: Ensemble, arguments: Mapping[str, Value]) -> None:
        """Let the loaded piece of this name serve for its label, if it returns what it did.

        Args:
            use: The piece as the job's plan has it.
            ensemble: The model in which it is used.
            arguments: Values for its keys.
        """
        plugin = _plugin_named(use)
        if plugin is None or plugin.version:
            return
        plugin.labels.add(use.code)
        own = tuple((key, arguments[key]) for key in sorted(plugin.keys.keys() - set(SHARED)))
        use = dataclasses.replace(use, arguments=own)
        name = f"{_place(use, ensemble)}-{use.code}.json"
        late_files.wait_for(self._root / name)
        if (version := _read(self._root / name)) is None:
            raise QsweepError(
                f"{self._root / name} is missing; start the sweep again to restore it"
            )
        self._admitted.append((use, version))
        summary = None if version.probes is None else plugin_probes.probe(use, ensemble)
        if not version.returns_the_same(use, summary):
            raise _changed(use, "what it returns, which may also differ from host to host")

    def check_files(self) -> None:
        """Refuse to go on if a piece's data have changed. Its code comes from the store's copy."""
        digests = Digests()
        for use, version in self._admitted:
            data = {path: own for path, own in version.files.items() if not path.endswith(".py")}
            if path := version._replace(files=data).changed_file(digests):
                raise _changed(use, f"the file {path}")


def _changed(use: PluginUse, what: str) -> QsweepError:
    return QsweepError(
        f"since the launch, the {use.kind} {use} has changed in {what}. Nothing of that is stored; "
        "start the sweep again"
    )
