import pytest
from click.testing import CliRunner
from hypothesis import settings

from qsweep.cli import main

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Run `qsweep …` in an empty folder. A failure must be a message, not an exception."""
    monkeypatch.chdir(tmp_path)

    def invoke(*arguments, ok=True):
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        assert (result.exit_code == 0) == ok, result.output
        return result.stdout if ok else result.output

    return invoke
