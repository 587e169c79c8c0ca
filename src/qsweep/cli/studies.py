"""Commands about a whole study."""

import functools
from collections.abc import Callable
from pathlib import Path

import click

from qsweep.sweep.config import DEFAULT_FILES, Config, load_config, parse_overrides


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
    from qsweep.sweep import overview

    click.echo(overview.plan(config))


@_takes_config
def status(config: Config) -> None:
    """Show how far a sweep has come. Safe while it runs."""
    from qsweep.sweep import overview

    click.echo(overview.status(config))


def _output_in(folder: Path) -> Path:
    """Of a study's folder, its output folder or the store itself."""
    configs = [folder / name for name in DEFAULT_FILES if (folder / name).is_file()]
    named = [folder / load_config(configs[:1]).output] if configs else []
    places = [folder, *named, folder / "results", *[folder.parent] * (folder.name == "store")]
    for output in places:
        if (output / "store").is_dir():
            return output
    raise click.ClickException(f"there is no store in {folder}; name a study or its output folder")


@click.command()
@click.argument(
    "folders", metavar="FOLDER...", nargs=-1, required=True, type=click.Path(path_type=Path)
)
@click.option(
    "--into",
    type=click.Path(path_type=Path),
    metavar="OUTPUT",
    help="The output folder to add to; by default, that of the study in this folder.",
)
def merge(folders: tuple[Path, ...], into: Path | None) -> None:
    """Add other studies' stored work to this one. They are not changed.

    What is damaged or disagrees is named and left out, and then the exit status is 1.
    """
    from qsweep.store import files, merging
    from qsweep.store.shelves import Store
    from qsweep.sweep import overview

    output = into or Path(load_config([]).output)
    files.check_writable(output)
    target, sources = Store(output), [Store(_output_in(f), quiet=True) for f in folders]
    for folder, source in zip(folders, sources, strict=True):
        if source.root.resolve() == target.root.resolve():
            raise click.ClickException(f"{folder} has the very store that would be added to")
    whole = True
    for folder, source in zip(folders, sources, strict=True):
        result = merging.merge(source, target)
        click.echo(overview.merged(folder, result, source.damaged))
        whole &= not (result.conflicts or source.damaged)
    click.echo("`qsweep status` lists what the config does not yet ask for.")
    if not whole:
        raise click.ClickException("some work was left out, as listed above; all the rest came in")


@_takes_config
def preview(config: Config) -> None:
    """Draw what has finished so far into OUTPUT/partial. Safe while a sweep runs."""
    from qsweep.store.shelves import Store
    from qsweep.sweep import reports
    from qsweep.sweep.aggregate import aggregate
    from qsweep.sweep.launch import checked_study
    from qsweep.sweep.outputs import FIGURES, OPTIONAL

    study, output = checked_study(config), Path(config.output)
    store, folder = Store(output), output / "partial"
    if not store.root.is_dir():
        raise click.ClickException(f"nothing has finished yet: {store.root} does not exist")
    aggregate(study, store, folder, partial=True)
    reports.fit(folder, config.fit)
    for name in ["phase_diagram", *FIGURES]:
        if name not in OPTIONAL or getattr(config, name):
            reports.report(folder, name)
    click.echo(
        f"{reports.summary(folder)}\n\nPartial phase diagram: {folder / 'phase_diagram.pdf'}"
    )
