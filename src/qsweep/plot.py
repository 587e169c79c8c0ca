"""Functions that plot a study's results and return a Matplotlib figure.

Each figure that a sweep can write has a function here, under the name of its PDF, for example
`phase_diagram`. These functions are made from the entries of `figures.figure_registry`. `compare`
plots any column of a study's tables against any other.
"""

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
from qsweep.figures.row_filter import select, select_runs
from qsweep.store.result_tables import Results

_Axes: TypeAlias = Axes | Sequence[Axes] | NDArray[np.object_] | None
_OF_RUNS = "Give `n` and `seed`, each a value or a list, to draw only those runs.\n\n"
_USAGE = """Args:
    results: What `qsweep.run` or `qsweep.load` returned.
    ax: Matplotlib axes to draw on, one for each panel. By default, a new figure is made.
    **settings: Values of settings, as in `d=8, m_star=[1, 2]`. Only the runs with these values
        are drawn. By default, all runs are drawn.

Returns:
    The Matplotlib figure.
"""


def _require_results(results: object) -> Results:
    """Return `results` unchanged if it is a `Results` object, and raise `QsweepError` if not."""
    if not isinstance(results, Results):
        got = type(results).__name__
        raise QsweepError(f"expected the results of qsweep.run or qsweep.load, got {got}")
    return results


def _draw_sheet(sheet: Sheet, ax: _Axes, partial: bool) -> Figure:
    """Draw a sheet's panels on the axes `ax`, or on a new figure, and return the figure.

    If `partial`, a new figure gets a heading which warns that the sweep has not finished.
    """
    with style.without_latex(np.ravel(np.array(ax, object))):
        figure = sheet.figure(ax)
        if partial and ax is None:
            style.mark_partial(figure)
    return figure


def _by_name(results: Results | Mapping[str, Results] | Iterable[Results]) -> dict[str, Results]:
    """Return one study, or a list or mapping of studies, as a dict from name to results.

    A study that comes without a name takes the name of its output folder. If names repeat, every
    name gets a number.
    """
    if isinstance(results, Mapping):
        studies, names = list(results.values()), list(map(str, results))
    else:
        studies = (
            list(results) if isinstance(results, list | tuple) else [_require_results(results)]
        )
        names = [_require_results(study).folder.name for study in studies]
    if not studies:
        raise QsweepError("there is no study to compare; pass the results of at least one study")
    if len(set(names)) < len(names):
        names = [f"{name} ({k})" for k, name in enumerate(names, 1)]
    return dict(zip(names, map(_require_results, studies), strict=True))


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
    """Plot one column of a study's tables against another, for one study or several.

    Bands show the spread over seeds, and the theory's prediction is drawn where there is one. Only
    seeds are averaged. Any other setting that varies takes the colours if `hue` is not given.
    Otherwise it gets panels or, on a single `ax`, markers and dashes.

    Args:
        results: What `qsweep.run` or `qsweep.load` returned, or a list of such results, or a dict
            of them by name. The column `study` holds the studies' names.
        x: The column on the horizontal axis, from the table `runs`, `cells`, `thresholds` or
            `certificates`. "time" follows the runs as they train. Any other measured column gives
            one point for each row. Default "n".
        y: The column on the vertical axis, from the same tables. Against time it must be a loss, or
            a quantity in the study's `record`, where "hessian" means the Hessian's lowest
            eigenvalue. Default "mse".
        hue: The column whose values get different colours.
        ax: Matplotlib axes to draw on: a single one, or one for each panel. By default, a new
            figure is made.
        col: The column that gets a panel for each of its values.
        estimator: "mean", drawn with its standard error, or "median", drawn with the quartiles over
            seeds. The default is the median against time, and otherwise the mean.
        **selection: Values of any column to keep, as in `d=30, alpha=[2, 4], outcome="stalled"`.
            Runs that diverged are left out, unless `outcome` is named.

    Returns:
        The Matplotlib figure.
    """
    from qsweep.figures.column_comparison import Comparison  # seaborn is slow to import

    studies = _by_name(results)
    for name, value in [("x", x), ("y", y), ("hue", hue or ""), ("col", col or "")]:
        if not isinstance(value, str):
            raise QsweepError(f"{name} must be the name of one column (got {value!r})")
    if estimator not in (None, "mean", "median"):
        raise QsweepError(f"estimator must be 'mean' or 'median' (got {estimator!r})")
    comparison = Comparison(studies, x, y, hue, col, estimator, selection)
    sheet = comparison.sheet(one_axes=ax is not None and np.array(ax, object).size == 1)
    return _draw_sheet(sheet, ax, any(study.partial for study in studies.values()))


def _plot_function(name: str, entry: FigureEntry) -> Callable[..., Figure]:
    """Return the public function `qsweep.plot.<name>`, which draws one figure of the registry."""

    def draw(results: Results, ax: _Axes = None, **settings: object) -> Figure:
        runs: dict[str, object] = {
            key: settings.pop(key) for key in ("n", "seed") if entry.shows_runs and key in settings
        }
        chosen = select_runs(select(_require_results(results), settings), runs)
        sheet = entry.make_sheet(chosen)
        if not sheet.drawings:
            raise QsweepError(f"there is nothing to show: {name} needs {entry.needs}")
        source = Source(results.folder.name, chosen.thresholds)
        return _draw_sheet(sheet._replace(source=source), ax, results.partial)

    draw.__name__ = draw.__qualname__ = name
    draw.__doc__ = f"{entry.shows}\n\n{_OF_RUNS * entry.shows_runs}{_USAGE}"
    return draw


globals().update({name: _plot_function(name, entry) for name, entry in REGISTRY.items()})

if TYPE_CHECKING:  # a type checker cannot see the functions that the line above adds

    def __getattr__(name: str) -> Callable[..., Figure]: ...
