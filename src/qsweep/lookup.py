"""Loading what a registry names, so that a registry itself imports nothing."""

import functools
import pkgutil
from typing import Any


@functools.cache
def load(path: str) -> Any:
    """The object at module:name."""
    return pkgutil.resolve_name(path)
