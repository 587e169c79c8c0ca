"""The commands that use a finished study: `qsweep rerun` and `qsweep export`."""

import warnings
from pathlib import Path
from typing import TYPE_CHECKING

import click

from qsweep._util.errors import QsweepError
from qsweep.cli.run_and_fit_commands import format_option, print_run
from qsweep.sweep.config import DEFAULT_FILES, load_config

if TYPE_CHECKING:
    from qsweep.store.result_tables import Results
    from qsweep.store.study_definition import Group

_TABLES = ["thresholds", "cells", "limits", "runs", "certificates"]
_results_option = click.option(
    "--results",
    "folder",
    type=click.Path(path_type=Path),
    metavar="FOLDER",
    help="The study's output folder. By default, it is the `output` of config/config.yaml.",
)


def _open(folder: Path | None) -> "Results":
    """Return the results in `folder`, or else those of the study in the working folder."""
    from qsweep.store.result_tables import load

    has_config = any(path.exists() for path in DEFAULT_FILES)
    return load(folder or (load_config([]).output if has_config else "results"))


def _group_called(results: "Results", text: str) -> "Group":
    """Return the one group whose key or name is `text`, or whose key begins with it."""
    groups = results.study.groups
    found = [group for group in groups if text in (group.key, group.name)]
    found = found or [group for group in groups if group.key.startswith(text)]
    if len(found) != 1:
        choices = [group.key + f" ({group.name})" * bool(group.name) for group in found or groups]
        raise QsweepError(
            f"{len(found) or 'no'} groups in {results.folder} are called {text!r}; give one of "
            + ", ".join(choices[:12] + ["…"] * (len(choices) > 12))
        )
    return found[0]


@click.command()
@click.argument("group")
@click.option("--n", type=int, required=True, help="The run's number of samples.")
@click.option("--seed", type=int, required=True, help="The run's seed.")
@click.option(
    "--record",
    multiple=True,
    metavar="NAMES",
    help="What to record along the run, such as mse,eigenvalues. By default, what the study did.",
)
@click.option(
    "--plot",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="Draw the losses and what was recorded to this .pdf, .png or .svg file.",
)
@_results_option
@format_option("json")
def rerun(
    group: str,
    n: int,
    seed: int,
    record: tuple[str, ...],
    plot: Path | None,
    folder: Path | None,
    style: str,
) -> None:
    """Train one run of a finished study again, from its stored settings.

    GROUP is the value of the run's column `group`, or the name of its sweep entry. The study's page
    gives this command for each run. Nothing is stored.
    """
    from qsweep.plugins.source_bundle import Bundle

    if plot is not None and plot.suffix.lower() not in (".pdf", ".png", ".svg"):
        raise QsweepError(f"the file for --plot must end in .pdf, .png or .svg (got {plot})")
    results = _open(folder)
    chosen = _group_called(results, group)
    names = " ".join(record).replace(",", " ").split()
    code = Bundle.read(results.study.plugins) if results.study.plugins else Bundle()
    with code.serving(), warnings.catch_warnings(record=True, action="always") as caught:
        row = {"group": chosen.key, "n": n, "seed": seed}
        run = results.rerun(row, **{"record": names} if record else {})
    for warning in caught:
        click.echo(f"Warning: {warning.message}", err=True)
    print_run(run, chosen.spec, n, seed, style, with_recording=bool(record) and plot is None)
    if plot is not None:
        from qsweep.analysis.varied_settings import coordinates
        from qsweep.figures import panel_grouping, pdf_output
        from qsweep.figures.single_run_figure import single_run

        labels = coordinates(results.thresholds).set_index(results.thresholds["group"])
        settings = [*labels.loc[chosen.key].items(), ("n", n), ("seed", seed)]
        title = f"{panel_grouping.title(settings)}, {run.outcome}"
        pdf_output.save_whole(plot, single_run(run, title, chosen.training.traits.timed))


@click.command()
@click.argument("table", type=click.Choice(_TABLES, case_sensitive=False))
@click.option(
    "--format",
    "style",
    type=click.Choice(["csv", "latex", "markdown"], case_sensitive=False),
    default="markdown",
    show_default=True,
    help="CSV has every digit. LaTeX, which needs booktabs, and Markdown have four.",
)
@_results_option
def export(table: str, style: str, folder: Path | None) -> None:
    """Print a table of a finished study for people: the settings that vary, and the results."""
    from qsweep.store import exported_tables

    text = str(exported_tables.FORMATS[style](exported_tables.for_people(_open(folder), table)))
    click.echo(text.encode(), nl=False)  # as UTF-8 in any locale, since it usually goes to a file
