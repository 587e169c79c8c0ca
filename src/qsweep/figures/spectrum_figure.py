"""The figure of the trained student's eigenvalues, beside those of the teacher."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from qsweep.figures import run_selection, style
from qsweep.figures.page_layout import Sheet
from qsweep.figures.run_selection import GroupRuns
from qsweep.store.result_tables import Results


def _draw(axes: Axes, panel: GroupRuns) -> list[style.Key]:
    """Plot one group's final eigenvalues against their rank, and return the legend entries.

    Each sample size gets the median over seeds, with a band between the quartiles. The teacher's
    eigenvalues are drawn for comparison.
    """
    ensemble, training = panel.spec.ensemble, panel.spec.training
    rank_is_bounded = training is not None and training.traits.has_weights
    units = ensemble.width * ensemble.starts if rank_is_bounded else ensemble.d
    rank = max(units, int(np.count_nonzero(panel.teacher)))
    teacher = panel.teacher[: rank + 1]  # later eigenvalues are 0 in student and teacher alike
    ranks, marker = np.arange(1, len(teacher) + 1), "o" * (len(teacher) <= 40)
    for n, colour in panel.series():
        spectra = np.stack(
            list(panel.final_samples.loc[panel.final_samples["n"] == n, "eigenvalues"])
        )
        low, median, high = np.quantile(spectra[:, : len(ranks)], [0.25, 0.5, 0.75], axis=0)
        axes.plot(ranks, median, color=colour, lw=1, marker=marker, ms=2.5)
        axes.fill_between(ranks, low, high, color=colour, alpha=0.18, lw=0)
    look: style.Look = (
        {"marker": "o", "mfc": "none", "mew": 0.7, "ls": "none"} if marker else {"ls": "--"}
    )
    handles = axes.plot(ranks, teacher, color=style.INK, ms=5.5, label="the teacher's", **look)
    if ensemble.spectrum_exponent:
        axes.set(xscale="log", yscale="log")
        axes.set_ylim(teacher[teacher > 0][-1] / 30, 1.5 * axes.dataLim.ymax)
    elif teacher[-1] == 0:
        # The student's eigenvalues beyond the teacher's rank are its error. They are small, so the
        # scale is logarithmic, and linear only next to 0.
        linear_range = 10 ** np.floor(np.log10(teacher[0] / 100))
        axes.set_yscale("symlog", linthresh=linear_range)
        axes.set_ylim(-0.2 * linear_range, 1.5 * axes.dataLim.ymax)
    axes.set(xlabel="place in order, largest first", ylabel="eigenvalue of the final $A$")
    if axes.get_xscale() == "linear":
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    panel.legend(axes)
    label = f"the student's: {panel.summarised('median over seeds')}"
    median = style.key(label, lw=1, marker=marker, ms=2.5)
    return [median, *panel.band_key(), *handles]


def final_spectrum(results: Results) -> Sheet:
    """Return the figure of the trained student's and the teacher's eigenvalues, for each group."""
    groups, remark = run_selection.groups(results)
    return Sheet.of(groups, _draw, width=4.4, remark=remark)
