"""The import path, environment variables and garbage collection of a sweep's processes.

The Snakefile imports this module while the study's folder is still first on the import path, where
a user's file could shadow a library. So this module may import only modules that Snakemake has
already loaded.
"""

import atexit
import gc
import os
import pkgutil
import shlex
import sys
from pathlib import Path

# Environment variables for every job. A notebook's Matplotlib backend may not exist on a compute
# node, and a user's PYTHONWARNINGS must not turn a library's warning into a failed job.
_STAGE_VARIABLES = {"MPLBACKEND": "agg", "PYTHONWARNINGS": ""}


def reduce_garbage_collection() -> None:
    """Make Python's garbage collector run rarely, so that this process starts and exits faster.

    Call this only in a process that qsweep owns, and not in a user's interpreter.
    """
    # At the default threshold, collections take a fifth of the time spent on importing libraries.
    # The value is a heuristic: a higher one leaves cyclic garbage in memory for longer.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)  # skip the final collection, which takes much of the time to exit


def import_path(*users_folders: str | os.PathLike[str]) -> list[str]:
    """Return `sys.path` as absolute paths, with the user's folders moved to the end.

    The user's folders are the working folder and `users_folders`. A file such as random.py or
    numbers.py in one of them then shadows no real module. The folder from which qsweep itself was
    imported keeps its position.
    """
    last = {Path(folder).resolve() for folder in (".", *users_folders)}
    last.discard(Path(__file__).parents[2].resolve())
    # Ask each entry's importer for its path. For a relative entry, the importer remembers the
    # folder that the entry meant before any change of the working folder.
    places = (getattr(pkgutil.get_importer(entry), "path", entry) for entry in sys.path)
    absolute = dict.fromkeys(str(Path(place).absolute()) for place in places)
    return sorted(absolute, key=lambda place: Path(place).resolve() in last)


def stage_command() -> str:
    """Return the shell command that runs `qsweep stage`, with which every rule's command starts.

    The command uses this process's Python interpreter and import path.
    """
    places = [place for place in sys.path if os.pathsep not in place and Path(place).exists()]
    variables = _STAGE_VARIABLES | {"PYTHONPATH": os.pathsep.join(places)}
    settings = [f"{name}={shlex.quote(value)}" for name, value in variables.items()]
    return " ".join([*settings, "exec", shlex.quote(sys.executable), "-P -m qsweep stage"])
