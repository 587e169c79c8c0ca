"""One seed's smallest unique n at large d."""

import json

from benchmarks.timing import python, report

SEARCH = """
import sys, time
from qsweep.model.model_settings import Ensemble
from qsweep.theory.smallest_unique_n import BoundarySearch

began = time.process_time()
search = BoundarySearch.of_seed(Ensemble(d=sys.argv[1], m_star=1), int(sys.argv[2]))
while (bounds := search.advance()) is None:
    pass
print([*bounds, time.process_time() - began])
"""


def search(d, seed):
    """(the smallest unique n as text, CPU seconds, peak GB)."""
    usage = python("-c", SEARCH, d, seed)
    low, high, seconds = json.loads(usage.output)
    return f"{high}" + f" (open from {low + 1})" * (high > low + 1), seconds, usage.gigabytes


rows = []
for d, seed in [*((256, seed) for seed in range(6)), (512, 0), (1024, 0)]:
    n, seconds, gigabytes = search(d, seed)
    rows.append([d, seed, n, f"{seconds:.1f}", f"{gigabytes:.2f}"])
report("A seed's certified threshold, at m* = 1", ["d", "seed", "n", "CPU s", "GB"], rows)
