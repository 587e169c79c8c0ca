"""What the processes of a sweep inherit from the user's: an import path and an environment.

The Snakefile imports this while a study's folder is still first on the path, so it may import
only what Snakemake already has.
"""

import atexit
import gc
import os
import pkgutil
import shlex
import sys
from pathlib import Path

# A notebook's backend may not exist on a node, and a library's warning must not end a job.
_OF_STAGES = {"MPLBACKEND": "agg", "PYTHONWARNINGS": ""}


def collect_seldom() -> None:
    """For a process of our own, which imports large libraries and ends soon after."""
    gc.set_threshold(200_000)  # by default, collecting takes a fifth of the time to import
    atexit.register(gc.freeze)  # and much of the time to exit


def import_path(*users_folders: str | os.PathLike[str]) -> list[str]:
    """This process's, made absolute, and with these folders and the working folder last.

    A random.py or a numbers.py in one of them then hides no real module. A folder from which
    qsweep itself was imported keeps its place.
    """
    last = {Path(folder).resolve() for folder in (".", *users_folders)}
    last.discard(Path(__file__).parents[2].resolve())
    # A relative entry's finder remembers where it led before any change of folder.
    places = (getattr(pkgutil.get_importer(entry), "path", entry) for entry in sys.path)
    absolute = dict.fromkeys(str(Path(place).absolute()) for place in places)
    return sorted(absolute, key=lambda place: Path(place).resolve() in last)


def stage_command() -> str:
    """Runs `qsweep stage` from a shell, in this interpreter and with its import path."""
    places = [place for place in sys.path if os.pathsep not in place and Path(place).exists()]
    variables = _OF_STAGES | {"PYTHONPATH": os.pathsep.join(places)}
    settings = [f"{name}={shlex.quote(value)}" for name, value in variables.items()]
    return " ".join([*settings, "exec", shlex.quote(sys.executable), "-P -m qsweep stage"])
