"""Every figure of a study, by the name of its file."""

from collections.abc import Callable

import pandas as pd

from qsweep.analysis.summary_table import takes_no_step
from qsweep.figures import (
    alpha_figures,
    collapse_figure,
    landscape_figure,
    limit_figure,
    panel_grouping,
    phase_diagram_figure,
    recovery_figure,
    sample_size_units,
    scaling_figure,
    spectrum_figure,
    time_figures,
)
from qsweep.figures.page_layout import Sheet
from qsweep.figures.panel_grouping import Panel
from qsweep.store.results import Results


def _trained(results: Results) -> pd.DataFrame:
    return results.thresholds[results.thresholds["group"].isin(results.cells["group"])]


def _stopping(groups: pd.DataFrame) -> pd.DataFrame:
    """The groups that stop when they recover, or all if none do."""
    able = groups["threshold"] > 0
    return groups[able] if able.any() else groups


def _recovering(results: Results) -> list[Panel]:
    dealt = panel_grouping.deal(_stopping(_trained(results)))
    return [panel for panel in dealt if panel.recovers(results.cells).any()]


_USUAL: dict[str, Callable[[Results], Sheet]] = {
    "phase_diagram": lambda r: phase_diagram_figure.phase_diagram(
        _stopping(r.thresholds), r.cells, recovery_figure.with_certified(r)
    ),
    "extrapolation": lambda r: alpha_figures.extrapolation(_recovering(r), r.cells),
    "recovery": lambda r: recovery_figure.recovery(_recovering(r), r.cells),
    "final_loss": lambda r: alpha_figures.final_loss(panel_grouping.deal(_trained(r)), r.cells),
    "collapse": collapse_figure.collapse,
    "losses": time_figures.losses,
    "trajectories": time_figures.trajectories,
    "final_spectrum": spectrum_figure.final_spectrum,
}


def _stepping(results: Results) -> Results:
    """Without the groups that only score their start, unless all do."""
    groups, cells = results.thresholds, results.cells
    own = groups[~takes_no_step(groups)]
    return results.view(own, cells[cells["group"].isin(own["group"])]) if len(own) else results


def _in_own_units(results: Results) -> Results:
    if results.study.in_d2(set(results.cells["group"])):
        return results.view(*sample_size_units.to_d2(results.thresholds, results.cells))
    return results


def sheet(name: str, results: Results) -> Sheet:
    """It has no drawings if there is nothing to show."""
    if name in _USUAL:
        return _USUAL[name](_in_own_units(_stepping(results)))
    if name == "scaling":
        return scaling_figure.scaling(results)
    if name == "landscape":
        return landscape_figure.landscape(results)
    return limit_figure.limit(results)
