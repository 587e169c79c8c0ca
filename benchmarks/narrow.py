"""Exact steps compiled for AVX2, whatever else this CPU has, against the first release's."""

import contextlib
import os
import platform
import subprocess
import sys
from functools import partial

from benchmarks.timing import first_release, race, report

AVX2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma"}
SERVER = """
import sys, qsweep
for line in sys.stdin:
    d, n, steps = map(int, line.split())
    instance = qsweep.Instance.draw(d, 1, n)
    run = qsweep.train(instance, "gd-exact", learning_rate=0.001, threshold=0, max_steps=steps)
    print(run.outcome, flush=True)
"""


def serving(**variables):
    """A process that stays, so that the two releases can take turns faster than noise changes."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return subprocess.Popen(
        [sys.executable, "-c", SERVER], env=os.environ | AVX2 | variables, **pipes
    )


def ask(server, *sizes):
    print(*sizes, file=server.stdin, flush=True)
    assert server.stdout.readline() == "unfinished\n"


def compare(servers, d, n):
    steps = 2**24 // d**2
    best = race({server: partial(ask, server, d, n, steps) for server in servers}, 25)
    before, now = (seconds / steps * 1e6 for seconds in best.values())
    return [d, n, f"{before:.3g}", f"{now:.3g}", f"{now / before:.2f}"]


if platform.machine() == "x86_64":
    with contextlib.ExitStack() as stack:
        released = {"PYTHONPATH": str(stack.enter_context(first_release()))}
        both = [stack.enter_context(serving(**variables)) for variables in (released, {})]
        rows = [compare(both, d, n) for d in (4, 8, 16, 32) for n in (3 * d, 3 * d + 1)]
    report("Exact steps with AVX2, in µs", ["d", "n", "first release", "now", "ratio"], rows)
