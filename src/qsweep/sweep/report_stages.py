"""The stages after aggregation: fitting thresholds, drawing figures and writing the summary."""

import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa

from qsweep._util.parallel import in_parallel
from qsweep.analysis.fit_settings import Fit
from qsweep.model.model_settings import CRITERIA
from qsweep.store import atomic_files, output_freshness, schemas
from qsweep.store.provenance import Origin
from qsweep.store.result_tables import Results
from qsweep.store.seed_and_size_sets import Block, Grid
from qsweep.store.study_definition import Group, entry_of
from qsweep.store.table_writing import to_records, write_table
from qsweep.sweep import output_files

# Imports stand inside the functions, so that each stage loads only the heavy libraries it uses.


def _search_columns(group: Group, record: Mapping[str, str | float | None]) -> dict[str, object]:
    """Return the columns of the thresholds table that describe a group's search for a precision.

    `record` is the group's row of that table, and its interval on `alpha_half` decides whether the
    precision was reached. The dict is empty for a group with no search.
    """
    if not group.searches:
        return {}
    goal, progress = group.searches[0].goal, group.searches[0].progress
    low, high = record["alpha_half_low"], record["alpha_half_high"]
    span = high - low if isinstance(low, float) and isinstance(high, float) else math.inf
    reached = span / 2 <= goal.precision * (1 + 1e-9)
    return {"precision": goal.precision, "precision_reached": reached, "search": progress.words}


def fit(folder: Path, settings: Fit, processes: int = 1) -> None:
    """Fit each group's threshold, and write the tables of cells, thresholds and limits.

    The aggregated runs and certificates are read from `folder`, and the new tables go there too.
    The groups are shared among up to `processes` processes.
    """
    from qsweep.analysis.large_d_table import families
    from qsweep.analysis.thresholds_table import RUN_COLUMNS, analyse_group

    results = Results(folder)
    about = results.about("runs")["settings"]
    tested = [settings.success.column] if settings.success else []
    runs = results.computed("runs", list(dict.fromkeys([*RUN_COLUMNS, *tested])))
    certificates = results.computed("certificates")
    rows_of = runs.groupby("group").indices
    keys = schemas.Keys(group.spec for group in results.study.groups)

    def analyse(number: int) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        """Return the numbered group's row of `thresholds`, and its rows of `cells`."""
        group = results.study.groups[number]
        ensemble = group.ensemble
        group_certificates = certificates[
            (certificates["d"] == ensemble.d)
            & (certificates["m_star"] == ensemble.m_star)
            & (certificates["covariance_exponent"] == ensemble.covariance_exponent)
            & (certificates["field"] == ensemble.field)
        ]
        certified = {}
        for criterion, name in zip(CRITERIA, ("unique", "least_trace"), strict=True):
            asked = group_certificates["seed"].isin(Grid.union(group.certified(criterion)).seeds)
            certified[name] = group_certificates.loc[asked, f"n_{name}"].dropna().to_numpy(float)
        record, by_size = analyse_group(
            ensemble,
            group.training,
            runs.iloc[rows_of.get(group.key, [])],
            certified,
            settings,
        )
        constants = keys.cells(group.spec, group.name) | {"group": group.key}
        plugins_keys = {field.name: constants[field.name] for field in keys.fields}
        rows = [constants | row | plugins_keys for row in to_records(by_size)]
        for row in rows if group.training.weight_decay_times_n else ():
            row["weight_decay"] = group.training.at(int(row["n"])).weight_decay
        return constants | record | _search_columns(group, record), rows

    if (
        not tested and (runs["outcome"] == "recovered").any()
    ):  # import it once, and not in each process
        import statsmodels.regression.linear_model  # noqa: F401
    analysed = in_parallel(analyse, range(len(results.study.groups)), processes)
    thresholds, cells = [row for row, _ in analysed], [row for _, rows in analysed for row in rows]
    about = {**about, "fit": settings.model_dump()}
    stamp = output_files.fit_stamp(results.stamp("runs"), settings)

    def write(name: str, rows: list[dict[str, Any]], schema: pa.Schema) -> Any:
        """Write rows as the stamped Parquet table of this name, and return them as a DataFrame."""
        table = pa.Table.from_pylist(rows, schemas.described(keys.added_to(schema), about))
        write_table(folder / f"{name}.parquet", table, stamp, with_csv=name == "thresholds")
        return table.to_pandas()

    tables = (
        write("thresholds", thresholds, schemas.THRESHOLDS),
        write("cells", cells, schemas.CELLS),
    )
    group_families = families(*tables, certificates, settings.confidence)
    limits = [record for family in group_families for record in family.records(settings.confidence)]
    write("limits", limits, schemas.LIMITS)


