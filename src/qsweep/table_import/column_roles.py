"""Which column of a user's table plays which role."""

import re
from collections.abc import Mapping, Sequence

from qsweep._util.errors import QsweepError
from qsweep.store.identity import SETTING_NAMES

NUMERIC = ("alpha", "n", "d", "m_star", "time")
# Roles that are no column's own name have a prefix.
LABEL, OWN = "by ", "own "
# A table with all of these is a study's `runs`, of any format.
_OWN_SIGNS = {"group", "d", "m_star", "outcome", "teacher", "init_scale", "engine", "max_steps"}
_ALIASES = {"α": "alpha", "m*": "m_star", "mstar": "m_star"}


def plain(name: object) -> str:
    text = re.sub(r"[\s_-]+", "_", re.sub(r"[\u200b\ufeff]", "", str(name)).strip("# \t\xa0\"'"))
    return _ALIASES.get(text.casefold(), text.casefold())


class Roles:
    """`names` has the user's name for some roles, and `by` the columns to fit apart by."""

    def __init__(self, names: Mapping[str, str], by: Sequence[str]) -> None:
        self._asked = {**names, **{LABEL + name: name for name in by}}
        taken = set(map(plain, names.values()))
        usual = [role for role in (*NUMERIC, "seed", "group") if role not in taken]
        self._wanted = {role: role for role in usual} | self._asked

    def locate(self, header: Sequence[object]) -> dict[str, int] | None:
        """Positions by role, or None if this is not the header."""
        names = [plain(name) for name in header]
        found = {role for role, name in self._wanted.items() if plain(name) in names}
        if not (("alpha" in found or {"n", "d"} <= found) and found >= {"time", *self._asked}):
            return None
        by_alpha = "alpha" in found and ("n" not in self._asked or "d" not in found)
        found.discard("n" if by_alpha else "alpha")
        positions = {role: self._position(role, header) for role in self._wanted if role in found}
        for role in [role for role in positions if role.startswith(LABEL)]:
            same = {r for r in positions if positions[r] == positions[role]}
            if same & {"alpha", "time"}:
                raise QsweepError(f"--by {self._wanted[role]} would leave nothing to fit")
            if same & {"d", "m_star", "group"}:  # these are fitted apart anyway
                del positions[role]
        if set(names) >= _OWN_SIGNS:
            ours = (*SETTING_NAMES[2:], "pieces", "outcome", "error")
            own = [name for name in ours if name in names]
            positions |= {OWN + name: names.index(name) for name in own}
        return positions

    def _position(self, role: str, header: Sequence[object]) -> int:
        """Spelling is free, unless it is all that tells two columns apart."""
        name = self._wanted[role]
        alike = [k for k, cell in enumerate(header) if plain(cell) == plain(name)]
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
        names = {role: repr(self._wanted.get(role, role)) for role in (*NUMERIC, *self._asked)}
        more = "".join(f", {names[r]}" for r in self._asked if r not in ("alpha", "n", "d", "time"))
        found = ", ".join(str(cell) for cell in header if cell != "")
        return QsweepError(
            f"no header has the columns {names['alpha']} (or {names['n']} and {names['d']}), "
            f"{names['time']}{more}; found {found[:200] or 'nothing'}. "
            "Name other columns with --alpha-column, --time-column and the like"
        )
