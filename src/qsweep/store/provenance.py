"""Provenance of stored results: the software and the CPU that computed them.

The module also computes a fingerprint of NumPy's random streams. NumPy does not promise that a seed
gives the same numbers in every release, and the fingerprint reveals such a change.
"""

import functools
import hashlib
import json
import platform
from collections.abc import Iterable, Mapping
from importlib.metadata import version
from typing import NamedTuple, Self

import numpy as np

from qsweep import __version__
from qsweep._util import cores_and_memory
from qsweep.store import output_freshness

# The key in the metadata of runs.parquet that lists the `Origin` records of its results.
KEY = b"qsweep_origins"
_PACKAGES = ["numpy", "scipy", "numba", "pyarrow", "pandas", "statsmodels"]


@functools.cache
def here() -> dict[str, object]:
    """Return this process's package versions, source hash and CPU model, for a file's metadata."""
    packages = {"qsweep": __version__, "python": platform.python_version()}
    packages |= {name: version(name) for name in _PACKAGES}
    return {
        "packages": packages,
        "source": output_freshness.source_hash(),
        "cpu": cores_and_memory.cpu_model(),
    }


class Origin(NamedTuple):
    """The software and the hardware that computed a stored file, each described as text.

    Files older than format 3 have an empty `source` and `cpu`.

    Attributes:
        version: The version of qsweep.
        source: The first 16 digits of the hash of qsweep's source code.
        packages: The names and versions of Python and of the numerical packages.
        cpu: The CPU's model name.
    """

    version: str
    source: str
    packages: str
    cpu: str

    @classmethod
    def of(cls, about: Mapping[str, object]) -> Self:
        """Return the origin that a file's decoded qsweep metadata, `about`, records."""
        packages = about.get("packages")
        versions = dict(packages) if isinstance(packages, dict) else {}
        source, cpu = (str(about.get(key, "")) for key in ("source", "cpu"))
        qsweep_version = versions.pop("qsweep", "")
        return cls(qsweep_version, source[:16], ", ".join(map(" ".join, versions.items())), cpu)


def metadata(origins: Iterable[Origin]) -> dict[bytes, bytes]:
    """Encode a collection of origins as Parquet metadata. `listed` decodes it."""
    return {KEY: json.dumps([origin._asdict() for origin in sorted(origins)]).encode()}


def listed(metadata: Mapping[bytes, bytes]) -> list[Origin]:
    """Return the origins that a Parquet file's metadata lists, or an empty list."""
    return [Origin(**origin) for origin in json.loads(metadata.get(KEY, b"[]"))]


# The fingerprint of NumPy 2.4's random streams. A store that has results and no streams.txt was
# filled with these streams.
USUAL = "c863fe5a0890f8a0"


@functools.cache
def fingerprint() -> str:
    """Return a hash that changes if NumPy draws different random numbers from the same seed.

    It covers fixed draws of each kind that qsweep uses to make teachers, samples and batches.
    """
    rng = np.random.Generator(np.random.PCG64(np.random.SeedSequence(0, spawn_key=(1, 2, 3))))
    draws = [rng.standard_normal(2000), rng.normal(0, 2, 9), rng.permutation(99)]
    draws.append(rng.integers(2**64, size=3, dtype=np.uint64))
    text = " ".join(f"{value:.8g}" for values in draws for value in values.tolist())
    return hashlib.sha256(text.encode()).hexdigest()[:16]
