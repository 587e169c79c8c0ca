"""The docs keep up with the code. `python tests/test_docs.py` rewrites the config tables."""

import re

import pytest
from studies import ROOT

from qsweep.analysis.settings import Fit
from qsweep.engines.settings import OUTCOMES, Training
from qsweep.model.settings import Model
from qsweep.store import schemas
from qsweep.store.identity import SETTING_NAMES
from qsweep.sweep.config import Config, Jobs
from qsweep.sweep.grid import Sweep

PAGE = ROOT / "docs/config.md"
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
    page = (ROOT / "docs/tables.md").read_text()
    tables = [schemas.RUNS, schemas.CELLS, schemas.THRESHOLDS, schemas.CERTIFICATES, schemas.LIMITS]
    names = {name for schema in tables for name in schema.names} - set(SETTING_NAMES)
    assert [name for name in [*names, *OUTCOMES] if f"`{name}`" not in page] == []


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda p: p.name
)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_python_examples_run():
    scope = {}
    for code in re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.S):
        exec(code, scope)
    assert scope["fit"].status == "ok"


if __name__ == "__main__":
    PAGE.write_text(with_tables(PAGE.read_text()))
