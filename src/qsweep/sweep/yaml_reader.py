"""A strict YAML reader for configs, which refuses duplicate keys and oversized documents.

Every scalar but null is left as text, for the type of its setting to interpret. PyYAML's own rules
would read `1e-5` as text but `010` as the octal number 8.
"""

from pathlib import Path
from typing import Any

import yaml

from qsweep._util.errors import QsweepError
from qsweep._util.text_encoding import decode

# Limits on a document, far above what a real config needs. They turn a wrong file, or aliases that
# multiply or refer to themselves, into an error message.
MAX_BYTES = 10 * 2**20
MAX_VALUES = 10**6  # counted after aliases are expanded
MAX_DEPTH = 20  # levels of nested lists and mappings


class _Reader:
    """A converter from one document's YAML nodes to Python values, which enforces the limits."""

    def __init__(self, name: str) -> None:
        self._name, self._value_count = name, 0

    def _error(self, node: yaml.Node, message: str) -> QsweepError:
        """Return a QsweepError with the document's name and the node's line before `message`."""
        return QsweepError(f"{self._name}, line {node.start_mark.line + 1}: {message}")

    def convert(self, node: yaml.Node, depth: int = 0) -> Any:
        """Return a node, nested `depth` levels deep, as a list, a dict, a string or None."""
        self._value_count += 1
        if self._value_count > MAX_VALUES or depth > MAX_DEPTH:
            raise self._error(
                node,
                f"more than {MAX_VALUES:,} values or {MAX_DEPTH} levels; "
                "check for aliases that multiply or refer to themselves",
            )
        if isinstance(node, yaml.SequenceNode):
            return [self.convert(item, depth + 1) for item in node.value]
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, depth + 1)
        return None if node.tag.endswith(":null") else node.value

    def _mapping(self, node: yaml.MappingNode, depth: int) -> dict[str, Any]:
        """Return a mapping node as a dict, refusing duplicate keys and applying `<<` merge keys.

        A key that is written in the mapping wins over a merged key, and an earlier merged mapping
        wins over a later one.
        """
        explicit: dict[str, Any] = {}
        inherited: dict[str, Any] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise self._error(key, "a key must be a plain name")
            content, name = self.convert(value, depth), key.value.strip()
            if key.tag.endswith(":merge"):
                for source in content if isinstance(content, list) else [content]:
                    if not isinstance(source, dict):
                        raise self._error(key, "'<<' must refer to a mapping")
                    inherited = source | inherited
            elif name in explicit:
                raise self._error(key, f"duplicate key '{name}'")
            else:
                explicit[name] = content
        return inherited | explicit


def parse_yaml(text: str, name: str) -> Any:
    """Parse YAML text into lists, dicts, strings and None. Errors call the text by `name`."""
    try:
        root = yaml.compose(text, Loader=yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = "; indent with spaces, not tabs" if "'\\t'" in str(error.problem) else ""
        raise QsweepError(f"{name}{line}: not valid YAML: {error.problem}{hint}") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise QsweepError(f"{name}: not valid YAML: {str(error).splitlines()[0]}") from None
    return None if root is None else _Reader(name).convert(root)


def read_yaml(path: Path) -> dict[str, Any]:
    """Return the top-level mapping of a YAML file, or an empty dict for an empty file."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise QsweepError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise QsweepError(f"{path} is larger than a config can be ({MAX_BYTES >> 20} MB)")
    text = decode(data, path).replace("\xa0", " ")  # no-break spaces come with pasted text
    content = parse_yaml(text, str(path))
    if content is not None and not isinstance(content, dict):
        raise QsweepError(f"{path} must hold 'key: value' lines")
    return content or {}
