"""Every figure of a study, by the name of its file."""

from collections.abc import Callable

import pandas as pd

from qsweep.analysis.brief import takes_no_step
from qsweep.figures import (
    against_alpha,
    against_time,
    collapse,
    landscape,
    limit,
    panels,
    phase,
    scaling,
    shares,
    spectra,
    units,
)
from qsweep.figures.names import PAPER_FIGURES
from qsweep.figures.panels import Panel
from qsweep.figures.sheets import Sheet
from qsweep.lookup import load
from qsweep.store.results import Results


def _trained(results: Results) -> pd.DataFrame:
    return results.thresholds[results.thresholds["group"].isin(results.cells["group"])]


def _stopping(groups: pd.DataFrame) -> pd.DataFrame:
    """The groups that stop when they recover, or all if none do."""
    able = groups["threshold"] > 0
    return groups[able] if able.any() else groups


def _recovering(results: Results) -> list[Panel]:
    dealt = panels.deal(_stopping(_trained(results)))
    return [panel for panel in dealt if panel.recovers(results.cells).any()]


_USUAL: dict[str, Callable[[Results], Sheet]] = {
    "phase_diagram": lambda r: phase.phase_diagram(
        _stopping(r.thresholds), r.cells, shares.with_certified(r)
    ),
    "extrapolation": lambda r: against_alpha.extrapolation(_recovering(r), r.cells),
    "recovery": lambda r: shares.recovery(_recovering(r), r.cells),
    "final_loss": lambda r: against_alpha.final_loss(panels.deal(_trained(r)), r.cells),
    "collapse": collapse.collapse,
    "losses": against_time.losses,
    "trajectories": against_time.trajectories,
    "final_spectrum": spectra.final_spectrum,
}


def _stepping(results: Results) -> Results:
    """Without the groups that only score their start, unless all do."""
    groups, cells = results.thresholds, results.cells
    own = groups[~takes_no_step(groups)]
    return results.view(own, cells[cells["group"].isin(own["group"])]) if len(own) else results


def _in_own_units(results: Results) -> Results:
    if results.study.in_d2(set(results.cells["group"])):
        return results.view(*units.to_d2(results.thresholds, results.cells))
    return results


def sheet(name: str, results: Results) -> Sheet:
    """It has no drawings if there is nothing to show."""
    if name in _USUAL:
        return _USUAL[name](_in_own_units(_stepping(results)))
    if name == "scaling":
        return scaling.scaling(results)
    if name == "landscape":
        return landscape.landscape(results)
    if name == "limit":
        return limit.limit(results)
    module = "paper" if name in PAPER_FIGURES else "extensive"
    return load(f"qsweep.figures.{module}:sheet")(name, results)
