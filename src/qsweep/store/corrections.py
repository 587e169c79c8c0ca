"""Corrections to the numerics, each with the stored results that it may have changed.

A stored file states how many corrections had been made when it was written. The results that a
later one can affect count as missing, and are computed again. All others stay.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from qsweep.store.identity import Subject


class Correction(NamedTuple):
    settings: Callable[[Subject], bool]
    # Which rows of such a shard, as an Arrow mask. Left out, all of them. Checkpoints have no
    # rows yet, so `settings` alone decides for them.
    rows: Callable[[Subject, Any], Any] | None = None


# Append only. The first entry leads from numerics version 1 to 2.
CORRECTIONS: list[Correction] = []


def current() -> int:
    return len(CORRECTIONS) + 1


def since(version: int, subject: Subject) -> list[Correction]:
    """The corrections after `version` that concern these settings."""
    return [c for c in CORRECTIONS[version - 1 :] if c.settings(subject)]


def still_valid(table: Any, subject: Subject, corrections: list[Correction]) -> Any:
    """The rows that none of the corrections can affect."""
    import pyarrow.compute as pc

    for correction in corrections:
        if correction.rows is None:
            return table.slice(0, 0)
        table = table.filter(pc.invert(correction.rows(subject, table)))
    return table
