"""Docstrings that list the config keys which a function takes, from where those are declared."""

import inspect
import textwrap
from collections.abc import Callable
from typing import TypeVar

from qsweep._util.validation import Section

F = TypeVar("F", bound=Callable[..., object])


def lists_keys(*sections: type[Section], but: str = "") -> Callable[[F], F]:
    """End a function's docstring with each key of these sections, its default and its meaning."""
    lines = [
        textwrap.fill(
            f"{name}={field.default!r}: {field.description}.", 92, subsequent_indent="    "
        )
        for section in sections
        for name, field in section.model_fields.items()
        if field.description and name != but
    ]

    def document(function: F) -> F:
        keys = textwrap.indent("\n".join(lines), "    ")
        function.__doc__ = f"{inspect.getdoc(function)}\n\nKeys:\n{keys}"
        return function

    return document
