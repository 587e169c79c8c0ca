"""The commands that need no study: `qsweep train` for one run, and `qsweep fit` for a table."""

import json
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import qsweep
from qsweep._util.errors import QsweepError
from qsweep._util.settings_validation import Section, without_links
from qsweep.analysis.fit_settings import Fit
from qsweep.engines.settings import Training
from qsweep.model.model_settings import Model

if TYPE_CHECKING:
    from qsweep.store.run_identity import RunSpec

# The columns that `qsweep fit` reads. Each has an option, such as --alpha-column, to name it.
_COLUMNS = ("alpha", "time", "n", "d", "m_star", "seed")
# The attributes of a run's result that `qsweep train` does not print.
_NOT_PRINTED = ("student", "curve", "_samples", "_weights", "_beyond_float64")


def _options(helps: Mapping[str, str]) -> Callable[[Any], Any]:
    """Return a decorator that adds a text option to a command for each name and help text.

    The option `--online` may also be given with no value, which means true.
    """

    def decorate(command: Any) -> Any:
        for name, text in reversed(list(helps.items())):
            flag_settings: dict[str, Any] = (
                {"is_flag": False, "flag_value": "true"} if name == "online" else {}
            )
            command = click.option(f"--{name.replace('_', '-')}", help=text, **flag_settings)(
                command
            )
        return command

    return decorate


def _help_texts(section: type[Section]) -> dict[str, str]:
    """Return the help text for each key of a config section: its description and its default."""
    return {
        name: f"{without_links(field.description)}."
        + ("" if field.default is None else f" [{field.default}]")
        for name, field in section.model_fields.items()
    }


