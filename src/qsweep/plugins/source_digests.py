"""Digests of what a plugin depends on: the syntax of its code, and the files that it reads."""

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
# Files in these folders, or with these suffixes of compiled code, are not the user's data.
_NOT_THE_USERS = (sys.prefix, sys.base_prefix, "/proc", "/sys", "/dev", "/etc", "/usr")
_COMPILED = (".pyc", ".so", ".nbi", ".nbc", ".kernel")
# For each active `watching_files` context, the path and the flags of every file opened in it.
_watchers: list[list[tuple[object, int]]] = []


def digest(value: object) -> str:
    """Return a hash of a value: the first 16 hexadecimal digits of the SHA-256 of its JSON.

    Args:
        value: Anything that JSON can hold.
    """
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def _outline(node: object) -> object:
    """Return a syntax tree as nested lists and dicts, without docstrings or empty fields.

    Empty fields are dropped because versions of Python differ in which ones they have.
    """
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
    """Return a digest of Python source that ignores its comments, its docstrings and its layout.

    Args:
        text: The source. If it does not parse, the digest is of the exact text.
    """
    try:
        return digest(_outline(ast.parse(text)))
    except (SyntaxError, ValueError, RecursionError):
        return digest(text)


def file_digest(path: str) -> str | None:
    """Return a digest of a .py file's syntax or of another file's bytes, or None if unreadable."""
    try:
        if path.endswith(".py"):
            return syntax_digest(importlib.util.decode_source(Path(path).read_bytes()))
        with Path(path).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:16]
    except (OSError, SyntaxError, UnicodeError):
        return None


def _note_opening(event: str, arguments: tuple[object, ...]) -> None:
    """Record an "open" audit event's path and flags for the innermost `watching_files` context."""
    if event == "open" and _watchers and isinstance(flags := arguments[2], int):
        _watchers[-1].append((arguments[0], flags))


@functools.cache
def _listen() -> None:
    """Install the audit hook that records opened files, once in each process."""
    sys.addaudithook(_note_opening)  # Python cannot remove an audit hook


def _is_data(path: Path) -> bool:
    """Return whether a path is a user's file: not compiled code, a system file or a library's."""
    in_qsweep = path.is_relative_to(Path(__file__).parents[1])
    in_system = any(map(path.is_relative_to, _NOT_THE_USERS)) and not path.is_relative_to(
        Path.cwd()
    )
    installed = "site-packages" in path.parts or "dist-packages" in path.parts
    return not (in_qsweep or in_system or installed or path.suffix in _COMPILED) and path.is_file()


@contextlib.contextmanager
def watching_files(found: set[str]) -> Iterator[None]:
    """Collect the user's files that Python reads, and does not write, within this context.

    Args:
        found: The set to which the files' absolute paths are added when the context ends.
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
