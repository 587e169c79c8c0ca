"""A study's figures, each under the name of its PDF."""

from collections.abc import Callable
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from qsweep.errors import QsweepError
from qsweep.figures import catalogue, style
from qsweep.figures.selection import select
from qsweep.store.results import Results

_USAGE = """Takes the results of `qsweep.run` or `qsweep.load`, and returns a Matplotlib figure.
`ax` is axes to draw on, one for each panel. Any setting selects groups, as in `d=8, m_star=[1, 2]`.
"""


def _figure(name: str, shows: str, needs: str) -> Callable[..., Figure]:
    def draw(results: Results, ax: Any = None, **settings: Any) -> Figure:
        if not isinstance(results, Results):
            got = type(results).__name__
            raise QsweepError(f"expected the results of qsweep.run or qsweep.load, got {got}")
        sheet = catalogue.sheet(name, select(results, settings))
        if not sheet.drawings:
            raise QsweepError(f"there is nothing to show: {name} needs {needs}")
        with style.without_latex(np.ravel(ax)):
            figure = sheet.figure(ax)
            if results.partial and ax is None:
                style.mark_partial(figure)
        return figure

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
