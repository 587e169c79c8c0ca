"""What computed a file: the version, the source, the packages and the CPU."""

import functools
import json
import platform
from collections.abc import Iterable, Mapping
from importlib.metadata import version
from typing import NamedTuple, Self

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
