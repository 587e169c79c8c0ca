"""Commands that need no study: one run, and one table's fit."""

import json
import math
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import click

import qsweep
from qsweep._util.errors import QsweepError
from qsweep._util.validation import Section
from qsweep.analysis.fit_settings import Fit
from qsweep.engines.settings import Training
from qsweep.model.model_settings import Model

_COLUMNS = ("alpha", "time", "n", "d", "m_star", "seed")
_ARRAYS = ("student", "curve", "_samples", "_weights", "_beyond_float64")


def _options(helps: Mapping[str, str]) -> Callable[[Any], Any]:
    def decorate(command: Any) -> Any:
        for name, text in reversed(list(helps.items())):
            alone: dict[str, Any] = (
                {"is_flag": False, "flag_value": "true"} if name == "online" else {}
            )
            command = click.option(f"--{name.replace('_', '-')}", help=text, **alone)(command)
        return command

    return decorate


def _helps(section: type[Section]) -> dict[str, str]:
    return {
        name: f"{field.description}." + ("" if field.default is None else f" [{field.default}]")
        for name, field in section.model_fields.items()
    }


def _given(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _format(*choices: str) -> Callable[[Any], Any]:
    kind = click.Choice(["text", *choices], case_sensitive=False)
    return click.option("--format", "style", type=kind, default="text", show_default=True)


@click.command()
@click.option("--d", required=True, help="Input dimension.")
@click.option("--m-star", default="1", show_default=True, help="Teacher width.")
@click.option("--alpha", help="n = ⌊α·d⌋.")
@click.option("--n", help="Sample size, in place of --alpha.")
@click.option("--n-over-d2", help="n/d², in place of --alpha.")
@click.option("--seed", default="0", show_default=True)
@click.option("--certify/--no-certify", default=True, help="Also decide if the fit is unique.")
@click.option("--device", default="cpu", show_default=True, help="cuda: a GPU, for large work.")
@_options(_helps(Model) | _helps(Training))
@_format("json")
def train(seed: str, device: str, style: str, **options: Any) -> None:
    """Train one student. The result is that row of any sweep."""
    from qsweep.devices.device_selection import choose_device
    from qsweep.devices.numpy_device import HOST
    from qsweep.sweep.config import Config
    from qsweep.sweep.jobs import checked_study

    jobs = {} if choose_device(device) is HOST else {"device": "cuda"}
    entry = {**_given(options), "seeds": [seed]}
    if "spectrum" in entry:
        entry["spectrum"] = entry["spectrum"].strip("[]").replace(",", " ").split()
    try:
        (group,) = checked_study(Config.parse({"sweeps": entry, "jobs": jobs})).groups
    except QsweepError as error:
        raise QsweepError(str(error).removeprefix("sweep 1: ")) from None
    (block,) = group.blocks
    if len(block.sizes) > 1:
        raise QsweepError("give the sample size, with --alpha, --n or --n-over-d2")
    place = {"n": block.sizes[0], "seed": block.seeds[0]}
    instance = qsweep.Instance.draw(**place, **dict(group.ensemble))
    with warnings.catch_warnings(action="ignore", category=qsweep.LearningRateWarning):
        run = qsweep.train(instance, device=device, **dict(group.training))
    row = {name: value for name, value in vars(run).items() if name not in _ARRAYS}
    row["unique"] = qsweep.certify(instance, device=device).unique if block.certify else None
    place = {"d": instance.d, "m_star": group.ensemble.m_star, **place}
    row = {**place, "alpha": instance.n / instance.d, **row}
    if style == "json":
        row = {
            k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in row.items()
        }
        click.echo(json.dumps(group.spec.columns() | row, indent=2))
        return
    for name, value in _given(row).items():
        click.echo(f"{name + ':':<22}{f'{value:.6g}' if isinstance(value, float) else value}")


@click.command()
@click.argument("file", type=click.Path(path_type=Path))
@_options({f"{role}_column": f"The column that holds {role}." for role in _COLUMNS})
@click.option("--by", multiple=True, help="Another column to fit apart by. May be repeated.")
@click.option("--decimal", type=click.Choice([".", ","]), help="The decimal mark, if in doubt.")
@click.option("--sheet", help="The sheet of a workbook, if several hold a table.")
@_options(_helps(Fit))
@click.option("--plot", type=click.Path(path_type=Path), help="Draw the fits to this PDF.")
@_format("json", "csv")
def fit(
    file: Path,
    by: tuple[str, ...],
    decimal: str | None,
    sheet: str | None,
    plot: Path | None,
    style: str,
    **options: Any,
) -> None:
    """Extrapolate α_c from a table of convergence times: text, a workbook or Parquet.

    The table has `alpha` (or `n` and `d`) and `time`, and may have `seed`, `d` and `m_star`.
    A time that is empty, NaN or inf marks a run that never recovered.
    """
    from qsweep.analysis import summary_report
    from qsweep.store.table_writing import to_csv, to_records
    from qsweep.table_import.read_table import read_times
    from qsweep.table_import.table_fits import fit_groups

    names = _given({role: options.pop(f"{role}_column") for role in _COLUMNS})
    settings = Fit.parse(_given(options))
    if plot is not None and plot.suffix.lower() != ".pdf":
        raise QsweepError(f"--plot writes a PDF, so the name must end in .pdf (got {plot})")
    table = read_times(file, names=names, by=by, decimal=decimal, sheet=sheet)
    thresholds, cells, labels = fit_groups(table, settings)
    if plot is not None:
        from qsweep.figures import alpha_figures, panel_grouping, recovery_figure
        from qsweep.figures.pdf_output import save

        dealt = panel_grouping.deal(thresholds.assign(group=thresholds.index), labels=labels)
        sheets = [
            alpha_figures.extrapolation(dealt, cells),
            recovery_figure.crossings(dealt, cells),
        ]
        save(plot, (page for sheet in sheets for page in sheet.pages()))
    if style == "json":
        click.echo(json.dumps(to_records(thresholds), indent=2))
    elif style == "csv":
        click.echo(to_csv(thresholds), nl=False)
    else:
        click.echo(summary_report.threshold_table(thresholds, labels))
