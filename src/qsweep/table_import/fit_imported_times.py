"""Fitting the recovery threshold α_c to each group of rows in a user's table."""

from typing import NamedTuple

import pandas as pd

from qsweep._util.errors import QsweepError
from qsweep.analysis import varied_settings
from qsweep.analysis.fit_settings import Fit
from qsweep.analysis.summary_report import THRESHOLD_HEADINGS
from qsweep.analysis.threshold_fit import fit_cells
from qsweep.analysis.thresholds_table import theory_lines, why_no_theory
from qsweep.analysis.times_by_alpha import Cells
from qsweep.engines.settings import AUTO
from qsweep.model.sensing import RANK_ONE
from qsweep.store.run_identity import RunSpec
from qsweep.table_import.column_roles import LABEL, STUDY
from qsweep.table_import.data_rows import log_note

MAX_GROUPS = 5000
MAX_ALPHAS, MAX_SEEDED_ALPHAS = 20_000, 1000  # in one fit; seeds are resampled, which is slow
# Columns of the thresholds table that do not come from the fit. They are null unless theory
# applies.
_UNFITTED = ["alpha_paper", "alpha_statistical", "alpha_predicted", "alpha_unique"]
# Columns that go at the end of the output, so that the others keep their places across releases.
_LAST = ["alpha_half_low", "alpha_half_high", "transition_width"]


class Fits(NamedTuple):
    """The results of `qsweep fit`: three tables that describe the fit of each group of rows."""

    thresholds: pd.DataFrame  # a row for each group, with its fitted threshold
    cells: pd.DataFrame  # a row for each group and α; `group` is a row number of `thresholds`
    labels: pd.DataFrame  # for each row of `thresholds`, the texts that name its group


def _spec(rows: pd.DataFrame) -> RunSpec | None:
    """Return the run spec of one group's rows, or None if no qsweep study wrote the table."""
    study_columns = {
        role.removeprefix(STUDY): rows[role] for role in rows if role.startswith(STUDY)
    }
    if not study_columns:
        return None
    settings: dict[str, object] = {name: rows[name].iloc[0] for name in ("d", "m_star")}
    settings |= {"pieces": study_columns["pieces"].iloc[0]} if "pieces" in study_columns else {}
    for name in study_columns.keys() - {"pieces", "outcome", "error"}:
        if text := study_columns[name].iloc[0].replace(",", "."):
            settings[name] = text.split() if name == "spectrum" else text
    if "learning_rate" in study_columns and study_columns["learning_rate"].nunique() > 1:
        settings["learning_rate"] = AUTO
    return RunSpec.from_settings(settings)


def _fit(
    rows: pd.DataFrame, settings: Fit, spec: RunSpec | None
) -> tuple[dict[str, str | float | None], pd.DataFrame]:
    """Fit one group's rows, and return its row of the thresholds table and its statistics by α.

    The row includes theory's thresholds if d and m_star are known, unless the run spec `spec` shows
    that theory does not apply.
    """
    rows = rows.rename(columns={STUDY + "outcome": "outcome"})
    fit = fit_cells(Cells(rows), settings, spec.training if spec else None)
    fitted = fit.record()
    record = {name: fitted[name] for name in fitted if name not in _LAST}
    record |= dict.fromkeys(_UNFITTED) | {name: fitted[name] for name in _LAST}
    no_theory = spec and spec.training and why_no_theory(spec.ensemble, spec.training)
    if "d" in rows and "m_star" in rows and not no_theory:
        sensing = str(spec.ensemble.sensing) if spec else RANK_ONE
        record |= theory_lines(
            int(rows["d"].iloc[0]),
            int(rows["m_star"].iloc[0]),
            sensing,
            spec.ensemble.field if spec else "real",
        )
    return record, fit.cells


def _column_name(role: str, taken: set[str]) -> str:
    """Return the output column's name for a grouping role, and add that name to `taken`.

    A --by column keeps the user's name, with by_ put before it if that name is already taken.
    """
    name = role.removeprefix(LABEL)
    while role.startswith(LABEL) and name in taken:
        name = f"by_{name}"
    taken.add(name)
    return name


def fit_groups(table: pd.DataFrame, settings: Fit) -> Fits:
    """Fit the threshold α_c separately for each combination of d, m_star, group and --by values.

    `table` is what `read_times` returns. A study's runs that ended in an error are left out.
    """
    if STUDY + "error" in table:
        failed = table[STUDY + "error"] != ""
        log_note(table.index[failed], "runs that could not be computed are left out")
        table = table[~failed]
    keys = [role for role in table if role in ("d", "m_star", "group") or role.startswith(LABEL)]
    grouped = table.groupby(keys) if keys else [((), table)]
    if not 0 < len(grouped) <= MAX_GROUPS:
        raise QsweepError(f"the table has {len(grouped):,} groups; 1 to {MAX_GROUPS:,} are allowed")
    parts = [rows for _, rows in grouped]
    limit = MAX_SEEDED_ALPHAS if "seed" in table and table["seed"].nunique() > 1 else MAX_ALPHAS
    if (count := max(rows["alpha"].nunique() for rows in parts)) > limit:
        raise QsweepError(
            f"one fit would have {count:,} distinct α, and the limit is {MAX_SEEDED_ALPHAS:,} "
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
    if all(specs) and not others.duplicated().any():  # a study's `group` is an unreadable hash
        labels = others
    front = pd.DataFrame({name: named.get(name) for name in ["d", "m_star", *named]}, named.index)
    numbered = [group_cells.assign(group=k) for k, group_cells in enumerate(cells)]
    return Fits(front.join(pd.DataFrame(records)), pd.concat(numbered), labels)
