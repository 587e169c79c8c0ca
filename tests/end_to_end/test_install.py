"""The built wheel, used away from the checkout."""

import json
import shutil
import sys
from pathlib import Path

import every_kind
from studies import PLUGIN, ROOT, assert_same_tables, run, snakemake


def test_a_wheel_makes_a_study_that_needs_no_checkout(tmp_path):
    python = [sys.executable, "-m"]
    run([*python, "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT], tmp_path)
    (wheel,) = tmp_path.glob("*.whl")
    run([*python, "pip", "install", "--no-deps", "--no-index", "--target", "site", wheel], tmp_path)
    env = {"PYTHONPATH": str(tmp_path / "site")}
    where = "from qsweep.sweep.scaffold import shipped; print(shipped('workflow'))"
    assert run([sys.executable, "-c", where], tmp_path, env=env).startswith(str(tmp_path))

    run([tmp_path / "site/bin/qsweep", "init", "s"], tmp_path, env=env)
    assert (tmp_path / "s/slurm/config.yaml").exists()
    from_the_working_folder = "\nopen('pieces.py').close()\n"
    (tmp_path / "s/pieces.py").write_text(Path(PLUGIN).read_text() + from_the_working_folder)
    sweeps = [{"d": 3, "m_star": [1, 2], "seeds": 10}, *every_kind.SWEEPS]
    config = {"sweeps": sweeps, "plugins": "pieces.py", "record": every_kind.RECORD}
    (tmp_path / "s/config/config.yaml").write_text(json.dumps(config))
    snakemake(tmp_path / "s", "results/phase_diagram.pdf", "--cores", "2", env=env)
    assert (tmp_path / "s/results/phase_diagram.pdf").read_bytes().startswith(b"%PDF")
    every_kind.assert_as_plain_loops(tmp_path / "s/results")

    (tmp_path / "empty").mkdir()
    shutil.move(tmp_path / "s/pieces.py", tmp_path / "empty")
    code = "import qsweep; qsweep.run('../s/config/config.yaml')"
    run([sys.executable, "-c", code], tmp_path / "empty", env=env)
    assert_same_tables(
        tmp_path / "empty/results",
        tmp_path / "s/results",
        ["runs", "curves", "certificates", "cells", "thresholds", "limits"],
    )
