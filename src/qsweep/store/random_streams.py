"""Noticing that NumPy's random streams have changed, which NumPy does not promise against."""

import functools
import hashlib

import numpy as np

# The fingerprint of NumPy 2.4's streams. A store that names none was filled with these.
USUAL = "c863fe5a0890f8a0"


@functools.cache
def fingerprint() -> str:
    """A digest of some draws of each kind from which qsweep makes instances and batches."""
    rng = np.random.Generator(np.random.PCG64(np.random.SeedSequence(0, spawn_key=(1, 2, 3))))
    draws = [rng.standard_normal(2000), rng.normal(0, 2, 9), rng.permutation(99)]
    draws.append(rng.integers(2**64, size=3, dtype=np.uint64))
    text = " ".join(f"{value:.8g}" for values in draws for value in values.tolist())
    return hashlib.sha256(text.encode()).hexdigest()[:16]
