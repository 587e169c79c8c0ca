"""What users of Snakemake write into a study's Snakefile."""

import shutil
import tarfile

import numpy as np
import pytest
import yaml
from dry_runs import described, dry_run
from studies import PLUGIN, snakemake, table

from qsweep.sweep.scaffold import init, shipped

CERTIFIED = {"d": 3, "train": False, "seeds": 2}


@pytest.fixture
def folder(tmp_path):
    init(tmp_path)
    return tmp_path


def surround(folder, before="", after=""):
    path = folder / "Snakefile"
    path.write_text(f"{before}\n{path.read_text()}\n{after}\n")


def test_a_configfile_line_and_the_users_handlers_take_effect(folder):
    (folder / "other.yaml").write_text(yaml.safe_dump({"sweeps": CERTIFIED, "output": "unused"}))
    first = 'configfile: "other.yaml"\nonsuccess:\n    print("the user\'s end")'
    surround(folder, first, after='onstart:\n    print("the user\'s start")')
    said = snakemake(folder, "other/runs.parquet", "--cores", "1", "--config", "output=other")
    assert table(folder / "other", "certificates")["d"].tolist() == [3, 3]
    assert said.index("To compute: 2 certificates, in 1 job.") < said.index("Job 1 of")
    assert ("Reason:" in said, len(said.splitlines()) < 25) == (False, True)  # the quiet profile
    assert said.index("the user's start") < said.index("Job 1 of") < said.index("the user's end")
    assert not [*folder.glob("other/.work/20*")]  # which our own handler clears away


def test_a_configfile_with_no_key_of_ours_is_for_other_rules(folder):
    (folder / "theirs.yaml").write_text("samples: [a, b]")
    (folder / "config/config.yaml").write_text(
        yaml.safe_dump({"sweeps": CERTIFIED, "output": "ours"})
    )
    surround(folder, 'configfile: "theirs.yaml"')
    assert "ours/summary.md" in dry_run(folder, "--summary")


def test_a_module_is_refused_by_name(folder):
    module = f'module study:\n    snakefile: "{shipped("Snakefile")}"\n    config: {{"seeds": 3}}'
    (folder / "Snakefile").write_text(f"{module}\nuse rule * from study\n")
    assert "cannot be a `module`" in dry_run(folder, ok=False)


def test_an_archive_has_the_plugins_and_their_data(folder):
    shutil.copy(PLUGIN, folder / "pieces.py")
    with (folder / "pieces.py").open("a") as file:
        file.write("\nimport helper\n")
    (folder / "helper.py").write_text("SIZE = open('size.txt').read()")
    (folder / "size.txt").write_text("1")
    np.save(folder / "teacher.npy", np.eye(3))
    entry = {"d": 3, "n": 5, "seeds": 1, "teacher_file": "teacher.npy", "engine": "ridge"}
    (folder / "config/config.yaml").write_text(
        yaml.safe_dump({"sweeps": entry, "plugins": "pieces.py"})
    )
    described(folder, "--archive", "study.tar")
    with tarfile.open(folder / "study.tar") as archive:
        packed = set(archive.getnames())
    assert packed >= {"pieces.py", "helper.py", "size.txt", "teacher.npy", "config/config.yaml"}