def _write_stamped(results: Results, name: str, text: str) -> None:
    """Write a text file into the results' folder, with the fit's stamp on its last line."""
    path = results.folder / name
    atomic_files.write(path, text + output_freshness.last_line(results.stamp("thresholds"), path))


def _draw(results: Results, name: str, even_empty: bool) -> bool:
    """Draw the named figure to its PDF, and return whether it had anything to show.

    A figure with nothing to show is written only if `even_empty`. Otherwise any PDF of that name
    that qsweep drew earlier is deleted.
    """
    from qsweep.figures import figure_registry, pdf_output

    sheet, path = (
        figure_registry.sheet(name, results),
        output_files.figure_path(results.folder, name),
    )
    if sheet.drawings or even_empty:
        # The stamp of an empty page in `figures/` never matches, so that no rule lists that page.
        is_listed = sheet.drawings or name == "phase_diagram"
        label = output_freshness.label(results.stamp("thresholds") if is_listed else "none", path)
        pdf_output.save(path, sheet.pages(), results.partial, keywords=label)
    elif output_freshness.is_ours(path):
        path.unlink()  # the file is left over from other settings
    return bool(sheet.drawings)


def _run_drawing_rule(folder: Path, rule: str, processes: int) -> None:
    """Draw those of a rule's figures that are out of date, and list those that show something.

    The rule `figures` also draws the phase diagram, and writes the page and the summary.
    """
    import qsweep.figures.pdf_output  # noqa: F401  (once, and not in each process)

    results, names = Results(folder), output_files.FIGURES[rule]
    stamp, fitted_at = results.stamp("thresholds"), (folder / "thresholds.parquet").stat().st_mtime

    def make(name: str) -> bool:
        if name in ("summary", "page"):
            return bool((summary if name == "summary" else page)(folder))
        # Tables that were made again keep their stamp even if they gained runs, as a preview's do.
        path = output_files.figure_path(folder, name)
        if output_freshness.has_stamp(path, stamp) and path.stat().st_mtime > fitted_at:
            return True
        return _draw(results, name, even_empty=name == "phase_diagram")

    # The slowest figures come late in the registry. They start first, so that no process idles.
    work = [*reversed(names), *["phase_diagram", "page", "summary"] * (rule == "figures")]
    shows = dict(zip(work, in_parallel(make, work, processes), strict=True))
    _write_stamped(results, output_files.FILES[rule][0], "\n".join(filter(shows.get, names)))


def report(folder: Path, name: str, processes: int = 1) -> None:
    """Draw from the tables in `folder`: all that a rule makes, or one figure.

    `name` is the name of a drawing rule such as "figures", whose work is shared among up to
    `processes` processes. Or it names one figure, which is written even if it has nothing to show.
    """
    if name in output_files.FIGURES:
        _run_drawing_rule(folder, name, processes)
    else:
        _draw(Results(folder), name, even_empty=True)


