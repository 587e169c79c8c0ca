"""What computed a file: the version, the source, the packages and the CPU.

Noticing that NumPy's random streams have changed, which NumPy does not promise against.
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
from qsweep._util import machine
from qsweep.store import output_stamps

KEY = b"qsweep_origins"  # in the metadata of runs.parquet
_PACKAGES = ["numpy", "scipy", "numba", "pyarrow", "pandas", "statsmodels"]


@functools.cache
def here() -> dict[str, object]:
    """For a file's metadata."""
    packages = {"qsweep": __version__, "python": platform.python_version()}
    packages |= {name: version(name) for name in _PACKAGES}
    return {"packages": packages, "source": output_stamps.source_hash(), "cpu": machine.cpu_model()}


class Origin(NamedTuple):
    """As text. Files before format 3 name no source and no CPU."""

    version: str
    source: str
    packages: str
    cpu: str

    @classmethod
    def of(cls, about: Mapping[str, object]) -> Self:
        packages = about.get("packages")
        named = dict(packages) if isinstance(packages, dict) else {}
        source, cpu = (str(about.get(key, "")) for key in ("source", "cpu"))
        own = named.pop("qsweep", "")
        return cls(own, source[:16], ", ".join(map(" ".join, named.items())), cpu)


def metadata(origins: Iterable[Origin]) -> dict[bytes, bytes]:
    return {KEY: json.dumps([origin._asdict() for origin in sorted(origins)]).encode()}


def listed(metadata: Mapping[bytes, bytes]) -> list[Origin]:
    return [Origin(**origin) for origin in json.loads(metadata.get(KEY, b"[]"))]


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
