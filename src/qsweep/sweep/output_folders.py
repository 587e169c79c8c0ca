"""Finding the output folder for a path that a user gives: a study, an output or a store."""

from pathlib import Path

from qsweep._util.errors import QsweepError
from qsweep.sweep.config import DEFAULT_FILES, Config
from qsweep.sweep.yaml_reader import read_yaml

_DEFAULT_OUTPUT = "results"


def _configured_output(folder: Path) -> Path | None:
    """Return the output folder that the config in `folder` names, or None if it has no config.

    Only the key `output` is validated, so the rest of the config may be unfinished, or written for
    a later release.
    """
    for name in DEFAULT_FILES:
        if (folder / name).is_file():
            values = read_yaml(folder / name)
            return folder / Config.parse({"output": values.get("output", _DEFAULT_OUTPUT)}).output
    return None


def output_of(folder: Path) -> Path:
    """Return the output folder that `folder` stands for.

    `folder` may be a study's folder, an output folder itself, or the store within an output folder.
    """
    if configured := _configured_output(folder):
        return configured
    if folder.name == "store" and (folder / "format.json").is_file():
        return folder.parent
    has_study = (folder / "Snakefile").is_file() or (folder / _DEFAULT_OUTPUT / "store").is_dir()
    return (
        folder / _DEFAULT_OUTPUT if has_study and not (folder / "runs.parquet").exists() else folder
    )


def sources_in(folder: Path, target: Path) -> list[Path]:
    """Return the output folders in `folder` whose stores should be merged into output `target`.

    The candidates are the output that the folder's config names, `folder/results` and `folder`
    itself, because the config of a copied study may name an output that is absent, or is the
    target. It is an error if none of them has a store other than the target's.
    """
    output_by_store = {
        _store_path(path): path for path in (output_of(folder), folder / _DEFAULT_OUTPUT, folder)
    }
    stores = [store for store in output_by_store if store.is_dir()]
    if not stores:
        raise QsweepError(f"there is no store in {folder}; name a study or its output folder")
    if stores == [_store_path(target)]:
        raise QsweepError(f"{folder} has the very store that would be added to; name another study")
    return [output_by_store[store] for store in stores if store != _store_path(target)]


def _store_path(output: Path) -> Path:
    """Return the absolute path, with links resolved, of the store in an output folder."""
    return (output / "store").resolve()