def page(folder: Path) -> Path:
    """Write the study's page from the tables in `folder`, and return the page's path."""
    from qsweep.page.study_page import page_of

    results = Results(folder)
    typed = os.path.relpath(folder, os.environ.get(output_files.CALLERS_FOLDER, "."))
    _write_stamped(results, "index.html", page_of(results, typed))
    return folder / "index.html"


def _provenance_section(results: Results) -> str:
    """Return the summary's section on citing: the versions and CPUs that computed the study."""
    from qsweep.analysis.markdown_tables import markdown

    fitted, trained = Origin.of(results.about("thresholds")), results.computed_by()
    rows = [["stored results", *origin] for origin in trained if origin != fitted]
    rows.append(["the rest" if rows else "everything", *fitted])
    header = ["Computed", "qsweep", "Source (SHA-256)", "Packages", "CPU"]
    table = markdown(header, ([cell or "not recorded" for cell in row] for row in rows))
    return f"## To cite this study\n\n{table}\n"


def _starts_section(results: Results) -> dict[str, str]:
    """Return the summary's section on the initial students' overlaps, as {"Starts": text}.

    The section covers the groups that take no training step. The dict is empty if there are none.
    """
    from qsweep.analysis.summary_table import takes_no_step

    groups, parts = results.thresholds[takes_no_step(results.thresholds)], []
    if groups.empty:
        return {}
    from qsweep.analysis.single_neuron_theory import start_tables
    from qsweep.store.initial_overlaps import at_start

    settings = {group.key: (group.ensemble, group.training) for group in results.study.groups}
    for column in ("overlap", "hessian_overlap"):
        if len(starts := at_start(results, groups, column)):
            parts.append(start_tables(results.thresholds, starts, column, settings))
    return {"Starts": "\n\n".join(parts)} if parts else {}


def summary(folder: Path) -> str:
    """Write `summary.md` from the tables in `folder`, and return its main findings as text.

    The findings are also saved to a file, which is printed at the end of a sweep.
    """
    from qsweep.analysis import paper_claims, scaling_laws
    from qsweep.analysis.headline_answer import answer
    from qsweep.analysis.markdown_tables import as_plain_text
    from qsweep.analysis.scaling_laws import scaling_findings
    from qsweep.analysis.summary_report import (
        error_report,
        estimation_notes,
        findings,
        limit_table,
        rate_advice,
        summarise,
    )

    results = Results(folder)
    thresholds, limits = (
        table.assign(name=table["name"].map(lambda x: as_plain_text(x) if type(x) is str else x))
        for table in (results.thresholds, results.limits)
    )
    results = results.view(thresholds, results.cells)
    runs = results.computed("runs", paper_claims.RUN_COLUMNS)
    errors = error_report(results.errors())
    sections = findings(thresholds, results.cells, in_d2=results.study.in_d2())
    sections |= _starts_section(results)
    sections |= scaling_findings(
        scaling_laws.Errors(thresholds, results.cells),
        lambda: results.computed("runs", scaling_laws.RUN_COLUMNS),
        results.fit_settings["confidence"],
    )
    confidence = results.fit_settings["confidence"]
    headline = answer(thresholds, results.cells, results.study.in_d2(), confidence)
    any_runs = Block([1], [0], certify=True)
    text = summarise(
        answer=headline,
        changed={name for group in results.study.groups for name in entry_of(group.spec, any_runs)},
        found=sections,
        thresholds=thresholds,
        limits=limits,
        cells=results.cells,
        runs=runs,
        certificates=results.computed("certificates"),
        errors=errors,
        fit=results.fit_settings,
        partial=results.partial,
    )
    _write_stamped(results, "summary.md", f"{text}\n{_provenance_section(results)}")
    parts = [*sections.values(), *estimation_notes(thresholds), *rate_advice(runs)]
    parts += [limit_table(limits)] * int(limits["log_slope"].notna().any())
    closing = "\n\n".join([*parts, *errors, headline])
    _write_stamped(results, output_files.CLOSING, closing)
    return closing
