"""Slurm's commands: what they say of partitions and of our jobs, submitting and cancelling."""

import math
import os
import re
import subprocess
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from qsweep.workflow.slurm.resource_needs import Amounts

# Users set these to filter and format what they see, and we must see all.
_PREFERENCES = ("SQUEUE_", "SINFO_", "SCANCEL_", "SCONTROL_")


class SlurmError(Exception):
    """A command failed. The message is in its own words."""


def _run(*command: str, stdin: str = "") -> str:
    """In a session of its own, so that Ctrl-C cannot cut a submission or a cancellation short."""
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
    """From [days-]hours:minutes:seconds."""
    match = re.fullmatch(r"(?:(\d+)-)?(\d+):(\d+):\d+", text)
    return 1440 * int(match[1] or 0) + 60 * int(match[2]) + int(match[3]) if match else math.inf


def _number(text: str) -> float:
    return int(text) if text.isdigit() and int(text) else math.inf


def _limits_of(settings: dict[str, str], nodes: list[tuple[int, int]]) -> Amounts:
    memory, cores = (max((node[k] for node in nodes), default=math.inf) for k in (0, 1))
    cores = min(cores, _number(settings.get("MaxCPUsPerNode", "")))
    # Slurm itself adds cores to a job that passes the limit for one.
    allowed = cores * _number(settings.get("MaxMemPerCPU", ""))
    allowed = min(allowed, _number(settings.get("MaxMemPerNode", "")))
    megabytes = min(memory, allowed) if memory > 1 else 0  # 1 is for nodes of untold memory
    return Amounts(megabytes, to_minutes(settings.get("MaxTime", "")), cores)


class Partitions(NamedTuple):
    """As far as the site lets us read them, hidden ones too. A job may yet get more, or less."""

    limits: dict[str, Amounts]  # on one job
    default: str

    @classmethod
    def read(cls) -> "Partitions":
        try:
            lines = _run("scontrol", "--all", "--oneliner", "show", "partition").splitlines()
            sizes = _run("sinfo", "--all", "--noheader", "--exact", "--format=%R %m %c")
        except SlurmError:
            return cls({}, "")
        nodes = re.findall(r"^(\S+) (\d+)\+? (\d+)", sizes, re.MULTILINE)
        limits, default = {}, ""
        for settings in (dict(re.findall(r"(\w+)=(\S*)", line)) for line in lines):
            if name := settings.get("PartitionName"):
                own = [(int(memory), int(cores)) for at, memory, cores in nodes if at == name]
                limits[name] = _limits_of(settings, own)
                default = name if settings.get("Default") == "YES" else default
        return cls(limits, default)

    def limits_of(self, names: str) -> list[Amounts]:
        """For names between commas. One that we could not read has no limits."""
        return [self.limits.get(name, Amounts()) for name in names.split(",")]

    def objection(self, names: str, request: Amounts) -> str:
        """Why the request seems to fit in none of these partitions, or "" if it may."""
        unknown = [name for name in names.split(",") if name and name not in self.limits]
        if unknown and self.limits:
            return f"names the partition {unknown[0]!r}, and Slurm lists {', '.join(self.limits)}"
        excesses = [request.excess_over(limits) for limits in self.limits_of(names)]
        each = zip(excesses, names.split(","), strict=True)
        said = "; and ".join(f"{excess} in partition {name}" for excess, name in each)
        return f"asks for {said}" if all(excesses) else ""


class Row(NamedTuple):
    """A job in the queue."""

    state: str
    reason: str = ""
    partitions: str = ""
    comment: str = ""


def queue(name: str) -> dict[str, Row]:
    """The jobs of this name that Slurm still remembers, by their numbers."""
    options = ["--all", "--federation", "--noheader", "--states=all", f"--name={name}"]
    lines = _run("squeue", *options, "--format=%i|%T|%r|%P|%k").splitlines()
    rows = [line.strip().split("|", 4) for line in lines if "|" in line]
    # In a federation, the clusters that do not run a job may list it too, as revoked.
    rows.sort(key=lambda row: row[1] != "REVOKED")
    return {number: Row(*rest) for number, *rest in rows}


def as_pattern(path: Path) -> str:
    """For sbatch's --output. Slurm expands % in the whole path, unless that has a backslash."""
    text = str(path.absolute())
    return text.replace("\\", "\\\\") if "\\" in text else text.replace("%", "%%")


def submit(command: str, script: str) -> str:
    """Run an sbatch command line on a script, and return the job's number."""
    said = _run("sh", "-c", f"exec {command} /dev/stdin", stdin=script)
    numbers = re.findall(r"^(?:Submitted batch job )?(\d+)(?:;\S+)?\s*$", said, re.MULTILINE)
    if len(numbers) != 1:
        raise SlurmError(f"no job number in {said.strip()!r}")
    return str(numbers[0])


def cancel(numbers: Iterable[str]) -> None:
    _run("scancel", *numbers)


def cancel_all(name: str) -> None:
    _run("scancel", f"--name={name}")
