"""Fitting a user's table, group by group."""

from typing import NamedTuple

import pandas as pd

from qsweep._util.errors import QsweepError
from qsweep.analysis import varied_settings
from qsweep.analysis.cells import Cells
from qsweep.analysis.fit_settings import Fit
from qsweep.analysis.summary_report import THRESHOLD_HEADINGS
from qsweep.analysis.threshold_fit import fit_cells
from qsweep.analysis.thresholds_table import theory_lines, why_no_theory
from qsweep.engines.settings import AUTO
from qsweep.model.sensing import RANK_ONE
from qsweep.store.identity import RunSpec
from qsweep.table_import.column_roles import LABEL, OWN
from qsweep.table_import.data_rows import tell

MAX_GROUPS = 5000
MAX_ALPHAS, MAX_SEEDED_ALPHAS = 20_000, 1000  # in one fit; seeds are resampled, which is slow
_UNFITTED = ["alpha_paper", "alpha_statistical", "alpha_predicted", "alpha_unique"]
# A column's place in the CSV never changes, so the newest go last.
_LAST = ["alpha_half_low", "alpha_half_high", "transition_width"]


class Fits(NamedTuple):
    thresholds: pd.DataFrame
    cells: pd.DataFrame  # here `group` is the row of the thresholds
    labels: pd.DataFrame  # text that tells those rows apart


def _spec(rows: pd.DataFrame) -> RunSpec | None:
    """The settings of these runs, if they come from a study."""
    own = {role.removeprefix(OWN): rows[role] for role in rows if role.startswith(OWN)}
    if not own:
        return None
    settings: dict[str, object] = {name: rows[name].iloc[0] for name in ("d", "m_star")}
    settings |= {"pieces": own["pieces"].iloc[0]} if "pieces" in own else {}
    for name in own.keys() - {"pieces", "outcome", "error"}:
        if text := own[name].iloc[0].replace(",", "."):
            settings[name] = text.split() if name == "spectrum" else text
    if "learning_rate" in own and own["learning_rate"].nunique() > 1:
        settings["learning_rate"] = AUTO
    return RunSpec.from_settings(settings)


def _fit(
    rows: pd.DataFrame, settings: Fit, spec: RunSpec | None
) -> tuple[dict[str, str | float | None], pd.DataFrame]:
    rows = rows.rename(columns={OWN + "outcome": "outcome"})
    fit = fit_cells(Cells(rows), settings, spec.training if spec else None)
    found = fit.record()
    record = {name: found[name] for name in found if name not in _LAST}
    record |= dict.fromkeys(_UNFITTED) | {name: found[name] for name in _LAST}
    obstacle = spec and spec.training and why_no_theory(spec.ensemble, spec.training)
    if "d" in rows and "m_star" in rows and not obstacle:
        sensing = str(spec.ensemble.sensing) if spec else RANK_ONE
        record |= theory_lines(int(rows["d"].iloc[0]), int(rows["m_star"].iloc[0]), sensing)
    return record, fit.cells


def _column_name(role: str, taken: set[str]) -> str:
    """A label's column has the user's name, with by_ before it if the fit has one of that name."""
    name = role.removeprefix(LABEL)
    while role.startswith(LABEL) and name in taken:
        name = f"by_{name}"
    taken.add(name)
    return name


def fit_groups(table: pd.DataFrame, settings: Fit) -> Fits:
    """A fit for each value of d, m_star, group and the labels."""
    if OWN + "error" in table:
        failed = table[OWN + "error"] != ""
        tell(table.index[failed], "runs that could not be computed are left out")
        table = table[~failed]
    keys = [role for role in table if role in ("d", "m_star", "group") or role.startswith(LABEL)]
    grouped = table.groupby(keys) if keys else [((), table)]
    if not 0 < len(grouped) <= MAX_GROUPS:
        raise QsweepError(f"the table has {len(grouped):,} groups; 1 to {MAX_GROUPS:,} are allowed")
    parts = [rows for _, rows in grouped]
    most = MAX_SEEDED_ALPHAS if "seed" in table and table["seed"].nunique() > 1 else MAX_ALPHAS
    if (found := max(rows["alpha"].nunique() for rows in parts)) > most:
        raise QsweepError(
            f"one fit would have {found:,} distinct α, and the limit is {MAX_SEEDED_ALPHAS:,} "
            f"with seeds and {MAX_ALPHAS:,} without; round α, so that runs share their values"
        )
    values = [[rows[key].head(1).tolist()[0] for key in keys] for rows in parts]
    specs = [_spec(rows) for rows in parts]
    records, cells = zip(*map(_fit, parts, [settings] * len(parts), specs), strict=True)

    taken = {"d", "m_star", "group", *records[0], *THRESHOLD_HEADINGS}
    named = pd.DataFrame(values, columns=[_column_name(key, taken) for key in keys], dtype=object)
    labels = pd.DataFrame(
        {c: [str(v[k]) for v in values] for k, c in enumerate(named)}, named.index
    )
    if all(specs):
        columns = pd.DataFrame([spec.columns() for spec in specs if spec])
        varied = [name for name in varied_settings.coordinates(columns) if name not in named]
        named, labels = (
            named.join(columns[varied]),
            labels.join(varied_settings.coordinates(columns)[varied]),
        )
    others = labels.drop(columns="group", errors="ignore")
    if all(specs) and not others.duplicated().any():  # a hash says nothing
        labels = others
    front = pd.DataFrame({name: named.get(name) for name in ["d", "m_star", *named]}, named.index)
    numbered = [some.assign(group=k) for k, some in enumerate(cells)]
    return Fits(front.join(pd.DataFrame(records)), pd.concat(numbered), labels)
