"""Saving figures as vector PDFs, in the workflow's own processes."""

import itertools
from collections.abc import Iterable
from pathlib import Path

from matplotlib.backends.backend_pdf import FigureCanvasPdf, PdfPages
from matplotlib.figure import Figure

from qsweep.figures import style
from qsweep.store import atomic_files


def _lay_out(figure: Figure) -> None:
    """`savefig` would draw the whole page once more to do this."""
    if engine := figure.get_layout_engine():
        FigureCanvasPdf(figure)
        figure.set_dpi(72)
        engine.execute(figure)
        figure.set_layout_engine(None)


def save(path: Path, pages: Iterable[Figure], partial: bool = False, keywords: str = "") -> None:
    """Write the pages, or one that says why there are none."""
    metadata = {"CreationDate": None, "Keywords": keywords}  # the same tables give the same bytes
    with style.standard(), atomic_files.replacing(path) as temporary:
        pages = iter(pages)
        first = next(pages, None) or style.notice("This study has nothing to show in this figure.")
        with PdfPages(temporary, metadata=metadata) as pdf:
            for figure in itertools.chain([first], pages):
                if partial:
                    style.mark_partial(figure)
                _lay_out(figure)
                pdf.savefig(figure)
