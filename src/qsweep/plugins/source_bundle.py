"""A snapshot of the source of a study's plugin files, and the import hook that runs it.

The files are read once, at the launch. Every job runs that text, even if the files are edited.
"""

import contextlib
import functools
import importlib
import importlib.abc
import io
import json
import sys
import tempfile
import zipfile
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import ClassVar, Self

from qsweep._util.errors import QsweepError
from qsweep.plugins import source_files
from qsweep.plugins.plugin_registry import PLUGINS, where
from qsweep.plugins.source_digests import digest, syntax_digest, watching_files
from qsweep.plugins.source_files import Source

MAX_MODULES = 2000
_CONTENTS = "contents.json"


@functools.cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    """Return a temporary folder that lasts as long as this process."""
    return tempfile.TemporaryDirectory(prefix="qsweep-plugins-")


@contextlib.contextmanager
def _without_numbas_cache() -> Iterator[None]:
    """Point numba's disk cache at an empty folder, for the duration of the context.

    Otherwise numba would reuse a function's machine code after its helpers or data have changed.
    """
    from numba import config

    usual, config.CACHE_DIR = config.CACHE_DIR, tempfile.mkdtemp(dir=_scratch().name)
    try:
        yield
    finally:
        config.CACHE_DIR = usual


class Bundle(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """The source text of a study's plugin files and of the local modules that they import.

    A bundle is also an import finder and loader, which runs these modules from the saved text.
    `modules` maps each module's name to its source, and `roots` names those that the config lists.
    """

    _imported: ClassVar[set[str]] = set()  # the modules that any bundle has run in this process

    def __init__(self) -> None:
        self.modules: dict[str, Source] = {}
        self.roots: list[str] = []
        self.working_folder = ""  # the working folder at the time when the files were read
        self._imports: dict[str, set[str]] = {}  # the names that each module may import
        # The folders in which local modules are sought. A bundle loaded from a zip has none.
        self._folders: list[str] = []
        # Modules that were imported dynamically, and that no import statement names.
        self._dynamic_imports: set[str] = set()
        self._codes: dict[str, str] = {}  # the results of `code`, by module
        self.opened: set[str] = set()  # the data files that the modules read when imported
        # JSON records of new plugin versions that are yet to be stored, by path in the store.
        self.records: dict[str, str] = {}

    @classmethod
    def read(cls, plugins: Sequence[str]) -> Self:
        """Return a bundle of the files or modules that a config lists, after importing them."""
        if any(isinstance(finder, Bundle) for finder in sys.meta_path):
            raise QsweepError('a plugin starts a study; put that under if __name__ == "__main__":')
        self = cls()
        self.working_folder = str(Path.cwd())
        importlib.invalidate_caches()
        files = {name: Path(name).expanduser().absolute() for name in plugins}
        files = {name: path for name, path in files.items() if name.endswith(".py")}
        self._folders = [
            *dict.fromkeys(str(path.parent) for path in files.values()),
            str(Path.cwd()),
        ]
        for name in plugins:
            self.roots.append(self._add_file(files[name]) if name in files else self.require(name))
        self.run()
        return self

    def _add_file(self, path: Path) -> str:
        """Add a plugin file to the bundle, and return its module name.

        The name is the file's stem if an import of that name finds this file. Otherwise a name is
        generated.
        """
        source, name = Source.read(path), path.stem
        if not (name.isidentifier() and self._gather(name) == source):
            name = f"qsweep_plugin_{len(self.roots)}"
            self._keep(name, source)
        return name

    def require(self, name: str) -> str:
        """Add a module and its parent packages to the bundle, even if installed; return `name`."""
        if not all(map(str.isidentifier, name.split("."))):
            raise QsweepError(f"plugins: {name!r} is neither a .py file nor a module's name")
        if not self._gather(name, installed=True):
            advice = f"; for the file, write {name}.py" * Path(f"{name}.py").exists()
            raise QsweepError(f"plugins: there is no module {name!r} of Python source{advice}")
        return name

    def _gather(self, name: str, installed: bool = False) -> Source | None:
        """Find a module by name, add it and its local imports to the bundle, and return its source.

        Return None if it is not found, is not Python source, or belongs to the standard library or
        to qsweep. A module that pip installed also gives None, unless `installed` is true.
        """
        package = name.rpartition(".")[0]
        if name in self.modules or not name:
            return self.modules.get(name)
        if package:
            parent = self._gather(package, installed)
            spec = source_files.find_in(name, parent.folders) if parent and parent.folders else None
        else:
            spec = source_files.find_anywhere(name, skip=self)
            if not source_files.is_installed(name, spec, self._folders):
                spec = source_files.find_in(name, self._folders) or spec
            elif not installed or name in (*sys.stdlib_module_names, "qsweep", "__main__"):
                return None
        if (source := Source.of(spec)) and name not in self.modules:
            self._keep(name, source)
        return source

    def _keep(self, name: str, source: Source) -> None:
        """Store a module's source, note the names that it imports, and add the local ones too."""
        if len(self.modules) >= MAX_MODULES:
            raise QsweepError(f"the plugins import over {MAX_MODULES:,} local modules")
        self.modules[name], self._imports[name] = source, set()
        for imported in source.imports(name):
            while imported:  # importing a module also imports its parent packages
                self._imports[name].add(imported)
                imported = imported.rpartition(".")[0]
        self._follow(name)

    def _follow(self, name: str) -> None:
        """Add the local modules that the module `name` imports to the bundle.

        Raise an error if an import finds another file than the one of that name beside the module.
        """
        home = Path(self.modules[name].file).parent
        for imported in sorted(self._imports[name]):
            used, beside = self._gather(imported), home / f"{imported}.py"
            if used and "." not in name and beside.exists() and Path(used.file) != beside:
                raise QsweepError(f"both {used.file} and {beside} are {imported}; rename one")

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        """Return the import spec of a module in the bundle, or None to leave it to other finders.

        A local module that is imported dynamically is added first, unless the bundle came from a
        zip.
        """
        if name not in self.modules and self._folders and self._gather(name):
            self._dynamic_imports.add(name)
        if (source := self.modules.get(name)) is None:
            return None
        spec = ModuleSpec(name, self, origin=source.file or None)
        spec.submodule_search_locations, spec.has_location = source.folders, bool(source.file)
        return spec

    def exec_module(self, module: ModuleType) -> None:
        """Run a module from its text in the bundle."""
        file, text, _ = self.modules[module.__name__]
        self._imported.add(module.__name__)
        with _without_numbas_cache() if "numba" in text else contextlib.nullcontext():
            exec(compile(text, file, "exec", dont_inherit=True), vars(module))

    @contextlib.contextmanager
    def serving(self) -> Iterator[None]:
        """Make imports look in this bundle first, for the duration of the context."""
        sys.meta_path.insert(0, self)
        try:
            yield
        finally:
            sys.meta_path.remove(self)

    def run(self) -> None:
        """Import the plugin files afresh, replacing the plugins that they registered before.

        Each plugin's `code` is set to its declared version, or else to a digest of its source.
        """
        for name in self._imported | self.modules.keys():
            sys.modules.pop(name, None)
        for key in [key for key, plugin in PLUGINS.items() if plugin.file in self.files()]:
            del PLUGINS[key]
        self._imported.clear()
        with self.serving(), watching_files(self.opened):
            for name in self.roots:
                self._import(name)
        modules = self.files()
        for plugin in PLUGINS.values():
            if plugin.file in modules:
                if plugin.replaced in modules and plugin.replaced != plugin.file:
                    raise QsweepError(
                        f"{plugin.place}: {plugin.replaced} defines {plugin.name} too"
                    )
                plugin.code = plugin.version or self.code(modules[plugin.file])

    def _import(self, name: str) -> None:
        """Import one plugin file, turning any failure into a QsweepError with the file and line."""
        try:
            importlib.import_module(name)
        except (Exception, SystemExit) as error:
            place = where(error, self.files()) or self.modules[name].file
            reason = error.msg if isinstance(error, SyntaxError) else error
            kind = "" if isinstance(error, QsweepError) else f"{type(error).__name__}: "
            raise QsweepError(f"{place}: {kind}{reason}") from error
        for known in list(self._imports):  # the module may have extended sys.path
            self._follow(known)

    def files(self) -> dict[str, str]:
        """Return a mapping from the path of each file in the bundle to its module's name."""
        return {source.file: name for name, source in self.modules.items()}

    def _reached(self, names: set[str]) -> set[str]:
        """Return these module names, and those in the bundle that they import, even indirectly."""
        reached, frontier = set(), set(names)
        while frontier:
            reached |= frontier
            frontier = {
                m for n in frontier for m in self._imports[n] if m in self.modules
            } - reached
        return reached

    def statically_imported(self) -> set[str]:
        """Return the names of the plugin files' modules, and of all that their imports reach.

        Only import statements are followed, so dynamically imported modules are left out.
        """
        return self._reached(set(self.roots))

    def code(self, name: str) -> str:
        """Return a digest of the exact text of a module and of the bundled modules that it imports.

        Every dynamically imported module counts too. The paths of the files do not count.
        """
        if name in self._codes:
            return self._codes[name]
        reached = self._reached({name} | self._dynamic_imports)
        others = [(other, self.modules[other].text) for other in sorted(reached - {name})]
        return self._codes.setdefault(name, digest([self.modules[name].text, others]))

    def syntax(self, name: str) -> str:
        """Return a digest of the syntax of a module and of the bundled modules that it imports.

        Comments, docstrings and layout do not count, nor do dynamically imported modules.
        """
        others = sorted(self._reached({name}) - {name})
        texts = (self.modules[module].text for module in [name, *others])
        return digest([others, *map(syntax_digest, texts)])

    def to_zip(self) -> bytes:
        """Return the bundle as a zip archive of each module's text and a JSON list of paths."""
        buffer = io.BytesIO()
        places = {name: [source.file, source.folders] for name, source in self.modules.items()}
        contents = {"roots": self.roots, "modules": places, "codes": self._codes}
        contents["working_folder"] = self.working_folder
        with zipfile.ZipFile(buffer, "w") as archive:
            archive.writestr(zipfile.ZipInfo(_CONTENTS), json.dumps(contents, indent=1))
            for name, source in self.modules.items():
                archive.writestr(zipfile.ZipInfo(f"{name}.py"), source.text)
        return buffer.getvalue()

    @classmethod
    def from_zip(cls, data: bytes) -> Self:
        """Return the bundle that `to_zip` saved, without running any of its modules."""
        self = cls()
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            contents = json.loads(archive.read(_CONTENTS))
            for name, (file, folders) in contents["modules"].items():
                self.modules[name] = Source(file, archive.read(f"{name}.py").decode(), folders)
        self.roots, self._codes = contents["roots"], contents["codes"]
        self.working_folder = contents["working_folder"]
        return self
