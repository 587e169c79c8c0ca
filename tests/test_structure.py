"""The package's imports point one way, and its public names explain themselves."""

import ast
import graphlib
import inspect
import re

import pytest
from studies import ROOT

import qsweep

SOURCE = ROOT / "src"


PATHS = {
    ".".join(path.relative_to(SOURCE).with_suffix("").parts).removesuffix(".__init__"): path
    for path in SOURCE.rglob("*.py")
}


def imports():
    """Of each module, wherever in it they stand."""
    for name, path in PATHS.items():
        found = set()
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                inner = [f"{node.module}.{alias.name}" for alias in node.names]
                found.update(module if module in PATHS else node.module for module in inner)
            elif isinstance(node, ast.Import):
                found.update(alias.name for alias in node.names)
        yield name, found & PATHS.keys() - {"qsweep"}


def package_of(module):
    """Its folder below qsweep or, for a module at the top, its own name."""
    path = PATHS[module].relative_to(SOURCE / "qsweep")
    return path.parent.as_posix() if path.parent.name else path.stem


def test_modules_import_in_no_circle():
    assert len([*graphlib.TopologicalSorter(dict(imports())).static_order()]) > 100


def test_packages_import_down_the_documented_list():
    page = (ROOT / "docs/development.md").read_text().split("| Package |")[1].split("\n\n")[0]
    listed = [
        name for row in page.splitlines() for name in re.findall("`(.*?)`", row.split("|")[1])
    ]
    order = ["__init__", "__main__", *listed]
    assert sorted(order) == sorted(set(map(package_of, PATHS)))
    level = {name: order.index(package_of(name)) for name in PATHS}
    assert [(a, b) for a, found in imports() for b in found if level[b] < level[a]] == []


def test_no_import_is_hidden_from_those_tests():
    """Only users' plugins are imported by a name that is known at run time."""
    hiding = re.compile(
        r"import_module|__import__|pkgutil.resolve_name|from \.\S* import|[\"']qsweep\.\w+[.:]"
    )
    assert [p.name for p in PATHS.values() if hiding.search(p.read_text())] == ["source_bundle.py"]


def test_no_two_modules_have_one_file_name():
    names = [path.name for path in PATHS.values() if path.stem != "__init__"]
    assert [name for name in names if names.count(name) > 1] == []


MODULES = [qsweep.plot, qsweep.define, *(getattr(qsweep.theory, n) for n in qsweep.theory.__all__)]


def test_the_reference_has_every_public_module():
    page = (ROOT / "docs/reference/python.rst").read_text()
    listed = re.findall(r"automodule:: (.*)\n +:members:", page)
    assert sorted(listed) == sorted(module.__name__ for module in [qsweep, *MODULES])


def public():
    names = [(name, getattr(qsweep, name)) for name in qsweep.__all__]
    for module in MODULES:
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


def test_the_developers_page_names_only_files_that_exist():
    page = (ROOT / "docs/development.md").read_text()
    named = set(re.findall(r"[\w/]+/\w+\.py", page))
    paths = [
        path.as_posix()
        for folder in ("src", "tests", "docs")
        for path in (ROOT / folder).rglob("*")
    ]
    assert len(named) > 30
    assert [name for name in named if not any(path.endswith(name) for path in paths)] == []