def _without_none(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the items whose value is not None, such as the options that the user gave."""
    return {name: value for name, value in options.items() if value is not None}


def format_option(*choices: str) -> Callable[[Any], Any]:
    """Return a decorator that adds the option `--format`, offering "text" and these choices."""
    kind = click.Choice(["text", *choices], case_sensitive=False)
    return click.option(
        "--format",
        "style",
        type=kind,
        default="text",
        show_default=True,
        help="How to print the result.",
    )


def print_run(
    run: "qsweep.Run",
    spec: "RunSpec",
    n: int,
    seed: int,
    style: str,
    with_recording: bool = False,
    **more: object,
) -> None:
    """Print a run's outcome and numbers.

    Args:
        run: The run.
        spec: Its settings, all of which are printed in JSON.
        n, seed: Its sample size and its seed.
        style: "text" or "json".
        with_recording: Whether to print what was recorded along the run too.
        **more: Further values to print, by name.
    """
    d, m_star = spec.ensemble.d, spec.ensemble.m_star
    row: dict[str, Any] = {"d": d, "m_star": m_star, "n": n, "seed": seed, "alpha": n / d}
    row |= {name: value for name, value in vars(run).items() if name not in _NOT_PRINTED} | more
    if style == "json":
        recorded = {name: values.tolist() for name, values in run._samples.items()}
        whole = spec.columns() | row | ({"trajectory": recorded} if with_recording else {})
        finite = json.loads(json.dumps(whole), parse_constant=lambda _: None)  # JSON has no NaN
        click.echo(json.dumps(finite, indent=2))
        return
    for name, value in _without_none(row).items():
        click.echo(f"{name + ':':<22}{f'{value:.6g}' if isinstance(value, float) else value}")
    if with_recording:
        click.echo(f"\n{run.trajectory.to_string(index=False, max_colwidth=60)}")


@click.command()
@click.option("--d", required=True, help="The input dimension.")
@click.option(
    "--m-star", default="1", show_default=True, help="The teacher's number of hidden units."
)
@click.option("--alpha", help="The sample ratio α, which gives n = ⌊α·d⌋ samples.")
@click.option("--n", help="The number of samples, in place of --alpha.")
@click.option("--n-over-d2", help="The number of samples over d², in place of --alpha.")
@click.option("--seed", default="0", show_default=True, help="The seed of all random draws.")
@click.option(
    "--certify/--no-certify",
    default=True,
    help="Also decide whether the teacher is the only positive semidefinite fit to the data.",
)
@click.option(
    "--device",
    default="cpu",
    show_default=True,
    help="cpu, or cuda to give large runs and certificates to a GPU.",
)
@_options(_help_texts(Model) | _help_texts(Training))
@format_option("json")
def train(seed: str, device: str, style: str, **options: Any) -> None:
    """Train one student, and print its outcome and losses.

    Give the sample size with --alpha, --n or --n-over-d2. Every `model` and `training` key of a
    config is an option here. The result is the same as that of the run with these settings and this
    seed in a sweep. Nothing is stored.
    """
    from qsweep.devices.device_selection import choose_device
    from qsweep.devices.numpy_device import HOST
    from qsweep.sweep.config import Config
    from qsweep.sweep.jobs import checked_study

    jobs = {} if choose_device(device) is HOST else {"device": "cuda"}
    entry = {**_without_none(options), "seeds": [seed]}
    if "spectrum" in entry:
        entry["spectrum"] = entry["spectrum"].strip("[]").replace(",", " ").split()
    try:
        (group,) = checked_study(Config.parse({"sweeps": entry, "jobs": jobs})).groups
    except QsweepError as error:
        raise QsweepError(str(error).removeprefix("sweep 1: ")) from None
    (block,) = group.blocks
    if len(block.sizes) > 1:
        raise QsweepError("give the sample size, with --alpha, --n or --n-over-d2")
    identity = {"n": block.sizes[0], "seed": block.seeds[0]}
    instance = qsweep.Instance.draw(**identity, **dict(group.ensemble))
    with warnings.catch_warnings(action="ignore", category=qsweep.LearningRateWarning):
        run = qsweep.train(instance, device=device, **dict(group.training))
    unique = qsweep.certify(instance, device=device).unique if block.certify else None
    print_run(run, group.spec, instance.n, identity["seed"], style, unique=unique)


@click.command()
@click.argument("file", type=click.Path(path_type=Path))
@_options({f"{role}_column": f"The name of the column that holds {role}." for role in _COLUMNS})
@click.option(
    "--by", multiple=True, help="Fit each value of this column separately. May be repeated."
)
@click.option(
    "--decimal",
    type=click.Choice([".", ","]),
    help="The table's decimal mark, if its numbers can be read in two ways.",
)
@click.option("--sheet", help="The sheet to read, if several sheets of a workbook hold a table.")
@_options({key: text for key, text in _help_texts(Fit).items() if key != "success"})
@click.option("--plot", type=click.Path(path_type=Path), help="Draw the fits to this PDF.")
@format_option("json", "csv")
def fit(
    file: Path,
    by: tuple[str, ...],
    decimal: str | None,
    sheet: str | None,
    plot: Path | None,
    style: str,
    **options: Any,
) -> None:
    """Estimate the threshold α_c from a table of convergence times.

    The threshold is the sample ratio α = n/d at which the fitted convergence time diverges. FILE
    may be delimited text, a workbook or Parquet. It needs the columns `alpha` (or `n` and `d`) and
    `time`, and may have `seed`, `d` and `m_star`. Each value of `d` and `m_star` is fitted
    separately.

    Keep the runs that never recovered in the table, with a time that is empty, NaN or inf.
    """
    from qsweep.analysis import summary_report
    from qsweep.store.table_writing import to_csv, to_records
    from qsweep.table_import.fit_imported_times import fit_groups
    from qsweep.table_import.read_table import read_times

    names = _without_none({role: options.pop(f"{role}_column") for role in _COLUMNS})
    settings = Fit.parse(_without_none(options))
    if plot is not None and plot.suffix.lower() != ".pdf":
        raise QsweepError(f"--plot writes a PDF, so the name must end in .pdf (got {plot})")
    table = read_times(file, names=names, by=by, decimal=decimal, sheet=sheet)
    thresholds, cells, labels = fit_groups(table, settings)
    if plot is not None:
        from qsweep.figures import curves_against_alpha, panel_grouping, recovery_figure
        from qsweep.figures.pdf_output import save

        panels = panel_grouping.split_into_panels(
            thresholds.assign(group=thresholds.index), labels=labels
        )
        sheets = [
            curves_against_alpha.extrapolation(panels, cells),
            recovery_figure.crossings(panels, cells),
        ]
        save(plot, (page for sheet in sheets for page in sheet.pages()))
    if style == "json":
        click.echo(json.dumps(to_records(thresholds), indent=2))
    elif style == "csv":
        click.echo(to_csv(thresholds), nl=False)
    else:
        click.echo(summary_report.threshold_table(thresholds, labels))
