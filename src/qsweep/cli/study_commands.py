"""The commands that act on a whole study: `init`, `plan`, `status`, `merge` and `preview`."""

import functools
from collections.abc import Callable
from pathlib import Path

import click

from qsweep.sweep.config import Config, load_config, parse_overrides


def _takes_config(command: Callable[[Config], None]) -> click.Command:
    """Turn a function of a `Config` into a click command that loads the config for it.

    The command takes an optional config file, and any number of `--config KEY=VALUE` overrides.
    """

    @click.command()
    @click.argument("file", metavar="[CONFIG]", required=False, type=click.Path(path_type=Path))
    @click.option(
        "--config",
        "overrides",
        multiple=True,
        metavar="KEY=VALUE",
        help="Override one config key, as with Snakemake's --config. May be repeated.",
    )
    @functools.wraps(command)
    def loaded(file: Path | None, overrides: tuple[str, ...]) -> None:
        command(load_config([file] if file else [], parse_overrides(overrides)))

    return loaded


@click.command()
@click.argument("folder", metavar="DIR", type=click.Path(path_type=Path))
def init(folder: Path) -> None:
    """Create a new study in the folder DIR.

    This writes a Snakefile, config/config.yaml and the Slurm profile slurm/config.yaml, and never
    overwrites a file. In DIR, you can then run `snakemake --cores 8` or `snakemake --profile
    slurm`.
    """
    from qsweep.sweep import scaffold

    for path in scaffold.init(folder):
        click.echo(f"Wrote {path}")
    click.echo("Edit the config, then run `snakemake --cores all` in that folder.")


@_takes_config
def plan(config: Config) -> None:
    """Check a config, and estimate the cost of its study.

    This prints the numbers of runs and jobs, the time and memory that the unfinished work needs,
    and the study's disk space. It starts no job. CONFIG is config/config.yaml by default.
    """
    from qsweep.sweep import plan_and_status

    click.echo(plan_and_status.plan(config))


@_takes_config
def status(config: Config) -> None:
    """Show how much of a study is done, and how much is left.

    This prints the runs' outcomes so far, the CPU time spent and left, and any stored results that
    the config does not ask for. It is safe while the sweep runs. CONFIG is config/config.yaml by
    default.
    """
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
    """Add the stored results of other studies to this study.

    Each FOLDER is a study's folder or its output folder, and is not changed. Damaged files, and
    results that disagree with this study's, are listed and left out. The exit status is then 1.
    """
    from qsweep.store import atomic_files, merging
    from qsweep.store.shards import Store
    from qsweep.sweep import plan_and_status
    from qsweep.sweep.output_folders import output_of, sources_in

    output = output_of(into) if into else Path(load_config([]).output)
    atomic_files.check_writable(output)
    target = Store(output)
    sources = {
        path: Store(path, quiet=True) for folder in folders for path in sources_in(folder, output)
    }
    complete = True
    for folder, source in sources.items():
        result = merging.merge(source, target)
        click.echo(plan_and_status.merge_report(folder, result, source.damaged))
        complete &= not (result.conflicts or source.damaged)
    click.echo(f"The work is in {target.root}. `qsweep status` lists what no sweep asks for yet.")
    if not complete:
        raise click.ClickException("some work was left out, as listed above; the rest was added")


@_takes_config
def preview(config: Config) -> None:
    """Make tables and figures from the runs finished so far.

    They are written to the folder `partial` in the study's output folder. This is safe while the
    sweep runs. Slow runs finish last, so the fits can be biased. CONFIG is config/config.yaml by
    default.
    """
    from qsweep.store.shards import Store
    from qsweep.sweep import output_files, report_stages, search_replay
    from qsweep.sweep.aggregate import aggregate
    from qsweep.sweep.jobs import checked_study

    study, output = checked_study(config), Path(config.output)
    store, folder = Store(output), output / "partial"
    if not store.root.is_dir():
        raise click.ClickException(f"nothing has finished yet: {store.root} does not exist")
    aggregate(search_replay.so_far(study, store), store, folder, partial=True)
    report_stages.fit(folder, config.fit)
    for name in output_files.FIGURES:
        if name not in output_files.OPTIONAL or getattr(config, name):
            report_stages.report(folder, name)
    findings = output_files.closing_text(folder)
    click.echo(f"{findings}\n\nPartial phase diagram: {folder / 'phase_diagram.pdf'}")
