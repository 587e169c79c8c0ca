"""The `qsweep` command line.

Each subcommand imports what it needs inside its function, so that all of them start quickly.
"""

import logging
from typing import Any

import click

from qsweep import __version__
from qsweep._util.errors import QsweepError
from qsweep._util.text_encoding import escape_unprintable
from qsweep.cli import result_commands, run_and_fit_commands, stage_commands, study_commands


class _Commands(click.Group):
    """The top-level command group, which prints a QsweepError as a message with no traceback."""

    def main(self, *args: Any, **options: Any) -> Any:
        """Run the command line, printing characters that the locale cannot encode as escapes."""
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
        *[result_commands.rerun, result_commands.export],
        *[run_and_fit_commands.train, run_and_fit_commands.fit, stage_commands.stage],
    ],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__)
def main() -> None:
    """Find how much data gradient descent needs to recover the teacher of a quadratic network.

    These commands create, check and inspect studies. To run a study, use Snakemake in its folder:
    `snakemake --cores 8` on this machine, or `snakemake --profile slurm` on a cluster.
    """
    logging.basicConfig(format="%(message)s")
