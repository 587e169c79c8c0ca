"""A study's figures, each under the name of its PDF, and `compare` for any other."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Literal, TypeAlias

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray

from qsweep._util.errors import QsweepError
from qsweep.figures import figure_registry, style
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


def _figure(name: str, shows: str, needs: str) -> Callable[..., Figure]:
    def draw(results: Results, ax: _Axes = None, **settings: object) -> Figure:
        chosen = select(_checked(results), settings)
        sheet = figure_registry.sheet(name, chosen)
        if not sheet.drawings:
            raise QsweepError(f"there is nothing to show: {name} needs {needs}")
        source = Source(results.folder.name, chosen.thresholds)
        return _drawn(sheet._replace(source=source), ax, results.partial)

    draw.__name__ = draw.__qualname__ = name
    draw.__doc__ = f"{shows}\n\n{_USAGE}"
    return draw


_SOUND, _PAPERS = "a run that did not diverge", "runs like those of config/paper.yaml"
_EXTENSIVE = "runs like those of config/extensive.yaml"

phase_diagram = _figure("phase_diagram", "Where runs recover, or else their final error.", _SOUND)
extrapolation = _figure(
    "extrapolation", "Median convergence times and their laws.", "a cell where most runs recover"
)
recovery = _figure("recovery", "The share of seeds that recover.", "a run that recovers")
final_loss = _figure("final_loss", "The final error against the sample size.", _SOUND)
losses = _figure("losses", "The population and training losses against time.", _SOUND)
final_spectrum = _figure("final_spectrum", "The final eigenvalues, and the teacher's.", _SOUND)
trajectories = _figure(
    "trajectories", "What was recorded, against time.", "overlap, mse or eigenvalues in `record`"
)
collapse = _figure(
    "collapse", "The share that recovers at each d, and its collapse.", "a transition at two d"
)
limit = _figure("limit", "The threshold against d, and its limit.", "thresholds at four d ≥ 4·m*")
scaling = _figure(
    "scaling",
    "The mse against n and m, with theory and exponents.",
    "four n or m, on a geometric grid or with a spectrum_exponent, at which no run recovers",
)
landscape = _figure(
    "landscape",
    "The overlaps at the start against α, over theory, and the Hessian along runs.",
    "`hessian` in `record`, or a start at two sample sizes, with `max_steps: 0` or its overlap "
    "recorded",
)

figure_1 = _figure("figure_1", "The paper's phase diagram.", _PAPERS)
figure_b1 = _figure("figure_b1", "The paper's loss curves.", _PAPERS)
figure_b2 = _figure("figure_b2", "The paper's two criteria of success.", _PAPERS)
figure_b3 = _figure("figure_b3", "The paper's sorted final losses.", _PAPERS)
figure_b4 = _figure("figure_b4", "The paper's extrapolation.", _PAPERS)
figure_b5 = _figure("figure_b5", "The paper's diagram for orthonormal teachers.", _PAPERS)
figure_b6 = _figure("figure_b6", "The paper's phase portrait of the population flow.", _PAPERS)
figure_b7 = _figure("figure_b7", "The paper's eigenvalues in the population flow.", _PAPERS)
threshold_against_d = _figure("threshold_against_d", "Our thresholds and the paper's.", _PAPERS)

mse = _figure("mse", "The mse against n/d², over theory.", _EXTENSIVE)
double_descent = _figure("double_descent", "The mse under noise, over theory.", _EXTENSIVE)
spectrum = _figure("spectrum", "The density of the final eigenvalues, over theory.", _EXTENSIVE)
width = _figure("width", "The mse against the student's width, over theory.", _EXTENSIVE)
recovery_threshold = _figure("recovery_threshold", "The threshold against m*/d.", _EXTENSIVE)
starts = _figure("starts", "The mse of one start, and of the mean of many.", _EXTENSIVE)
