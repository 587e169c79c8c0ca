"""Run each section in a process of its own, on one thread, and print Markdown."""

import os
import subprocess
import sys

from qsweep._util.cores_and_memory import cpu_model

SECTIONS = [
    "exact",
    "optimisers",
    "plugins",
    "stiff",
    "leaping",
    "few_units",
    "structured",
    "complex_signals",
    "phase_retrieval",
    "certificate",
    "boundary",
    "large",
    "products",
    "minimiser",
    "published",
    "spectrum",
    "amp",
    "coverage",
    "exponent",
    "study",
    "waiting",
    "scale",
]
ON_REQUEST = ["gpu"]
WHOLE_MACHINE = {"gpu", "coverage", "study", "waiting", "scale"}
ONE_THREAD = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "JAX_ENABLE_X64": "1",
    "JAX_PLATFORMS": "cpu",
    "XLA_FLAGS": "--xla_cpu_multi_thread_eigen=false",
}


def pin():
    """JAX has no switch that makes it keep to one thread, so confine the process to one core."""
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})


def main(names):
    if unknown := set(names) - {*SECTIONS, *ON_REQUEST}:
        known = ", ".join(SECTIONS + ON_REQUEST)
        sys.exit(f"unknown section {unknown.pop()!r}; the sections are {known}")
    print(f"{cpu_model()}, {os.cpu_count()} cores", flush=True)
    os.environ.pop("OPENBLAS_CORETYPE", None)  # it can hold BLAS back from the widest vectors
    warm = (
        "from qsweep.engines.training.trainer import load_kernels as load; load('gd'); load('erm')"
    )
    subprocess.run([sys.executable, "-c", warm], check=True)
    for name in names or SECTIONS:
        subprocess.run(
            [sys.executable, "-u", "-m", f"benchmarks.{name}"],
            env=os.environ | ONE_THREAD,
            preexec_fn=None if name in WHOLE_MACHINE else pin,
            check=True,
        )


main(sys.argv[1:])
