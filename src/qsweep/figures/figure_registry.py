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
    from qsweep.store.result_tables import Results

_SheetFunction: TypeAlias = Callable[["Results"], "Sheet"]


class FigureEntry(NamedTuple):
    """The registry's record of one figure.

    Attributes:
        rule: The Snakemake rule that draws the figure.
        shows: What the figure shows, for the docstring of its function in `qsweep.plot`.
        needs: What a study must contain for the figure to have any panel, for error messages.
        make_sheet: The function that returns the figure's panels for a study's results.
        shows_runs: Whether the user may narrow the figure to some sample sizes and seeds.
    """

    rule: str
    shows: str
    needs: str
    make_sheet: _SheetFunction
    shows_runs: bool


REGISTRY: dict[str, FigureEntry] = {}  # by the figure's name


def _register(
    rule: str, needs: str, shows_runs: bool = False
) -> Callable[[_SheetFunction], _SheetFunction]:
    """Return a decorator that adds a function to `REGISTRY`, under the function's own name."""

    def add(function: _SheetFunction) -> _SheetFunction:
        shows = inspect.getdoc(function) or ""
        REGISTRY[function.__name__] = FigureEntry(rule, shows, needs, function, shows_runs)
        return function

    return add


_ANY_RUN = "a run that did not diverge"
_PAPER_RUNS = "runs like those of config/paper.yaml"
_EXTENSIVE_RUNS = "runs like those of config/extensive.yaml"


@_register(rule="phase_diagram", needs=_ANY_RUN)
def phase_diagram(results: Results) -> Sheet:
    """Plot where training recovers the teacher, over the sample size and one other setting.

    The map shows the share of seeds that recover, with the measured, certified and predicted
    thresholds on it. Settings under which no run recovers show their final error instead.
    """
    from qsweep.figures import groups_to_draw, phase_diagram_figure, recovery_figure

    results = groups_to_draw.prepared(results)
    groups = groups_to_draw.stopping_groups(results.thresholds)
    shares = recovery_figure.with_certified(results)
    return phase_diagram_figure.phase_diagram(groups, results.cells, shares)


@_register(rule="figures", needs="a sample size at which most runs recover")
def extrapolation(results: Results) -> Sheet:
    """Plot the median convergence time against α = n/d, with the power law fitted to it.

    The α at which the fitted time diverges is the estimate α_c of the recovery threshold.
    """
    from qsweep.figures import curves_against_alpha, groups_to_draw

    results = groups_to_draw.prepared(results)
    return curves_against_alpha.extrapolation(
        groups_to_draw.recovering_panels(results), results.cells
    )


@_register(rule="figures", needs="a run that recovers")
def recovery(results: Results) -> Sheet:
    """Plot the share of seeds that recover the teacher against the sample size."""
    from qsweep.figures import groups_to_draw, recovery_figure

    results = groups_to_draw.prepared(results)
    return recovery_figure.recovery(groups_to_draw.recovering_panels(results), results.cells)


@_register(rule="figures", needs=_ANY_RUN)
def final_loss(results: Results) -> Sheet:
    """Plot the error at the end of training against the sample size."""
    from qsweep.figures import curves_against_alpha, groups_to_draw

    results = groups_to_draw.prepared(results)
    return curves_against_alpha.final_loss(groups_to_draw.trained_panels(results), results.cells)


@_register(rule="figures", needs="thresholds at four values of d, each at least 4·m*")
def limit(results: Results) -> Sheet:
    """Plot the recovery threshold against the dimension d, and its extrapolation to d → ∞."""
    from qsweep.figures import large_d_figure

    return large_d_figure.limit(results)


@_register(rule="figures", needs="a transition to recovery at two values of d")
def collapse(results: Results) -> Sheet:
    """Plot the share of seeds that recover the teacher at each dimension d, and its collapse.

    The collapse shifts each curve by the sample size at which half of the seeds recover, and scales
    it by the width of its transition. Curves of one shape then fall on one line.
    """
    from qsweep.figures import finite_size_collapse, groups_to_draw

    return finite_size_collapse.collapse(groups_to_draw.prepared(results))


@_register(rule="figures", needs=_ANY_RUN, shows_runs=True)
def losses(results: Results) -> Sheet:
    """Plot the population loss and the training loss against training time."""
    from qsweep.figures import curves_against_time, groups_to_draw

    return curves_against_time.losses(groups_to_draw.prepared(results))


@_register(rule="figures", needs=_ANY_RUN, shows_runs=True)
def final_spectrum(results: Results) -> Sheet:
    """Plot the eigenvalues of the trained student in order, beside those of the teacher."""
    from qsweep.figures import groups_to_draw, spectrum_figure

    return spectrum_figure.final_spectrum(groups_to_draw.prepared(results))


@_register(rule="figures", needs="overlap, mse or eigenvalues in `record`", shows_runs=True)
def trajectories(results: Results) -> Sheet:
    """Plot the quantities that the config's `record` names against training time."""
    from qsweep.figures import curves_against_time, groups_to_draw

    return curves_against_time.trajectories(groups_to_draw.prepared(results))


@_register(
    rule="figures",
    needs="four values of n or m, on a geometric grid or with a spectrum_exponent, at which no "
    "run recovers",
)
def scaling(results: Results) -> Sheet:
    """Plot the mean squared error against the sample size n and the student's width m.

    The axes are logarithmic, and show the theory's prediction and the fitted power laws.
    """
    from qsweep.figures import scaling_law_figure

    return scaling_law_figure.scaling(results)


