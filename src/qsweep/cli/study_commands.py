"""Commands about a whole study."""

import functools
from collections.abc import Callable
from pathlib import Path

import click

from qsweep.sweep.config import Config, load_config, parse_overrides


def _takes_config(command: Callable[[Config], None]) -> click.Command:
    @click.command()
    @click.argument("file", metavar="[CONFIG]", required=False, type=click.Path(path_type=Path))
    @click.option(
        "--config",
        "overrides",
        multiple=True,
        metavar="KEY=VALUE",
        help="Override a key, as with Snakemake's --config. May be repeated.",
    )
    @functools.wraps(command)
    def loaded(file: Path | None, overrides: tuple[str, ...]) -> None:
        command(load_config([file] if file else [], parse_overrides(overrides)))

    return loaded


@click.command()
@click.argument("folder", metavar="DIR", type=click.Path(path_type=Path))
def init(folder: Path) -> None:
    """Make a study folder, in which both snakemake commands work."""
    from qsweep.sweep import scaffold

    for path in scaffold.init(folder):
        click.echo(f"Wrote {path}")
    click.echo("Edit the config, then run `snakemake --cores all` in that folder.")


@_takes_config
def plan(config: Config) -> None:
    """Check a config, and estimate what is left to compute."""
    from qsweep.sweep import plan_and_status

    click.echo(plan_and_status.plan(config))


@_takes_config
def status(config: Config) -> None:
    """Show how far a sweep has come. Safe while it runs."""
    from qsweep.sweep import plan_and_status

    click.echo(plan_and_status.status(config))


@click.command()
@click.argument(
    "folders", metavar="FOLDER...", nargs=-1, required=True, type=click.Path(path_type=Path)
)
@click.option(
    "--into",
    type=click.Path(path_type=Path),
    metavar="FOLDER",
    help="The study or output folder to add to; by default, the study in this folder.",
)
def merge(folders: tuple[Path, ...], into: Path | None) -> None:
    """Add other studies' stored work to this one. They are not changed.

    What is damaged or disagrees is named and left out, and then the exit status is 1.
    """
    from qsweep.store import atomic_files, merging
    from qsweep.store.shards import Store
    from qsweep.sweep import plan_and_status
    from qsweep.sweep.output_folders import output_of, sources_in

    output = output_of(into) if into else Path(load_config([]).output)
    atomic_files.check_writable(output)
    target = Store(output)
    sources = {p: Store(p, quiet=True) for folder in folders for p in sources_in(folder, output)}
    whole = True
    for folder, source in sources.items():
        result = merging.merge(source, target)
        click.echo(plan_and_status.merge_report(folder, result, source.damaged))
        whole &= not (result.conflicts or source.damaged)
    click.echo(f"The work is in {target.root}. `qsweep status` lists what no sweep asks for yet.")
    if not whole:
        raise click.ClickException("some work was left out, as listed above; all the rest came in")


@_takes_config
def preview(config: Config) -> None:
    """Draw what has finished so far into OUTPUT/partial. Safe while a sweep runs."""
    from qsweep.store.shards import Store
    from qsweep.sweep import reports, search_replay
    from qsweep.sweep.aggregate import aggregate
    from qsweep.sweep.jobs import checked_study
    from qsweep.sweep.output_files import FIGURES, OPTIONAL

    study, output = checked_study(config), Path(config.output)
    store, folder = Store(output), output / "partial"
    if not store.root.is_dir():
        raise click.ClickException(f"nothing has finished yet: {store.root} does not exist")
    aggregate(search_replay.so_far(study, store), store, folder, partial=True)
    reports.fit(folder, config.fit)
    for name in ["phase_diagram", *FIGURES]:
        if name not in OPTIONAL or getattr(config, name):
            reports.report(folder, name)
    click.echo(
        f"{reports.summary(folder)}\n\nPartial phase diagram: {folder / 'phase_diagram.pdf'}"
    )
