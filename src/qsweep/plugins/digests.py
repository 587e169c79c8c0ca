"""Digests of what a piece depends on: the syntax of its code, and the files that it reads."""

import ast
import contextlib
import functools
import hashlib
import importlib.util
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path

_HAVE_DOCSTRINGS = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)
# Where Python and the system keep their own files, and the endings of compiled code.
_NOT_THE_USERS = (sys.prefix, sys.base_prefix, "/proc", "/sys", "/dev", "/etc", "/usr")
_COMPILED = (".pyc", ".so", ".nbi", ".nbc", ".kernel")
_watchers: list[list[tuple[object, int]]] = []


def digest(value: object) -> str:
    """Sixteen letters that stand for a value.

    Args:
        value: Anything that JSON can hold.
    """
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def _outline(node: object) -> object:
    """A syntax tree without its docstrings, and without the empty parts that Pythons differ in."""
    if isinstance(node, list):
        return [_outline(item) for item in node]
    if not isinstance(node, ast.AST):
        return repr(node)
    parts = dict(ast.iter_fields(node))
    if isinstance(node, _HAVE_DOCSTRINGS) and ast.get_docstring(node) is not None:
        parts["body"] = node.body[1:]
    kept = {name: _outline(part) for name, part in parts.items() if part not in (None, [])}
    return [type(node).__name__, kept]


@functools.lru_cache(maxsize=256)
def syntax_digest(text: str) -> str:
    """A digest of Python source that ignores its comments, its docstrings and its layout.

    Args:
        text: The source. If it does not parse, every letter counts.
    """
    try:
        return digest(_outline(ast.parse(text)))
    except (SyntaxError, ValueError, RecursionError):
        return digest(text)


def file_digest(path: str) -> str | None:
    """A digest of a file's syntax if it is Python, and else of its bytes. None if it is gone.

    Args:
        path: The file.
    """
    try:
        if path.endswith(".py"):
            return syntax_digest(importlib.util.decode_source(Path(path).read_bytes()))
        with Path(path).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:16]
    except (OSError, SyntaxError, UnicodeError):
        return None


def _note_opening(event: str, arguments: tuple[object, ...]) -> None:
    if event == "open" and _watchers and isinstance(flags := arguments[2], int):
        _watchers[-1].append((arguments[0], flags))


@functools.cache
def _listen() -> None:
    sys.addaudithook(_note_opening)  # which can never be removed


def _is_data(path: Path) -> bool:
    ours = path.is_relative_to(Path(__file__).parents[1])
    systems = any(map(path.is_relative_to, _NOT_THE_USERS)) and not path.is_relative_to(Path.cwd())
    installed = "site-packages" in path.parts or "dist-packages" in path.parts
    return not (ours or systems or installed or path.suffix in _COMPILED) and path.is_file()


@contextlib.contextmanager
def watching_files(found: set[str]) -> Iterator[None]:
    """Meanwhile, note the user's files that Python reads and does not write.

    Args:
        found: The set to which their absolute paths are added.
    """
    _listen()
    opened: list[tuple[object, int]] = []
    _watchers.append(opened)
    try:
        yield
    finally:
        _watchers.pop()
        named = [
            (Path(os.fsdecode(name)).absolute(), flags & os.O_ACCMODE)
            for name, flags in opened
            if isinstance(name, str | bytes | os.PathLike)
        ]
        written = {path for path, access in named if access != os.O_RDONLY}
        found.update(str(path) for path in {path for path, _ in named} - written if _is_data(path))
