"""Creating a study folder for `qsweep init`, from the files that are shipped with qsweep."""

from pathlib import Path

from qsweep._util.errors import QsweepError
from qsweep.store import atomic_files

_SNAKEFILE = """\
from qsweep.sweep.scaffold import shipped


include: shipped("workflow/Snakefile")


rule all:
    default_target: True
    input:
        TARGETS,
"""


def shipped(name: str) -> Path:
    """Return the path of a file that comes with qsweep, such as "workflow/Snakefile".

    Such files lie inside the installed package, or at the top of a source checkout.
    """
    package = Path(__file__).parents[1]
    root = package / "shipped"
    return (root if root.is_dir() else package.parents[1]) / name


def init(folder: Path) -> list[Path]:
    """Write a Snakefile, a config and Snakemake's profiles into `folder`, and return their paths.

    If any of these files exists already, QsweepError is raised and nothing is written.
    """
    contents = {folder / "Snakefile": _SNAKEFILE.encode()}
    for name in ("config/config.yaml", "slurm/config.yaml", "profiles/default/config.yaml"):
        contents[folder / name] = shipped(name).read_bytes()
    atomic_files.check_writable(folder)
    for path in contents:
        if path.exists():
            raise QsweepError(f"{path} already exists; choose a folder without a study in it")
    for path, data in contents.items():
        atomic_files.write(path, data)
    return list(contents)