@_register(
    rule="figures",
    needs="`hessian` in `record`, or a start at two sample sizes, with `max_steps: 0` or its "
    "overlap recorded",
)
def landscape(results: Results) -> Sheet:
    """Plot overlaps with the teacher before training, and the Hessian's lowest eigenvalue in time.

    The overlaps are those of the initial student and of the Hessian's lowest eigenvector. They are
    drawn against α = n/d, with the theory's prediction where there is one.
    """
    from qsweep.figures import landscape_figure

    return landscape_figure.landscape(results)


@_register(rule="paper_figures", needs=_PAPER_RUNS)
def figure_1(results: Results) -> Sheet:
    """Plot the paper's Figure 1: the phase diagram of recovery for the Gaussian teacher."""
    from qsweep.figures import paper_figures

    return paper_figures.gaussian_diagram(results)


@_register(rule="paper_figures", needs=_PAPER_RUNS)
def figure_b1(results: Results) -> Sheet:
    """Plot the paper's Figure B.1: the population loss against time, for teachers of width 4."""
    from qsweep.figures import paper_figures

    return paper_figures.loss_curves(results)


@_register(rule="paper_figures", needs=_PAPER_RUNS)
def figure_b2(results: Results) -> Sheet:
    """Plot the paper's Figure B.2: the share of runs that succeed, by two criteria of success."""
    from qsweep.figures import paper_figures

    return paper_figures.success_criteria(results)


@_register(rule="paper_figures", needs=_PAPER_RUNS)
def figure_b3(results: Results) -> Sheet:
    """Plot the paper's Figure B.3: each run's final losses at d = 4 and n = 7, in sorted order."""
    from qsweep.figures import paper_figures

    return paper_figures.sorted_losses(results)


@_register(rule="paper_figures", needs=_PAPER_RUNS)
def figure_b4(results: Results) -> Sheet:
    """Plot the paper's Figure B.4: the threshold, extrapolated from the convergence times."""
    from qsweep.figures import paper_figures

    return paper_figures.plain_extrapolation(results)


@_register(rule="paper_figures", needs=_PAPER_RUNS)
def figure_b5(results: Results) -> Sheet:
    """Plot the paper's Figure B.5: the phase diagram of recovery for the orthonormal teacher."""
    from qsweep.figures import paper_figures

    return paper_figures.orthonormal_diagram(results)


@_register(rule="paper_figures", needs=_PAPER_RUNS)
def figure_b6(results: Results) -> Sheet:
    """Plot the paper's Figure B.6: the phase portrait of the gradient flow with infinite data."""
    from qsweep.figures import paper_figures

    return paper_figures.phase_portrait()


@_register(rule="paper_figures", needs=_PAPER_RUNS)
def figure_b7(results: Results) -> Sheet:
    """Plot the paper's Figure B.7: eigenvalues and loss along the flow with infinite data."""
    from qsweep.figures import paper_figures

    return paper_figures.eigenvalues()


@_register(rule="paper_figures", needs=_PAPER_RUNS)
def threshold_against_d(results: Results) -> Sheet:
    """Plot our recovery thresholds and the paper's against the dimension d, at teacher width 1."""
    from qsweep.figures import paper_figures

    return paper_figures.compared_thresholds(results)


@_register(rule="extensive_figures", needs=_EXTENSIVE_RUNS)
def mse(results: Results) -> Sheet:
    """Plot the mean squared error against n/d² without label noise, for each weight decay.

    Lines show the theory's prediction for widths proportional to the dimension d.
    """
    from qsweep.figures import extensive_width_figures

    return extensive_width_figures.error_by_decay(results, noiseless=True)


@_register(rule="extensive_figures", needs=_EXTENSIVE_RUNS)
def double_descent(results: Results) -> Sheet:
    """Plot the mean squared error against n/d² with label noise, for each weight decay.

    Lines show the theory's prediction for widths proportional to the dimension d.
    """
    from qsweep.figures import extensive_width_figures

    return extensive_width_figures.error_by_decay(results, noiseless=False)


@_register(rule="extensive_figures", needs=_EXTENSIVE_RUNS)
def spectrum(results: Results) -> Sheet:
    """Plot a histogram of the trained student's eigenvalues, with their predicted density."""
    from qsweep.figures import extensive_width_figures

    return extensive_width_figures.eigenvalue_density(results)


@_register(rule="extensive_figures", needs=_EXTENSIVE_RUNS)
def width(results: Results) -> Sheet:
    """Plot the mean squared error against the student's width m/d, with the theory's prediction."""
    from qsweep.figures import extensive_width_figures

    return extensive_width_figures.error_against_width(results)


@_register(rule="extensive_figures", needs=_EXTENSIVE_RUNS)
def recovery_threshold(results: Results) -> Sheet:
    """Plot the n/d² at which half of the seeds recover against the teacher's width m*/d."""
    from qsweep.figures import extensive_width_figures

    return extensive_width_figures.threshold_against_teacher_width(results)


@_register(rule="extensive_figures", needs=_EXTENSIVE_RUNS)
def starts(results: Results) -> Sheet:
    """Plot the mean squared error against n/d², for each number of averaged random starts.

    With `starts: K`, the student is the mean of K students trained on the same data.
    """
    from qsweep.figures import extensive_width_figures

    return extensive_width_figures.error_by_starts(results)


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
    from qsweep.figures.legends import Source

    source = Source(results.folder.name, results.thresholds)
    return REGISTRY[name].make_sheet(results)._replace(source=source)
