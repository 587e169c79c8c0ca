"""A study's figures, each under the name of its PDF, and `compare` for any other."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Literal, TypeAlias

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray

from qsweep._util.errors import QsweepError
from qsweep.figures import style
from qsweep.figures.figure_registry import REGISTRY, FigureEntry
from qsweep.figures.legends import Source
from qsweep.figures.page_layout import Sheet
from qsweep.figures.row_filter import select
from qsweep.store.results import Results

_Axes: TypeAlias = Axes | Sequence[Axes] | NDArray[np.object_] | None
_USAGE = """Args:
    results: What `qsweep.run` or `qsweep.load` returned.
    ax: Axes to draw on, one for each panel. Default None: a new figure.
    **settings: Any setting selects groups, as in `d=8, m_star=[1, 2]`. By default, all are drawn.

Returns:
    The Matplotlib figure.
"""


def _checked(results: object) -> Results:
    if not isinstance(results, Results):
        got = type(results).__name__
        raise QsweepError(f"expected the results of qsweep.run or qsweep.load, got {got}")
    return results


def _drawn(sheet: Sheet, ax: _Axes, partial: bool) -> Figure:
    with style.without_latex(np.ravel(np.array(ax, object))):
        figure = sheet.figure(ax)
        if partial and ax is None:
            style.mark_partial(figure)
    return figure


def _by_name(results: Results | Mapping[str, Results] | Iterable[Results]) -> dict[str, Results]:
    """Those that come with no name go by their folders'."""
    if isinstance(results, Mapping):
        given, names = list(results.values()), list(map(str, results))
    else:
        given = list(results) if isinstance(results, list | tuple) else [_checked(results)]
        names = [_checked(one).folder.name for one in given]
    if not given:
        raise QsweepError("there is no study to compare")
    if len(set(names)) < len(names):
        names = [f"{name} ({k})" for k, name in enumerate(names, 1)]
    return dict(zip(names, map(_checked, given), strict=True))


def compare(
    results: Results | Mapping[str, Results] | Sequence[Results],
    x: str = "n",
    y: str = "mse",
    hue: str | None = None,
    ax: _Axes = None,
    *,
    col: str | None = None,
    estimator: Literal["mean", "median"] | None = None,
    **selection: object,
) -> Figure:
    """Any column against any other, with bands over the seeds, and theory where there is one.

    Only seeds are averaged. Whatever else varies takes the colours if `hue` is not given, and else
    gets panels or, on a single `ax`, markers and dashes.

    Args:
        results: What `qsweep.run` or `qsweep.load` returned, or a dict of these by name, or a list.
            The column `study` holds their names.
        x: A column of `runs`, `cells`, `thresholds` or `certificates`. "time" follows the runs as
            they train. Another measurement gives a point for each row. Default "n".
        y: Likewise. Against time it is a loss, or something in the study's `record`, where
            "hessian" is the lowest eigenvalue. Default "mse".
        hue: The column that gets the colours.
        ax: Axes to draw on: one, or one for each panel. By default, a new figure's.
        col: The column that gets a panel for each value.
        estimator: "mean", with its standard error, or "median", with the middle half of the seeds.
            By default, the median against time, and else the mean.
        **selection: Values of any column to keep, as in `d=30, alpha=[2, 4], outcome="stalled"`.
            Runs that diverged are left out, unless `outcome` is named.
    """
    from qsweep.figures.comparison import Comparison  # seaborn is slow to import

    studies = _by_name(results)
    for name, value in [("x", x), ("y", y), ("hue", hue or ""), ("col", col or "")]:
        if not isinstance(value, str):
            raise QsweepError(f"{name} must be the name of one column (got {value!r})")
    if estimator not in (None, "mean", "median"):
        raise QsweepError(f"estimator must be 'mean' or 'median' (got {estimator!r})")
    comparison = Comparison(studies, x, y, hue, col, estimator, selection)
    sheet = comparison.sheet(one_axes=ax is not None and np.array(ax, object).size == 1)
    return _drawn(sheet, ax, any(one.partial for one in studies.values()))


def _figure(name: str, entry: FigureEntry) -> Callable[..., Figure]:
    def draw(results: Results, ax: _Axes = None, **settings: object) -> Figure:
        chosen = select(_checked(results), settings)
        sheet = entry.make_sheet(chosen)
        if not sheet.drawings:
            raise QsweepError(f"there is nothing to show: {name} needs {entry.needs}")
        source = Source(results.folder.name, chosen.thresholds)
        return _drawn(sheet._replace(source=source), ax, results.partial)

    draw.__name__ = draw.__qualname__ = name
    draw.__doc__ = f"{entry.shows}\n\n{_USAGE}"
    return draw


globals().update({name: _figure(name, entry) for name, entry in REGISTRY.items()})

if TYPE_CHECKING:  # a type checker cannot see the functions that the line above adds

    def __getattr__(name: str) -> Callable[..., Figure]: ...
