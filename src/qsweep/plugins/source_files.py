"""Finding and reading plugin files and the local modules that they import, without running them."""

import ast
import contextlib
import functools
import importlib.util
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import NamedTuple, Self

from qsweep._util.errors import QsweepError

MAX_BYTES = 10**7  # the largest source file that is read


class Source(NamedTuple):
    """The path and the source text of one Python module. A namespace package has both empty."""

    file: str
    text: str
    folders: list[str] | None  # where a package's submodules are; None for a plain module

    @classmethod
    def read(cls, file: Path, folders: Sequence[str] | None = None) -> Self:
        """Read a Python file. `folders` are the folders of its submodules, if it is a package."""
        try:
            if file.stat().st_size > MAX_BYTES:
                raise QsweepError(f"{file} is over {MAX_BYTES // 10**6} MB; keep data in arrays")
            text = importlib.util.decode_source(file.read_bytes())
        except OSError as error:
            raise QsweepError(f"cannot read the plugin {file}: {error.strerror}") from None
        except (SyntaxError, UnicodeError):
            raise QsweepError(f"{file} is not Python source in UTF-8") from None
        return cls(str(file), text, None if folders is None else list(folders))

    @classmethod
    def of(cls, spec: ModuleSpec | None) -> Self | None:
        """Return an import spec's source, or None unless it is a .py file or namespace package."""
        if spec is None:
            return None
        folders = spec.submodule_search_locations
        if spec.origin and spec.origin.endswith(".py"):
            return cls.read(Path(spec.origin), folders)
        return cls("", "", list(folders)) if folders and not spec.origin else None

    def imports(self, name: str) -> Iterator[str]:
        """Yield every dotted name that this module's import statements may load as a module.

        Imports inside functions count, `from a import b` yields "a.b", and the module's own package
        comes last. `name` is this module's name, against which relative imports are resolved.
        """
        package = name if self.folders is not None else name.rpartition(".")[0]
        with contextlib.suppress(SyntaxError, ValueError):  # importing it reports the error
            for node in ast.walk(ast.parse(self.text)):
                if isinstance(node, ast.Import):
                    yield from (alias.name for alias in node.names)
                elif isinstance(node, ast.ImportFrom) and (package or not node.level):
                    relative = "." * node.level + (node.module or "")
                    base = importlib.util.resolve_name(relative, package)
                    yield from (f"{base}.{alias.name}" for alias in node.names)
        yield package


@functools.cache
def _holds_distributions(folder: Path) -> bool:
    """Return whether a folder is one into which pip installs packages."""
    return folder.name in ("site-packages", "dist-packages") or any(folder.glob("*.dist-info"))


def find_anywhere(name: str, skip: object) -> ModuleSpec | None:
    """Return the spec that a first import of a top-level module would find, or None.

    Every finder in `sys.meta_path` is asked, except `skip`. `importlib.util.find_spec` cannot do
    this: it answers from `sys.modules`, which may hold another folder's module of this name, and it
    would ask the calling bundle again.
    """
    specs = (finder.find_spec(name, None) for finder in sys.meta_path if finder is not skip)
    return next(filter(None, specs), None)


def is_installed(name: str, spec: ModuleSpec | None, users_folders: Sequence[str]) -> bool:
    """Return whether a top-level module is the standard library's, qsweep's or installed by pip.

    `spec` is the module's import spec, if it has one. A module that lies directly in one of
    `users_folders` does not count as installed by pip.
    """
    if name in sys.stdlib_module_names or name in ("qsweep", "__main__"):
        return True
    places = (spec.submodule_search_locations or [spec.origin or ""]) if spec else []
    folders = {Path(place).parent for place in places if place} - set(map(Path, users_folders))
    return any(map(_holds_distributions, folders))


def find_in(name: str, folders: Sequence[str]) -> ModuleSpec | None:
    """Return the spec of the last part of a dotted module name, sought only in these folders."""
    return PathFinder.find_spec(name.rpartition(".")[2], list(folders))
