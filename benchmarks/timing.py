import os
import subprocess
import sys
import time
from typing import NamedTuple

from qsweep.analysis.markdown_tables import markdown


def timed(function, *arguments, **options):
    began = time.perf_counter()
    result = function(*arguments, **options)
    return time.perf_counter() - began, result


def race(contenders, rounds=5):
    """The best time of each function. They take turns, so that all meet the same noise."""
    times = [[timed(function)[0] for function in contenders.values()] for _ in range(rounds)]
    return dict(zip(contenders, map(min, zip(*times, strict=True)), strict=True))


class Usage(NamedTuple):
    wall: float
    cpu: float
    gigabytes: float  # the peak of the largest process
    output: str


def python(*arguments, folder=None, **variables):
    """Run Python in a new process, and measure it with all its children.

    `variables` are set for it.
    """
    env = os.environ | variables
    began = time.perf_counter()
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    process = subprocess.Popen(
        [sys.executable, *map(str, arguments)], cwd=folder, env=env, **streams
    )
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = status
    assert status == 0, output[-3000:]
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
    return Usage(time.perf_counter() - began, usage.ru_utime + usage.ru_stime, peak, output)


def report(title, header, rows):
    print(f"\n## {title}\n\n{markdown(header, rows)}")
