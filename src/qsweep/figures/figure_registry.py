"""The registry of a study's figures, with one entry for each figure.

An entry is a function, decorated with `_register`, that turns a study's `Results` into a `Sheet`
(the figure's panels, ready to be drawn). The function's name is the name of the PDF and of the
function in `qsweep.plot`, and its docstring opens that function's help. The figure's caption is
`workflow/report/NAME.rst`. A rule draws its figures in the order of their entries.

The Snakefile imports this module, so importing it must not import Matplotlib, pandas or seaborn.
Each entry therefore imports its drawing modules inside its function.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

if TYPE_CHECKING:
    from qsweep.figures.page_layout import Sheet
    from qsweep.store.results import Results

_SheetFunction: TypeAlias = Callable[["Results"], "Sheet"]


class FigureEntry(NamedTuple):
    """The registry's record of one figure.

    Attributes:
        rule: The Snakemake rule that draws the figure.
        shows: What the figure shows, for the docstring of its function in `qsweep.plot`.
        needs: What a study must contain for the figure to have any panel, for error messages.
        make_sheet: The function that returns the figure's panels for a study's results.
    """

    rule: str
    shows: str
    needs: str
    make_sheet: _SheetFunction


REGISTRY: dict[str, FigureEntry] = {}  # by the figure's name


def _register(rule: str, needs: str) -> Callable[[_SheetFunction], _SheetFunction]:
    """Return a decorator that adds a function to `REGISTRY`, under the function's own name."""

    def add(function: _SheetFunction) -> _SheetFunction:
        shows = inspect.getdoc(function) or ""
        REGISTRY[function.__name__] = FigureEntry(rule, shows, needs, function)
        return function

    return add


_ANY_RUN = "a run that did not diverge"
_PAPER_RUNS = "runs like those of config/paper.yaml"
_EXTENSIVE_RUNS = "runs like those of config/extensive.yaml"


@_register(rule="phase_diagram", needs=_ANY_RUN)
def phase_diagram(results: Results) -> Sheet:
    """Where runs recover, or else their final error."""
    from qsweep.figures import phase_diagram_figure, recovery_figure, standard_figures

    results = standard_figures.prepared(results)
    groups = standard_figures.stopping_groups(results.thresholds)
    shares = recovery_figure.with_certified(results)
    return phase_diagram_figure.phase_diagram(groups, results.cells, shares)


@_register(rule="figures", needs="a cell where most runs recover")
def extrapolation(results: Results) -> Sheet:
    """Median convergence times and their laws."""
    from qsweep.figures import alpha_figures, standard_figures

    results = standard_figures.prepared(results)
    return alpha_figures.extrapolation(standard_figures.recovering_panels(results), results.cells)


@_register(rule="figures", needs="a run that recovers")
def recovery(results: Results) -> Sheet:
    """The share of seeds that recover."""
    from qsweep.figures import recovery_figure, standard_figures

    results = standard_figures.prepared(results)
    return recovery_figure.recovery(standard_figures.recovering_panels(results), results.cells)


@_register(rule="figures", needs=_ANY_RUN)
def final_loss(results: Results) -> Sheet:
    """The final error against the sample size."""
    from qsweep.figures import alpha_figures, standard_figures

    results = standard_figures.prepared(results)
    return alpha_figures.final_loss(standard_figures.trained_panels(results), results.cells)


@_register(rule="figures", needs="thresholds at four d ≥ 4·m*")
def limit(results: Results) -> Sheet:
    """The threshold against d, and its limit."""
    from qsweep.figures import limit_figure

    return limit_figure.limit(results)


@_register(rule="figures", needs="a transition at two d")
def collapse(results: Results) -> Sheet:
    """The share that recovers at each d, and its collapse."""
    from qsweep.figures import collapse_figure, standard_figures

    return collapse_figure.collapse(standard_figures.prepared(results))


@_register(rule="figures", needs=_ANY_RUN)
def losses(results: Results) -> Sheet:
    """The population and training losses against time."""
    from qsweep.figures import standard_figures, time_figures

    return time_figures.losses(standard_figures.prepared(results))


@_register(rule="figures", needs=_ANY_RUN)
def final_spectrum(results: Results) -> Sheet:
    """The final eigenvalues, and the teacher's."""
    from qsweep.figures import spectrum_figure, standard_figures

    return spectrum_figure.final_spectrum(standard_figures.prepared(results))


@_register(rule="figures", needs="overlap, mse or eigenvalues in `record`")
def trajectories(results: Results) -> Sheet:
    """What was recorded, against time."""
    from qsweep.figures import standard_figures, time_figures

    return time_figures.trajectories(standard_figures.prepared(results))


@_register(
    rule="figures",
    needs="four n or m, on a geometric grid or with a spectrum_exponent, at which no run recovers",
)
def scaling(results: Results) -> Sheet:
    """The mse against n and m, with theory and exponents."""
    from qsweep.figures import scaling_figure

    return scaling_figure.scaling(results)


