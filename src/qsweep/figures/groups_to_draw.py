"""The choice of groups and of units that a study's standard figures share.

A group is the set of runs that share every setting but the sample size n and the seed. The entries
of `figure_registry` call these functions before they call a drawing module.
"""

import pandas as pd

from qsweep.analysis.summary_table import can_recover, takes_no_step
from qsweep.figures import panel_grouping, sample_size_units
from qsweep.figures.panel_grouping import Panel
from qsweep.store.result_tables import Results


def _trained_groups(results: Results) -> pd.DataFrame:
    """Return the rows of the `thresholds` table for the groups that have training runs."""
    return results.thresholds[results.thresholds["group"].isin(results.cells["group"])]


def stopping_groups(groups: pd.DataFrame) -> pd.DataFrame:
    """Return the groups whose runs can count as recovered, or all groups if there are none.

    `groups` holds rows of the `thresholds` table.
    """
    stops = can_recover(groups)
    return groups[stops] if stops.any() else groups


def trained_panels(results: Results) -> list[Panel]:
    """Return panels that together show every group that has training runs."""
    return panel_grouping.split_into_panels(_trained_groups(results))


def recovering_panels(results: Results) -> list[Panel]:
    """Arrange the trained groups in panels, and return the panels in which some run recovers."""
    panels = panel_grouping.split_into_panels(stopping_groups(_trained_groups(results)))
    return [panel for panel in panels if panel.recovers(results.cells).any()]


def _without_stepless_groups(results: Results) -> Results:
    """Return the results without the groups that take no training step, unless no group takes one.

    Such groups have `max_steps: 0`, and only measure the initial student.
    """
    groups, cells = results.thresholds, results.cells
    kept = groups[~takes_no_step(groups)]
    return results.view(kept, cells[cells["group"].isin(kept["group"])]) if len(kept) else results


def _in_config_units(results: Results) -> Results:
    """Return the results with sample sizes in n/d² if the config gave them so, else unchanged."""
    if results.study.in_d2(set(results.cells["group"])):
        return results.view(*sample_size_units.to_d2(results.thresholds, results.cells))
    return results


def prepared(results: Results) -> Results:
    """Return the view of a study's results that most standard figures draw.

    Groups that take no training step are left out, unless no group takes one. Sample sizes are in
    the unit that the config used, n/d or n/d².
    """
    return _in_config_units(_without_stepless_groups(results))
