"""Matching the column names of a user's table to roles, such as alpha, time or seed."""

import re
from collections.abc import Mapping, Sequence

from qsweep._util.errors import QsweepError
from qsweep.store.run_identity import SETTING_NAMES

NUMERIC = ("alpha", "n", "d", "m_star", "time")
# Prefixes of two kinds of role: "by x" is a column x given to --by, and "own x" is the column x of
# a runs table that qsweep itself wrote.
LABEL, STUDY = "by ", "own "
# A table with all of these columns is the runs table of a qsweep study, from any release.
_STUDY_COLUMNS = {"group", "d", "m_star", "outcome", "teacher", "init_scale", "engine", "max_steps"}
_ALIASES = {"α": "alpha", "m*": "m_star", "mstar": "m_star"}


def normalised(name: object) -> str:
    """Return a column name in a normal form, so that case, spacing and aliases do not matter."""
    text = re.sub(r"[\s_-]+", "_", re.sub(r"[\u200b\ufeff]", "", str(name)).strip("# \t\xa0\"'"))
    return _ALIASES.get(text.casefold(), text.casefold())


class Roles:
    """The columns that `qsweep fit` looks for in a header, each under the name of its role.

    `names` maps a role, such as "time", to the user's name for that column. Other roles are sought
    under their own names. `by` lists further columns, each of whose values gets a separate fit.
    """

    def __init__(self, names: Mapping[str, str], by: Sequence[str]) -> None:
        self._asked = {**names, **{LABEL + name: name for name in by}}
        taken = set(map(normalised, names.values()))
        usual = [role for role in (*NUMERIC, "seed", "group") if role not in taken]
        self._wanted = {role: role for role in usual} | self._asked

    def locate(self, header: Sequence[object]) -> dict[str, int] | None:
        """Return each role's column index in a row, or None if the row is not the header.

        The header must name the time, alpha (or else n and d), and every column that the user asked
        for. If it has both alpha and n, only one of the two is returned.
        """
        names = [normalised(name) for name in header]
        present = {role for role, name in self._wanted.items() if normalised(name) in names}
        if not (
            ("alpha" in present or {"n", "d"} <= present) and present >= {"time", *self._asked}
        ):
            return None
        by_alpha = "alpha" in present and ("n" not in self._asked or "d" not in present)
        present.discard("n" if by_alpha else "alpha")
        positions = {role: self._position(role, header) for role in self._wanted if role in present}
        for role in [role for role in positions if role.startswith(LABEL)]:
            same_column = {r for r in positions if positions[r] == positions[role]}
            if same_column & {"alpha", "time"}:
                raise QsweepError(f"--by {self._wanted[role]} would leave nothing to fit")
            if same_column & {"d", "m_star", "group"}:  # these are fitted apart anyway
                del positions[role]
        if set(names) >= _STUDY_COLUMNS:
            study_names = (*SETTING_NAMES[2:], "pieces", "outcome", "error")
            in_header = [name for name in study_names if name in names]
            positions |= {STUDY + name: names.index(name) for name in in_header}
        return positions

    def _position(self, role: str, header: Sequence[object]) -> int:
        """Return the index of the header's column for a role, or raise an error if two match.

        Names are compared in their normal form. If several match, an exact match with the name that
        the user gave decides.
        """
        name = self._wanted[role]
        alike = [k for k, cell in enumerate(header) if normalised(cell) == normalised(name)]
        exact = [k for k in alike if str(header[k]).strip() == name and role in self._asked]
        if len(exact or alike) > 1:
            first, second = (str(header[k]).strip() for k in alike[:2])
            remedy = "rename one"
            if first != second and role != "group":
                flag = "by" if role.startswith(LABEL) else f"{role.replace('_', '-')}-column"
                remedy = f"choose one with --{flag}"
            raise QsweepError(f"two columns are named {first!r} and {second!r}; {remedy}")
        return (exact or alike)[0]

    def missing(self, header: Sequence[object]) -> QsweepError:
        """Return the error for a table with no usable header. It quotes the cells of `header`."""
        names = {role: repr(self._wanted.get(role, role)) for role in (*NUMERIC, *self._asked)}
        more = "".join(f", {names[r]}" for r in self._asked if r not in ("alpha", "n", "d", "time"))
        found = ", ".join(str(cell) for cell in header if cell != "")
        return QsweepError(
            f"no header has the columns {names['alpha']} (or {names['n']} and {names['d']}), "
            f"{names['time']}{more}; found {found[:200] or 'nothing'}. "
            "Name other columns with --alpha-column, --time-column and the like"
        )
