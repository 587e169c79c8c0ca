"""Wrappers of Slurm's commands, to read partitions and the queue, and submit and cancel jobs."""

import math
import os
import re
import subprocess
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from qsweep.workflow.slurm.resource_needs import Amounts

# The prefixes of environment variables with which users filter and format the output of Slurm's
# commands. They are removed, so that qsweep sees every job in the format that it expects.
_PREFERENCES = ("SQUEUE_", "SINFO_", "SCANCEL_", "SCONTROL_")


class SlurmError(Exception):
    """A Slurm command failed or timed out. The message is the command's own, if it gave one."""


def _run(*command: str, stdin: str = "") -> str:
    """Run a command and return its standard output. Raise SlurmError if it fails or times out.

    The command runs in a session of its own, so that Ctrl-C cannot interrupt a submission or a
    cancellation halfway.
    """
    try:
        done = subprocess.run(
            command,
            input=stdin,
            capture_output=True,
            text=True,
            errors="surrogateescape",
            env={k: v for k, v in os.environ.items() if not k.startswith(_PREFERENCES)},
            timeout=60,
            start_new_session=True,
        )
    except OSError as error:
        raise SlurmError(str(error)) from None
    except subprocess.TimeoutExpired:
        raise SlurmError("no answer within a minute") from None
    if done.returncode:
        words = re.sub(r"\w+: error:", "", done.stderr or done.stdout).split()
        raise SlurmError(" ".join(words) or f"exit status {done.returncode}")
    return done.stdout


def to_minutes(text: str) -> float:
    """Convert Slurm's [days-]hours:minutes:seconds to whole minutes. Other text gives infinity."""
    match = re.fullmatch(r"(?:(\d+)-)?(\d+):(\d+):\d+", text)
    return 1440 * int(match[1] or 0) + 60 * int(match[2]) + int(match[3]) if match else math.inf


def _parse_limit(text: str) -> float:
    """Return a Slurm limit as a number, or infinity if it is 0 or a word such as UNLIMITED."""
    return int(text) if text.isdigit() and int(text) else math.inf


def _limits_of(settings: dict[str, str], nodes: list[tuple[int, int]]) -> Amounts:
    """Return the most memory, time and cores that one job can get in a partition.

    Args:
        settings: The partition's fields, as `scontrol show partition` prints them.
        nodes: The megabytes and the cores of each kind of node in the partition.
    """
    memory, cores = (max((node[k] for node in nodes), default=math.inf) for k in (0, 1))
    cores = min(cores, _parse_limit(settings.get("MaxCPUsPerNode", "")))
    # Slurm gives more cores to a job that exceeds MaxMemPerCPU, so all of a node's cores count.
    allowed = cores * _parse_limit(settings.get("MaxMemPerCPU", ""))
    allowed = min(allowed, _parse_limit(settings.get("MaxMemPerNode", "")))
    # Slurm reports 1 MB for a node whose memory is not configured.
    megabytes = min(memory, allowed) if memory > 1 else 0
    return Amounts(megabytes, to_minutes(settings.get("MaxTime", "")), cores)


class Partitions(NamedTuple):
    """The cluster's partitions, hidden ones included, as far as the site lets users read them.

    The limits are only a guide: Slurm may grant a job more, or less.

    Attributes:
        limits: The most that one job can get in each partition, by the partition's name.
        default: The name of the default partition, or "" if it is unknown.
    """

    limits: dict[str, Amounts]
    default: str

    @classmethod
    def read(cls) -> "Partitions":
        """Read the partitions with scontrol and sinfo. If either fails, return no partitions."""
        try:
            lines = _run("scontrol", "--all", "--oneliner", "show", "partition").splitlines()
            sizes = _run("sinfo", "--all", "--noheader", "--exact", "--format=%R %m %c")
        except SlurmError:
            return cls({}, "")
        nodes = re.findall(r"^(\S+) (\d+)\+? (\d+)", sizes, re.MULTILINE)
        limits, default = {}, ""
        for settings in (dict(re.findall(r"(\w+)=(\S*)", line)) for line in lines):
            if name := settings.get("PartitionName"):
                its_nodes = [
                    (int(memory), int(cores))
                    for partition, memory, cores in nodes
                    if partition == name
                ]
                limits[name] = _limits_of(settings, its_nodes)
                default = name if settings.get("Default") == "YES" else default
        return cls(limits, default)

    def limits_of(self, names: str) -> list[Amounts]:
        """Return the limits of each partition in the comma-separated `names`.

        A partition that could not be read has infinite limits.
        """
        return [self.limits.get(name, Amounts()) for name in names.split(",")]

    def objection(self, names: str, request: Amounts) -> str:
        """Return why a request seems to fit none of the named partitions, or "" if it may fit.

        `names` is separated by commas. The result is a phrase to follow the job's name.
        """
        unknown = [name for name in names.split(",") if name and name not in self.limits]
        if unknown and self.limits:
            return f"names the partition {unknown[0]!r}, and Slurm lists {', '.join(self.limits)}"
        excesses = [request.excess_over(limits) for limits in self.limits_of(names)]
        pairs = zip(excesses, names.split(","), strict=True)
        description = "; and ".join(f"{excess} in partition {name}" for excess, name in pairs)
        return f"asks for {description}" if all(excesses) else ""


class Row(NamedTuple):
    """One job's line in the output of squeue: its state, pending reason, partitions and comment."""

    state: str
    reason: str = ""
    partitions: str = ""
    comment: str = ""


def queue(name: str) -> dict[str, Row]:
    """Return all the jobs with this job name that squeue lists, ended ones included, by job id."""
    options = ["--all", "--federation", "--noheader", "--states=all", f"--name={name}"]
    lines = _run("squeue", *options, "--format=%i|%T|%r|%P|%k").splitlines()
    rows = [line.strip().split("|", 4) for line in lines if "|" in line]
    # In a federation, the clusters that do not run a job may list it too, as REVOKED. Those lines
    # are sorted first, so that the job's real line replaces them in the dict.
    rows.sort(key=lambda row: row[1] != "REVOKED")
    return {number: Row(*rest) for number, *rest in rows}


def as_pattern(path: Path) -> str:
    """Return the absolute path, escaped so that sbatch's --output takes it literally.

    Slurm expands % anywhere in the path, unless the path contains a backslash.
    """
    text = str(path.absolute())
    return text.replace("\\", "\\\\") if "\\" in text else text.replace("%", "%%")


def submit(command: str, script: str) -> str:
    """Run the sbatch command line with `script` as the batch script, and return the job id."""
    output = _run("sh", "-c", f"exec {command} /dev/stdin", stdin=script)
    numbers = re.findall(r"^(?:Submitted batch job )?(\d+)(?:;\S+)?\s*$", output, re.MULTILINE)
    if len(numbers) != 1:
        raise SlurmError(f"cannot find the job's id in the output {output.strip()!r}")
    return str(numbers[0])


def cancel(numbers: Iterable[str]) -> None:
    """Cancel the Slurm jobs with these job ids."""
    _run("scancel", *numbers)


def cancel_all(name: str) -> None:
    """Cancel all the Slurm jobs with this job name."""
    _run("scancel", f"--name={name}")
