"""Sphinx's settings for `make docs`. The pages are plain Markdown, and the README is the first."""

from docutils import nodes
from latex2mathml.converter import convert

import qsweep

project, release = "qsweep", qsweep.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "config/README.md", "docs/**"]
myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
myst_ref_domains = ["std"]
default_role = "code"  # a docstring puts names in single backticks, as Markdown does
autodoc_typehints = "none"
napoleon_custom_sections = [("Keys", "params_style")]
napoleon_use_ivar = True
html_theme, html_title = "furo", "qsweep"
html_math_renderer = "mathml"
html_show_copyright = html_copy_source = False

# The site's menu. A page that is missing here fails the build.
MENU = {
    "Tutorial": ["docs/tutorial"],
    "Guides": ["docs/guides/*"],
    "Reference": ["docs/reference/*", "config/README", "CHANGELOG"],
    "Science and methods": [
        *(f"docs/science/{name}" for name in ("model", "thresholds", "methods", "paper", "limit")),
        "docs/science/*",
    ],
    "Contributing": ["docs/development"],
}


def add_menu(app, page, source):
    """Append the menu to the README as it is read, so that the file itself needs no directive."""
    for caption, pages in MENU.items() if page == root_doc else ():
        lines = ["```{toctree}", ":hidden:", ":glob:", f":caption: {caption}", "", *pages, "```"]
        source[0] += "\n" + "\n".join(lines) + "\n"


def typeset(writer, node):
    """Write a formula as MathML, which browsers show with no script and no network."""
    display = "block" if isinstance(node, nodes.math_block) else "inline"
    writer.body.append(convert(node.astext(), display=display))
    raise nodes.SkipNode


def setup(app):
    app.connect("source-read", add_menu)
    app.add_html_math_renderer("mathml", (typeset, None), (typeset, None))
