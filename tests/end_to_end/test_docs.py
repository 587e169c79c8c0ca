"""The docs keep up with the code. Run as a script, this file rewrites the config tables."""

import itertools
import re
import shlex
import sys
from types import ModuleType

import numpy as np
import pandas as pd
import pytest
from dry_runs import described
from studies import ROOT, run, sweep

from qsweep.analysis.fit_settings import Fit
from qsweep.engines.settings import OUTCOMES, Training
from qsweep.model.model_settings import Model
from qsweep.store import schemas
from qsweep.store.run_identity import SETTING_NAMES
from qsweep.sweep import report_stages
from qsweep.sweep.config import Config, Jobs, config_of
from qsweep.sweep.grid import Sweep
from qsweep.sweep.jobs import checked_study
from qsweep.sweep.yaml_reader import parse_yaml

PAGE = ROOT / "docs/reference/config.md"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
SECTIONS = {
    "top": Config,
    "sweep": Sweep,
    "model": Model,
    "training": Training,
    "fit": Fit,
    "jobs": Jobs,
}


def default_of(name, field):
    if field.is_required():
        return "required"
    value = field.default[0] if name == "m_star" else field.default
    if value is None or name == "sweeps":
        return ""
    return f"`{value:g}`" if isinstance(value, float) else f"`{str(value).lower()}`"


def with_tables(page):
    def table(match):
        rows = [
            f"| `{name}` | {default_of(name, field)} | {field.description} |".replace("*", r"\*")
            for name, field in SECTIONS[match[1]].model_fields.items()
            if field.description
        ]
        lines = [f"<!-- keys: {match[1]} -->", "| Key | Default | Meaning |", "|---|---|---|"]
        return "\n".join([*lines, *rows]) + "\n"

    return re.sub(r"<!-- keys: (\w+) -->\n(?:\|.*\n)*", table, page)


def test_the_config_reference_is_current():
    page = PAGE.read_text()
    assert re.findall(r"<!-- keys: (\w+)", page) == list(SECTIONS)
    assert page == with_tables(page)


def test_every_column_and_outcome_is_documented():
    page = (ROOT / "docs/reference/outputs.md").read_text()
    tables = [schemas.RUNS, schemas.CELLS, schemas.THRESHOLDS, schemas.CERTIFICATES, schemas.LIMITS]
    names = {name for schema in tables for name in schema.names} - set(SETTING_NAMES)
    assert [name for name in [*names, *OUTCOMES] if f"`{name}`" not in page] == []


def name_of(value):
    return getattr(value, "name", "")


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def samples(language):
    return [
        (page, re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S))
        for page in PAGES
        if f"```{language}" in page.read_text()
    ]


def test_every_sample_is_in_a_language_that_is_tested():
    fences = [re.findall(r"^ *```(\w*)", page.read_text(), re.M)[::2] for page in PAGES]
    assert set(itertools.chain(*fences)) == {"python", "sh", "yaml", "text"}


@pytest.fixture(scope="module")
def first_study(tmp_path_factory):
    """One folder for the pages that run the same study."""
    return tmp_path_factory.mktemp("first-study")


@pytest.mark.parametrize(("page", "blocks"), samples("python"), ids=name_of)
def test_the_python_samples_run(page, blocks, tmp_path, first_study, monkeypatch):
    monkeypatch.chdir(first_study if page.name in ("README.md", "notebooks.md") else tmp_path)
    module = ModuleType("sample")
    scope = vars(module)
    monkeypatch.setitem(sys.modules, "sample", module)
    for code in blocks:
        exec(compile(code, page.name, "exec"), scope)
    assert any(not name.startswith("__") for name in scope)


@pytest.mark.parametrize(("page", "blocks"), samples("yaml"), ids=name_of)
def test_the_config_samples_are_sound(page, blocks, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my_plugins.py").write_text(
        dict(samples("python"))[ROOT / "docs/guides/plugins.md"][0]
    )
    for text in blocks:
        values = parse_yaml(text, page.name)
        assert checked_study(config_of({"sweeps": {"d": 8}} | values)).work


def test_the_shell_samples_run(tmp_path, command):
    """A sweep is planned and not run. Installing, and the tests themselves, are the CI's job."""
    for name in ("Snakefile", "workflow", "slurm", "config"):
        (tmp_path / name).symlink_to(ROOT / name)
    alpha = np.repeat([2.5, 3, 4, 5, 6], 2)
    times = pd.DataFrame({"alpha": alpha, "time": 99 / (alpha - 2), "optimiser": ["a", "b"] * 5})
    times.to_csv("times.csv", index=False)
    times.rename(columns={"time": "steps"}).to_csv("times.tsv", sep="\t", index=False)
    lines = "".join(block for _, blocks in samples("sh") for block in blocks).splitlines()
    for program, *words in sorted(
        {tuple(shlex.split(line, comments=True)) for line in lines} - {()}
    ):
        if program == "qsweep":
            if words[0] == "merge":
                sweep(tmp_path / words[1], {"d": 2, "n": 4, "seeds": 1})
            if words[0] == "export":
                sweep(tmp_path / "results", {"d": 2, "n": 4, "seeds": 1})
                report_stages.fit(tmp_path / "results", Fit())
            command(*words)
        elif program == "snakemake":
            described(tmp_path, *([] if "--unlock" in words else ["-n"]), *words)
        elif program == "make":
            run(["make", "-n", *words], ROOT)
        else:
            assert program in ("pip", "cd"), program


if __name__ == "__main__":
    PAGE.write_text(with_tables(PAGE.read_text()))