@_register(
    rule="figures",
    needs="`hessian` in `record`, or a start at two sample sizes, with `max_steps: 0` or its "
    "overlap recorded",
)
def landscape(results: Results) -> Sheet:
    """The overlaps at the start against α, over theory, and the Hessian along runs."""
    from qsweep.figures import landscape_figure

    return landscape_figure.landscape(results)


@_register(rule="paper_figures", needs=_PAPER_RUNS)
def figure_1(results: Results) -> Sheet:
    """The paper's phase diagram."""
    from qsweep.figures import paper_figures

    return paper_figures.gaussian_diagram(results)


@_register(rule="paper_figures", needs=_PAPER_RUNS)
def figure_b1(results: Results) -> Sheet:
    """The paper's loss curves."""
    from qsweep.figures import paper_figures

    return paper_figures.loss_curves(results)


@_register(rule="paper_figures", needs=_PAPER_RUNS)
def figure_b2(results: Results) -> Sheet:
    """The paper's two criteria of success."""
    from qsweep.figures import paper_figures

    return paper_figures.success_criteria(results)


@_register(rule="paper_figures", needs=_PAPER_RUNS)
def figure_b3(results: Results) -> Sheet:
    """The paper's sorted final losses."""
    from qsweep.figures import paper_figures

    return paper_figures.sorted_losses(results)


@_register(rule="paper_figures", needs=_PAPER_RUNS)
def figure_b4(results: Results) -> Sheet:
    """The paper's extrapolation."""
    from qsweep.figures import paper_figures

    return paper_figures.plain_extrapolation(results)


@_register(rule="paper_figures", needs=_PAPER_RUNS)
def figure_b5(results: Results) -> Sheet:
    """The paper's diagram for orthonormal teachers."""
    from qsweep.figures import paper_figures

    return paper_figures.orthonormal_diagram(results)


@_register(rule="paper_figures", needs=_PAPER_RUNS)
def figure_b6(results: Results) -> Sheet:
    """The paper's phase portrait of the population flow."""
    from qsweep.figures import paper_figures

    return paper_figures.phase_portrait()


@_register(rule="paper_figures", needs=_PAPER_RUNS)
def figure_b7(results: Results) -> Sheet:
    """The paper's eigenvalues in the population flow."""
    from qsweep.figures import paper_figures

    return paper_figures.eigenvalues()


@_register(rule="paper_figures", needs=_PAPER_RUNS)
def threshold_against_d(results: Results) -> Sheet:
    """Our thresholds and the paper's."""
    from qsweep.figures import paper_figures

    return paper_figures.compared_thresholds(results)


@_register(rule="extensive_figures", needs=_EXTENSIVE_RUNS)
def mse(results: Results) -> Sheet:
    """The mse against n/d², over theory."""
    from qsweep.figures import extensive_figures

    return extensive_figures.error_by_decay(results, noiseless=True)


@_register(rule="extensive_figures", needs=_EXTENSIVE_RUNS)
def double_descent(results: Results) -> Sheet:
    """The mse under noise, over theory."""
    from qsweep.figures import extensive_figures

    return extensive_figures.error_by_decay(results, noiseless=False)


@_register(rule="extensive_figures", needs=_EXTENSIVE_RUNS)
def spectrum(results: Results) -> Sheet:
    """The density of the final eigenvalues, over theory."""
    from qsweep.figures import extensive_figures

    return extensive_figures.eigenvalue_density(results)


@_register(rule="extensive_figures", needs=_EXTENSIVE_RUNS)
def width(results: Results) -> Sheet:
    """The mse against the student's width, over theory."""
    from qsweep.figures import extensive_figures

    return extensive_figures.error_against_width(results)


@_register(rule="extensive_figures", needs=_EXTENSIVE_RUNS)
def recovery_threshold(results: Results) -> Sheet:
    """The threshold against m*/d."""
    from qsweep.figures import extensive_figures

    return extensive_figures.threshold_against_teacher_width(results)


@_register(rule="extensive_figures", needs=_EXTENSIVE_RUNS)
def starts(results: Results) -> Sheet:
    """The mse of one start, and of the mean of many."""
    from qsweep.figures import extensive_figures

    return extensive_figures.error_by_starts(results)


# The rule of each figure that goes into the folder `figures/`. That leaves out the main figure,
# which has a rule of its own name and lies at the top of the output folder.
RULE_OF = {name: entry.rule for name, entry in REGISTRY.items() if entry.rule != name}
# For each of those rules, the names of its figures.
FIGURES = {
    rule: tuple(name for name in RULE_OF if RULE_OF[name] == rule) for rule in RULE_OF.values()
}
PAPER_FIGURES = FIGURES["paper_figures"]


def sheet(name: str, results: Results) -> Sheet:
    """Return the panels of the figure called `name`, for a study's results.

    The sheet has no drawings if the study has nothing to show in that figure.
    """
    return REGISTRY[name].make_sheet(results)
