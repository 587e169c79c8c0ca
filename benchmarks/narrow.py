"""Exact steps compiled for AVX2, whatever else this CPU has, against the first release's."""

import json
import platform
import sys

import numpy as np

from benchmarks.timing import first_release, python, report

SIZES = [(d, n) for d in (4, 8, 16, 32) for n in (3 * d, 3 * d + 1)]
AVX2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma"}
PROGRAM = f"""
import qsweep, time
def step(d, n):
    instance, steps, began = qsweep.Instance.draw(d, 1, n), 2**23 // d**2, time.perf_counter()
    run = qsweep.train(instance, "gd-exact", learning_rate=0.001, threshold=0, max_steps=steps)
    assert run.outcome == "unfinished"
    return (time.perf_counter() - began) / steps
print([min(step(d, n) for _ in range(3)) for d, n in {SIZES}])
"""

if platform.machine() != "x86_64":
    sys.exit()
with first_release() as released:
    turns = [
        [
            json.loads(python("-c", PROGRAM, source=source, **AVX2).output)
            for source in (released, None)
        ]
        for _ in range(6)
    ]
report(
    "Exact steps with AVX2, in µs",
    ["d", "n", "first release", "now", "ratio"],
    [
        [*size, f"{before * 1e6:.3g}", f"{now * 1e6:.3g}", f"{now / before:.2f}"]
        for size, before, now in zip(SIZES, *np.min(turns, axis=0), strict=True)
    ],
)
