"""The saving of figures as vector PDF files, in qsweep's standard style."""

import itertools
from collections.abc import Iterable
from pathlib import Path

from matplotlib.backends.backend_pdf import FigureCanvasPdf, PdfPages
from matplotlib.figure import Figure

from qsweep.figures import style
from qsweep.figures.page_layout import Sheet
from qsweep.store import atomic_files


def _lay_out(figure: Figure) -> None:
    """Compute the figure's layout once for PDF output, and then freeze the layout.

    Left to itself, `savefig` would draw the whole page an extra time to compute the layout.
    """
    if engine := figure.get_layout_engine():
        FigureCanvasPdf(figure)
        figure.set_dpi(72)
        engine.execute(figure)
        figure.set_layout_engine(None)


def save(path: Path, pages: Iterable[Figure], partial: bool = False, keywords: str = "") -> None:
    """Write the figures in `pages` to one PDF file at `path`, replacing the file atomically.

    If there are no pages, the PDF gets one page which says that there is nothing to show. If
    `partial`, every page warns that the sweep has not finished. `keywords` goes into the PDF's
    metadata.
    """
    # The date is left out, so that the same tables always give the same bytes.
    metadata = {"CreationDate": None, "Keywords": keywords}
    with style.standard(), atomic_files.replacing(path) as temporary:
        pages = iter(pages)
        first = next(pages, None) or style.notice("This study has nothing to show in this figure.")
        with PdfPages(temporary, metadata=metadata) as pdf:
            for figure in itertools.chain([first], pages):
                if partial:
                    style.mark_partial(figure)
                _lay_out(figure)
                pdf.savefig(figure)


def save_whole(path: Path, sheet: Sheet) -> None:
    """Write all of a sheet's panels as one image at `path`, whose suffix gives the format."""
    with style.standard(), atomic_files.replacing(path) as temporary:
        sheet.figure().savefig(temporary, format=path.suffix[1:].lower(), dpi=150)
