"""Saving figures as vector PDFs, in the workflow's own processes."""

import functools
import itertools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import matplotlib.textpath
from fontTools import subset
from matplotlib.backends.backend_pdf import FigureCanvasPdf, PdfPages
from matplotlib.figure import Figure
from matplotlib.mathtext import MathTextParser

from qsweep.figures import style
from qsweep.store import files

_TYPESETTING = {"GDEF", "GPOS", "GSUB", "MATH", "kern"}  # tables that no reader of a PDF uses


@functools.cache
def _spare_work() -> None:
    """Half of Matplotlib's time goes into two things that change no mark on a page.

    It trims each font's tables for typesetting, and it gives each renderer a new parser of
    mathematics, which has forgotten every label.
    """
    whole = subset.load_font

    def bare(*arguments: Any, **options: Any) -> Any:
        font = whole(*arguments, **options)
        for table in _TYPESETTING.intersection(font.keys()):
            del font[table]
        return font

    subset.load_font = bare
    vars(matplotlib.textpath)["MathTextParser"] = functools.cache(MathTextParser)


def _lay_out(figure: Figure) -> None:
    """`savefig` would draw the whole page once more to do this."""
    if engine := figure.get_layout_engine():
        FigureCanvasPdf(figure)
        figure.set_dpi(72)
        engine.execute(figure)
        figure.set_layout_engine(None)


def save(path: Path, pages: Iterable[Figure], partial: bool = False, keywords: str = "") -> None:
    """Write the pages, or one that says why there are none."""
    _spare_work()
    metadata = {"CreationDate": None, "Keywords": keywords}  # the same tables give the same bytes
    with style.themed(), files.replacing(path) as temporary:
        pages = iter(pages)
        first = next(pages, None) or style.notice("This study has nothing to show in this figure.")
        with PdfPages(temporary, metadata=metadata) as pdf:
            for figure in itertools.chain([first], pages):
                if partial:
                    style.mark_partial(figure)
                _lay_out(figure)
                pdf.savefig(figure)
