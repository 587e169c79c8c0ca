"""The package's imports point one way, and its public names explain themselves."""

import ast
import graphlib
import inspect
import re

import pytest
from studies import ROOT

import qsweep
from qsweep.theory import extensive, landscape, population, thresholds

SOURCE = ROOT / "src"


def imports():
    """Of each module, wherever in it they stand."""
    paths = {".".join(p.relative_to(SOURCE).with_suffix("").parts): p for p in SOURCE.rglob("*.py")}
    paths = {name.removesuffix(".__init__"): path for name, path in paths.items()}
    for name, path in paths.items():
        found = set()
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                inner = [f"{node.module}.{alias.name}" for alias in node.names]
                found.update(module if module in paths else node.module for module in inner)
        yield name, found & paths.keys() - {"qsweep"}


def test_modules_import_in_no_circle():
    assert len([*graphlib.TopologicalSorter(dict(imports())).static_order()]) > 100


def test_packages_import_down_the_documented_list():
    page = (ROOT / "docs/development.md").read_text().split("| Package |")[1].split("\n\n")[0]
    rows = [re.findall(r"`(\w+)`", row.split("|")[1]) for row in page.splitlines()[2:]]
    place = {name: k for k, row in enumerate(rows) for name in row}
    level = {name: place.get([*name.split("."), ""][1], len(rows)) for name, _ in imports()}
    upwards = [(a, b) for a, found in imports() for b in found if level[b] < level[a]]
    assert [(a, b) for a, b in upwards if a != "qsweep.__main__"] == []


def public():
    names = [(name, getattr(qsweep, name)) for name in qsweep.__all__]
    for module in (qsweep.plot, qsweep.define, extensive, landscape, population, thresholds):
        own = inspect.getmembers(module, inspect.isfunction)
        names += [(name, f) for name, f in own if f.__module__ == module.__name__]
    names += [("draw", qsweep.Instance.draw)]
    plain = [(name, value) for name, value in names if callable(value) and name[0] != "_"]
    return [(k, v) for k, v in plain if not (inspect.isclass(v) and issubclass(v, Exception))]


@pytest.mark.parametrize(
    ("name", "value"), public(), ids=lambda name: name if type(name) is str else ""
)
def test_help_gives_the_meaning_of_every_argument(name, value):
    described = re.findall(r"^ +\*{0,2}([\w, ]+)[:=]", inspect.getdoc(value), re.M)
    arguments = {name for name in inspect.signature(value).parameters if name[0] != "_"}
    assert arguments - set(", ".join(described).split(", ")) == set()
