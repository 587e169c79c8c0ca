"""One seed's smallest unique n at large d, against the first release."""

import json

from benchmarks.timing import FIRST_RELEASE, first_release, python, report

SEARCH = """
import sys, time
from qsweep.model.settings import Ensemble
from qsweep.theory.boundary import BoundarySearch

start = getattr(BoundarySearch, "of_seed", BoundarySearch)
began = time.process_time()
search = start(Ensemble(d=sys.argv[1], m_star=1), int(sys.argv[2]))
while (bounds := search.advance()) is None:
    pass
print([*bounds, time.process_time() - began])
"""


def search(d, seed, source=None):
    """(the smallest unique n as text, CPU seconds, peak GB)."""
    usage = python("-c", SEARCH, d, seed, source=source)
    low, high, seconds = json.loads(usage.output)
    return f"{high}" + f" (open from {low + 1})" * (high > low + 1), seconds, usage.gigabytes


rows = []
with first_release() as source:
    for d, seed in [*((256, seed) for seed in range(6)), (512, 0), (1024, 0)]:
        n, seconds, gigabytes = search(d, seed)
        before = ["", "", ""]
        if d == 256:
            old_n, old_seconds, _ = search(d, seed, source)
            assert old_n.split()[0] == n or "open" in old_n
            before = [old_n, f"{old_seconds:.1f}", f"{old_seconds / seconds:.1f}×"]
        rows.append([d, seed, n, f"{seconds:.1f}", f"{gigabytes:.2f}", *before])
report(
    "A seed's certified threshold, at m* = 1",
    ["d", "seed", "n", "CPU s", "GB", f"n at {FIRST_RELEASE}", "its CPU s", "ratio"],
    rows,
)
