"""From a folder that a user names, which may be a study's or its output, to the output."""

from pathlib import Path

from qsweep._util.errors import QsweepError
from qsweep.sweep.config import DEFAULT_FILES, Config
from qsweep.sweep.yaml_reader import read_yaml

_USUAL = "results"


def _configured(folder: Path) -> Path | None:
    """Only this key is read, so the rest of the config may be unfinished, or a later release's."""
    for name in DEFAULT_FILES:
        if (folder / name).is_file():
            values = read_yaml(folder / name)
            return folder / Config.parse({"output": values.get("output", _USUAL)}).output
    return None


def output_of(folder: Path) -> Path:
    """Where the study in a folder keeps its work. An output, or its store, gives that output."""
    if configured := _configured(folder):
        return configured
    if folder.name == "store" and (folder / "format.json").is_file():
        return folder.parent
    has_study = (folder / "Snakefile").is_file() or (folder / _USUAL / "store").is_dir()
    return folder / _USUAL if has_study and not (folder / "runs.parquet").exists() else folder


def sources_in(folder: Path, target: Path) -> list[Path]:
    """The outputs to merge into `target`: the study's own, and any with a stray store beside it.

    A study that was copied from elsewhere may name an output that is not here, or the target.
    """
    places = {_store(path): path for path in (output_of(folder), folder / _USUAL, folder)}
    found = [store for store in places if store.is_dir()]
    if not found:
        raise QsweepError(f"there is no store in {folder}; name a study or its output folder")
    if found == [_store(target)]:
        raise QsweepError(f"{folder} has the very store that would be added to")
    return [places[store] for store in found if store != _store(target)]


def _store(output: Path) -> Path:
    return (output / "store").resolve()
