"""The `qsweep` command. Each subcommand imports what it needs, so that all start quickly."""

import logging
from typing import Any

import click

from qsweep import __version__
from qsweep._util.errors import QsweepError
from qsweep._util.text import escape_unprintable
from qsweep.cli import run_and_fit_commands, stage_commands, study_commands


class _Commands(click.Group):
    def main(self, *args: Any, **options: Any) -> Any:
        escape_unprintable()
        return super().main(*args, **options)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except QsweepError as error:
            raise click.ClickException(str(error)) from None


@click.group(
    cls=_Commands,
    commands=[
        *[
            study_commands.init,
            study_commands.plan,
            study_commands.status,
            study_commands.merge,
            study_commands.preview,
        ],
        *[run_and_fit_commands.train, run_and_fit_commands.fit, stage_commands.stage],
    ],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__)
def main() -> None:
    """How much data gradient descent needs to find the teacher of a quadratic network.

    Sweeps are run by Snakemake: `snakemake --cores 8`, or `snakemake --profile slurm`.
    """
    logging.basicConfig(format="%(message)s")
