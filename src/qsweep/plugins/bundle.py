"""A study's plugins as they were read once. All its jobs run this text, whatever the files hold."""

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
from qsweep.plugins.digests import digest, syntax_digest, watching_files
from qsweep.plugins.plugin_registry import PLUGINS, where
from qsweep.plugins.source_files import Source

MAX_MODULES = 2000
_CONTENTS = "contents.json"


@functools.cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="qsweep-plugins-")


@contextlib.contextmanager
def _without_numbas_cache() -> Iterator[None]:
    """numba would reuse a function's machine code after its helpers or its data have changed."""
    from numba import config

    usual, config.CACHE_DIR = config.CACHE_DIR, tempfile.mkdtemp(dir=_scratch().name)
    try:
        yield
    finally:
        config.CACHE_DIR = usual


class Bundle(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Modules by name, of which the `roots` are the plugins themselves."""

    _imported: ClassVar[set[str]] = set()  # the modules that any bundle has run in this process

    def __init__(self) -> None:
        self.modules: dict[str, Source] = {}
        self.roots: list[str] = []
        self.working_folder = ""  # in which they were read
        self._imports: dict[str, set[str]] = {}
        self._folders: list[str] = []  # where local modules are sought; none once it is stored
        self._unannounced: set[str] = set()  # imported by a call, and by no statement
        self._codes: dict[str, str] = {}
        self.opened: set[str] = set()  # the files that they read as they were imported
        self.records: dict[str, str] = {}  # of its pieces' new versions, by their place in a store

    @classmethod
    def read(cls, plugins: Sequence[str]) -> Self:
        """Read the files or modules that a config names, and run them."""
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
        """Under the name by which other plugins would import it, if that is free."""
        source, name = Source.read(path), path.stem
        if not (name.isidentifier() and self._gather(name) == source):
            name = f"qsweep_plugin_{len(self.roots)}"
            self._keep(name, source)
        return name

    def require(self, name: str) -> str:
        """Add an importable module and its package, even if they are installed."""
        if not all(map(str.isidentifier, name.split("."))):
            raise QsweepError(f"plugins: {name!r} is neither a .py file nor a module's name")
        if not self._gather(name, installed=True):
            advice = f"; for the file, write {name}.py" * Path(f"{name}.py").exists()
            raise QsweepError(f"plugins: there is no module {name!r} of Python source{advice}")
        return name

    def _gather(self, name: str, installed: bool = False) -> Source | None:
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
        if len(self.modules) >= MAX_MODULES:
            raise QsweepError(f"the plugins import over {MAX_MODULES:,} local modules")
        self.modules[name], self._imports[name] = source, set()
        for imported in source.imports(name):
            while imported:  # its packages run too
                self._imports[name].add(imported)
                imported = imported.rpartition(".")[0]
        self._follow(name)

    def _follow(self, name: str) -> None:
        home = Path(self.modules[name].file).parent
        for imported in sorted(self._imports[name]):
            used, beside = self._gather(imported), home / f"{imported}.py"
            if used and "." not in name and beside.exists() and Path(used.file) != beside:
                raise QsweepError(f"both {used.file} and {beside} are {imported}; rename one")

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self.modules and self._folders and self._gather(name):
            self._unannounced.add(name)
        if (source := self.modules.get(name)) is None:
            return None
        spec = ModuleSpec(name, self, origin=source.file or None)
        spec.submodule_search_locations, spec.has_location = source.folders, bool(source.file)
        return spec

    def exec_module(self, module: ModuleType) -> None:
        file, text, _ = self.modules[module.__name__]
        self._imported.add(module.__name__)
        with _without_numbas_cache() if "numba" in text else contextlib.nullcontext():
            exec(compile(text, file, "exec", dont_inherit=True), vars(module))

    @contextlib.contextmanager
    def serving(self) -> Iterator[None]:
        """Meanwhile, its modules are imported from here."""
        sys.meta_path.insert(0, self)
        try:
            yield
        finally:
            sys.meta_path.remove(self)

    def run(self) -> None:
        """Define its pieces anew, in place of those that its files defined before."""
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
        try:
            importlib.import_module(name)
        except (Exception, SystemExit) as error:
            place = where(error, self.files()) or self.modules[name].file
            reason = error.msg if isinstance(error, SyntaxError) else error
            kind = "" if isinstance(error, QsweepError) else f"{type(error).__name__}: "
            raise QsweepError(f"{place}: {kind}{reason}") from error
        for known in list(self._imports):  # it may have added to the import path
            self._follow(known)

    def files(self) -> dict[str, str]:
        """Each file's module."""
        return {source.file: name for name, source in self.modules.items()}

    def _reached(self, names: set[str]) -> set[str]:
        """These modules, and all that they import here."""
        reached, fresh = set(), set(names)
        while fresh:
            reached |= fresh
            fresh = {m for n in fresh for m in self._imports[n] if m in self.modules} - reached
        return reached

    def announced(self) -> set[str]:
        """The plugins, and the modules that their import statements name."""
        return self._reached(set(self.roots))

    def code(self, name: str) -> str:
        """A digest of the text of a module and of all that it imports here, wherever they lie."""
        if name in self._codes:
            return self._codes[name]
        reached = self._reached({name} | self._unannounced)
        others = [(other, self.modules[other].text) for other in sorted(reached - {name})]
        return self._codes.setdefault(name, digest([self.modules[name].text, others]))

    def syntax(self, name: str) -> str:
        """A digest of a module and of what its statements import, but for comments and layout."""
        others = sorted(self._reached({name}) - {name})
        texts = (self.modules[module].text for module in [name, *others])
        return digest([others, *map(syntax_digest, texts)])

    def to_zip(self) -> bytes:
        """The files under their modules' names, and a list of where they lay."""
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
        self = cls()
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            contents = json.loads(archive.read(_CONTENTS))
            for name, (file, folders) in contents["modules"].items():
                self.modules[name] = Source(file, archive.read(f"{name}.py").decode(), folders)
        self.roots, self._codes = contents["roots"], contents["codes"]
        self.working_folder = contents["working_folder"]
        return self
