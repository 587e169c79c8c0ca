"""What Slurm says of its partitions and of our jobs. Hidden partitions are asked for too."""

import math
import os
import re
import subprocess
from typing import NamedTuple

from qsweep.errors import QsweepError


class Limits(NamedTuple):
    """On one job."""

    partition: str
    minutes: float
    megabytes: float  # 0 where Slurm is not told the nodes' memory
    cores: float


def ask(*command: str) -> str:
    plain = {k: v for k, v in os.environ.items() if not k.startswith(("SQUEUE_", "SINFO_"))}
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", env=plain, timeout=60
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise QsweepError(f"cannot reach Slurm: {error}") from None
    if done.returncode:
        said = " ".join((done.stderr or done.stdout).split())
        raise QsweepError(f"cannot reach Slurm: {command[0]} says: {said}")
    return done.stdout


def to_minutes(text: str) -> float:
    """From [days-]hours:minutes:seconds."""
    match = re.fullmatch(r"(?:(\d+)-)?(\d+):(\d+):\d+", text)
    return 1440 * int(match[1] or 0) + 60 * int(match[2]) + int(match[3]) if match else math.inf


def _number(text: str) -> float:
    return int(text) if text.isdigit() and int(text) else math.inf


def _limits_of(settings: dict[str, str]) -> Limits:
    name = settings["PartitionName"]
    nodes = ask("sinfo", "--all", "--noheader", "--exact", "--format=%R %m %c").splitlines()
    rows = [line.split() for line in nodes]
    sizes = [[int(size.rstrip("+")) for size in row[1:]] for row in rows if row[0] == name]
    memory, cores = (max((size[k] for size in sizes), default=math.inf) for k in (0, 1))
    allowed = _number(settings.get("MaxMemPerNode", ""))
    cores = min(cores, _number(settings.get("MaxCPUsPerNode", "")))
    # Slurm itself adds cores to a job that passes the limit for one.
    allowed = min(allowed, cores * _number(settings.get("MaxMemPerCPU", "")))
    megabytes = min(memory, allowed) if memory > 1 else 0
    return Limits(name, to_minutes(settings.get("MaxTime", "")), megabytes=megabytes, cores=cores)


def limits(wanted: str | None) -> Limits:
    """Of a partition, or of the default one. A job for several must suit them all."""
    lines = ask("scontrol", "--all", "--oneliner", "show", "partition").splitlines()
    described = [dict(re.findall(r"(\w+)=(\S*)", line)) for line in lines]
    known = {own["PartitionName"]: own for own in described if "PartitionName" in own}
    names = wanted.split(",") if wanted else [n for n in known if known[n].get("Default") == "YES"]
    if unknown := [name for name in names if name not in known]:
        raise QsweepError(
            f"Slurm has no partition {unknown[0]!r}; "
            f"set slurm_partition to one of {', '.join(known)}"
        )
    each = [_limits_of(known[name])[1:] for name in names] or [(math.inf,) * 3]
    return Limits(",".join(names), *map(min, zip(*each, strict=True)))


def queue(name: str) -> dict[str, tuple[str, str]]:
    """The state of each job of this name that Slurm still remembers, and the reason for it."""
    options = ["--all", "--noheader", "--states=all", f"--name={name}", "--format=%i|%T|%r"]
    rows = [line.strip().split("|", 2) for line in ask("squeue", *options).splitlines()]
    return {row[0]: (row[1], row[2]) for row in rows if len(row) == 3}
