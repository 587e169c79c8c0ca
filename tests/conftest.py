import gc
import os
import shutil

# OpenBLAS's threads spin, idle or waiting for each other, and on busy cores one test then takes ten
# times as long. This must come before NumPy is imported, and reaches all that a test starts.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")

import pytest
from click.testing import CliRunner
from hypothesis import settings

from qsweep.cli import main
from qsweep.plugins.plugin_registry import PLUGINS

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

gc.set_threshold(100_000)  # each full collection walks every library that any test imports

# These go first, and then the other tests of whole workflows, so that the processes end together.
LONGEST = ["test_slurm", "test_snakemake", "test_notebook", "test_kills"]


def pytest_collection_modifyitems(items):
    def place(item):
        rank = LONGEST.index(item.path.stem) if item.path.stem in LONGEST else len(LONGEST)
        return rank, item.path.parent.name != "end_to_end"

    items.sort(key=place)


@pytest.fixture(scope="session", autouse=True)
def no_slurm_but_the_tests_own(tmp_path_factory):
    """Snakemake's plugin runs scontrol at every launch, which would look for the site's Slurm."""
    folder = tmp_path_factory.mktemp("no-slurm")
    clients = "sacct sacctmgr sbatch scancel scontrol sinfo squeue srun sshare"
    for name in filter(shutil.which, clients.split()):
        (folder / name).symlink_to(shutil.which("false"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", str(folder), prepend=os.pathsep)
        yield


@pytest.fixture(autouse=True)
def no_pieces_of_other_tests():
    PLUGINS.clear()


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Run `qsweep …` in an empty folder. A failure must be a message, not an exception."""
    monkeypatch.chdir(tmp_path)

    def invoke(*arguments, ok=True):
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        assert (result.exit_code == 0) == ok, result.output
        return result.stdout if ok else result.output

    return invoke


@pytest.fixture
def torch():
    module = pytest.importorskip("torch")
    module.set_num_threads(1)
    return module


@pytest.fixture
def tensors(torch, monkeypatch):
    """A device of PyTorch's: the CPU, or a card with QSWEEP_DEVICE=cuda."""

    def refuse(*_, **__):
        raise TypeError("NumPy was given a tensor, which it could not read on a card")

    monkeypatch.setattr(torch.Tensor, "__array__", refuse)
    monkeypatch.setattr("qsweep.devices.torch_device._STRIP", 7)  # several, as at large sizes
    return torch.device(os.environ.get("QSWEEP_DEVICE", "cpu"))
