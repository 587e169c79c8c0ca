"""Checking that another library still has a private name on which qsweep relies."""

import importlib.metadata
import operator
from typing import Any

from qsweep._util.errors import QsweepError


def library_changed(package: str, change: str) -> QsweepError:
    """Return the error for an installed library that qsweep cannot work with.

    Args:
        package: The library's name, as pip knows it.
        change: What is different, as words that follow the library's name and version.
    """
    return QsweepError(
        f"{package} {importlib.metadata.version(package)} {change}; install qsweep again, so that "
        "pip brings the versions that qsweep was tested with"
    )


def require(package: str, owner: object, path: str) -> Any:
    """Return an attribute of a library's object, or raise a clear error if it is gone.

    Call this before setting or overriding an attribute too. Python would accept one that the
    library no longer reads, and the change would then have no effect.

    Args:
        package: The library's name, as pip knows it.
        owner: The object, class or module.
        path: The attribute's name, which may have dots.
    """
    try:
        return operator.attrgetter(path)(owner)
    except AttributeError:
        name = getattr(owner, "__name__", type(owner).__name__)
        raise library_changed(package, f"has no {name}.{path}, on which qsweep relies") from None
