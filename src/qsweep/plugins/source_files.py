"""Finding a plugin's files: itself, and the local modules that it imports. Nothing is run here."""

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

MAX_BYTES = 10**7  # of one file


class Source(NamedTuple):
    file: str
    text: str
    folders: list[str] | None  # of a package: where its modules are

    @classmethod
    def read(cls, file: Path, folders: Sequence[str] | None = None) -> Self:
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
        """None for what is not Python source."""
        if spec is None:
            return None
        folders = spec.submodule_search_locations
        if spec.origin and spec.origin.endswith(".py"):
            return cls.read(Path(spec.origin), folders)
        return cls("", "", list(folders)) if folders and not spec.origin else None

    def imports(self, name: str) -> Iterator[str]:
        """Whatever may be a module among what it imports, in any of its functions too."""
        package = name if self.folders is not None else name.rpartition(".")[0]
        with contextlib.suppress(SyntaxError, ValueError):  # running it will say where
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
    return folder.name in ("site-packages", "dist-packages") or any(folder.glob("*.dist-info"))


def find_anywhere(name: str, skip: object) -> ModuleSpec | None:
    """A top-level module, as an import would find it if it were not imported yet."""
    specs = (finder.find_spec(name, None) for finder in sys.meta_path if finder is not skip)
    return next(filter(None, specs), None)


def is_installed(name: str, spec: ModuleSpec | None, users_folders: Sequence[str]) -> bool:
    """Whether a top-level module is Python's, ours, or one that pip put there."""
    if name in sys.stdlib_module_names or name in ("qsweep", "__main__"):
        return True
    places = (spec.submodule_search_locations or [spec.origin or ""]) if spec else []
    folders = {Path(place).parent for place in places if place} - set(map(Path, users_folders))
    return any(map(_holds_distributions, folders))


def find_in(name: str, folders: Sequence[str]) -> ModuleSpec | None:
    return PathFinder.find_spec(name.rpartition(".")[2], list(folders))
