import json
import sys
from pathlib import Path

import pytest
import yaml
from studies import checkout, run, snakemake, sweep, table

from qsweep.store.result_tables import Results

GRID = {"d": 4, "m_star": [1, 2], "seeds": 10}
SOME = ["--config", "sweeps={d: 4}"]


def test_train_gives_that_row_of_a_sweep(command):
    sweep(Path("out"), {"d": 8, "alpha": [2, 3], "seeds": 2, "m": "0.5d"})
    row = table("out").query("n == 24 and seed == 1").iloc[0]
    flags = ["--d", 8, "--m-star", 1, "--alpha", 3, "--seed", 1, "--m", "0.5d"]
    single = json.loads(command("train", *flags, "--format", "json"))
    for name in ("outcome", "time", "train_loss", "population_loss", "unique", "m", "max_steps"):
        assert single[name] == row[name]
    assert "stable_learning_rate" in command("train", *flags, "--learning-rate", 1)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["train", "--d", "4.5", "--n", 3], "d: must be a whole number"),
        (["train", "--d", 4], "give the sample size"),
        (["train", "--d", 4, "--n", 9, "--seed", -1], "seed"),
        (["plan", "nowhere.yaml"], "cannot read nowhere.yaml"),
        (["status", *SOME, "--config", "jobs.minuts=3"], "did you mean 'minutes'"),
        (["preview", *SOME], "nothing has finished"),
        (["fit", "nowhere.csv"], "cannot read"),
        (["fit", "t.csv", "--confidence", 95], "confidence: must be less than 1"),
    ],
)
def test_mistakes_are_short_messages(command, arguments, words):
    assert words in command(*arguments, ok=False)
    assert not list(Path().iterdir())


def test_plan_status_and_preview_of_a_half_done_sweep(command):
    Path("s.yaml").write_text(yaml.safe_dump({"sweeps": [GRID | {"seeds": 20}, {"d": 5}]}))
    assert "(0 stored)" in command("plan", "s.yaml")
    done = sweep(Path("results"), GRID)
    assert f"({done} stored)" in command("plan", "s.yaml")
    status = command("status", "s.yaml")
    assert f"{done} done" in status
    assert f"{(table('results')['outcome'] == 'recovered').sum()} recovered" in status

    command("preview", "s.yaml")
    assert len(table("results/partial")) == done
    assert Results(Path("results/partial")).partial
    assert "PARTIAL" in Path("results/partial/summary.md").read_text()
    diagram = Path("results/partial/phase_diagram.pdf").read_bytes()
    sweep(Path("results"), GRID | {"seeds": 20})
    command("preview", "s.yaml")
    assert Path("results/partial/phase_diagram.pdf").read_bytes() != diagram


def test_fit_reads_a_studys_own_runs(command):
    sweep(Path("results"), GRID | {"m": [2, 4], "learning_rate": "auto"})
    table("results").to_csv("runs.csv")
    for file in ("results/runs.parquet", "runs.csv"):
        records = json.loads(command("fit", file, "--format", "json"))
        assert [(r["m_star"], r["m"], r["alpha_paper"]) for r in records] == [
            (1, 2, None),
            (1, 4, 1.75),
            (2, 2, None),
            (2, 4, 2.25),
        ]
        assert [r["status"] for r in records if r["m"] == 4] == ["ok", "ok"]
        assert command("fit", file).replace(" ", "").startswith("|d|m_star|m|α_c|")


def test_a_command_finds_the_users_config_or_says_why_not(command, monkeypatch):
    assert "there is no config/config.yaml" in command("plan", ok=False)
    assert "Groups:          1\n" in command("plan", "--config", "sweeps={d: 3}")
    Path("config").mkdir()
    Path("config/config.yaml.txt").write_text("sweeps: {d: 3, n: 5, seeds: 7}")
    assert "if you mean config/config.yaml.txt" in command("plan", ok=False)
    Path("config/config.yaml.txt").rename("config/config.yml")
    assert "Runs:            7 " in command("plan")
    Path("config/config.yaml").write_text("# nothing yet\n")
    assert "both config/config.yaml and config/config.yml" in command("plan", ok=False)
    Path("config/config.yml").unlink()
    assert "config/config.yaml is empty" in command("plan", ok=False)
    study = Path.cwd()
    Path("results").mkdir()
    monkeypatch.chdir("results")
    assert f"run this in {study}," in command("status", ok=False)


def test_init_overwrites_nothing(command):
    command("init", "s")
    Path("s/config/config.yaml").write_text("mine")
    assert "already exists" in command("init", "s", ok=False)
    assert Path("s/config/config.yaml").read_text() == "mine"


ASCII = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}


def test_an_ascii_locale_works_or_says_what_it_cannot_do(tmp_path):
    sweeps = {"d": 2, "train": False, "seeds": 2}
    assert "Phase diagram" in snakemake(checkout(tmp_path, {"sweeps": sweeps}), "-c2", env=ASCII)
    checkout(tmp_path, {"sweeps": sweeps, "output": "résultats"})
    for tool in (["qsweep", "plan"], ["snakemake", "-n"]):
        log = run([sys.executable, "-m", *tool], tmp_path, ok=False, env=ASCII)
        assert "PYTHONUTF8=1" in log
        assert "Traceback" not in log


def test_disabling_the_compiler_gives_one_line(tmp_path):
    train = [sys.executable, "-m", "qsweep", "train", "--d", 2, "--n", 3]
    (line,) = run(train, tmp_path, ok=False, env={"NUMBA_DISABLE_JIT": "1"}).splitlines()
    assert "NUMBA_DISABLE_JIT" in line


def test_help_shows_the_words_of_a_link_and_not_its_address(command):
    text = command("train", "--help")
    assert ("scaled" in text, ".md" in text) == (True, False)
