"""The caller's folder, import path and end do not leak into a sweep."""

import os
import signal
import subprocess
import sys

import psutil
import pytest
from slurm_cluster import wait_for
from studies import checkout, hide_modules, run

import qsweep
from qsweep import QsweepError

ENDLESS = {"d": 8, "n": 24, "seeds": 3, "engine": "gd-exact", "threshold": 0, "max_steps": 1e9}


def job_log(output):
    return "".join(path.read_text() for path in output.glob("logs/*/job-1.log"))


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda number: number.name)
def test_a_sweep_ends_with_its_caller_and_a_second_is_refused(tmp_path, number):
    """The caller is a bare Python, which reaches every package by a relative path."""
    hide_modules(tmp_path, "random", "numba", "snakemake")
    output = tmp_path / "results"
    places = ["", *(os.path.relpath(place or ".", tmp_path) for place in sys.path)]
    config = {"sweeps": ENDLESS, "output": str(output), "jobs": {"minutes": 60}}
    code = f"import sys; sys.path += {places}; import qsweep; qsweep.run({config})"
    bare = [os.path.realpath(sys.executable), "-I", "-S", "-c", code]
    main = subprocess.Popen(bare, cwd=tmp_path, stderr=subprocess.PIPE)
    try:
        wait_for(lambda: "started" in job_log(output) or main.poll() is not None, "the job", 300)
        assert main.poll() is None, main.stderr.read().decode()
        family = psutil.Process(main.pid).children(recursive=True)
        who = f"as process {family[0].pid} on .*, started by process {main.pid};"
        with pytest.raises(QsweepError, match=f"another sweep is running in .*, {who}"):
            qsweep.run(config, progress=False)
        main.send_signal(number)
        said = main.communicate(timeout=60)[1]
    finally:
        main.kill()
    assert (b"KeyboardInterrupt" in said) == (number == signal.SIGINT)
    wait_for(lambda: all(map(has_ended, family)), "the sweep's end", 60)
    assert len(list(output.glob("store/checkpoints/*/*.state"))) == 1


def test_a_workers_death_names_its_signal(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys\nif 'train' in sys.orig_argv: os.kill(os.getpid(), 9)\n"
    )
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    with pytest.raises(QsweepError, match=r"^a job was killed by SIGKILL, as happens when memory"):
        qsweep.run({"sweeps": {"d": 2, "train": False}, "output": tmp_path}, progress=False)


def test_plan_and_fit_need_no_fcntl(tmp_path):
    checkout(tmp_path, {"sweeps": {"d": 4}})
    rows = [f"{alpha},{1000 / (alpha - 2) ** 2}" for alpha in range(3, 10)]
    (tmp_path / "times.csv").write_text("\n".join(["alpha,time", *rows]))
    code = (
        "import sys; sys.modules['fcntl'] = None; from qsweep.cli import main\n"
        "for words in (['plan'], ['fit', 'times.csv']): main(words, standalone_mode=False)"
    )
    said = run([sys.executable, "-c", code], tmp_path)
    assert "Warning" not in said
    assert "Output:" in said
    assert "α_c" in said
