"""The choice of the runs to show in figures that have one panel for each group.

A group is the set of runs that share every setting but the sample size and the seed. Its panel
shows the runs that did not diverge, at a few sample sizes and for a limited number of seeds.
"""

import functools
from collections.abc import Collection, Iterator

import pandas as pd
import pyarrow.compute as pc
from matplotlib.axes import Axes
from matplotlib.typing import ColorType

from qsweep._util.array_types import Array
from qsweep.analysis.summary_table import takes_no_step
from qsweep.analysis.time_curves import median_teacher
from qsweep.analysis.varied_settings import coordinates, some
from qsweep.engines.recording_settings import SCALARS
from qsweep.figures import palette, panel_grouping, sample_size_units, style, threshold_marks
from qsweep.store.result_tables import Results

# The most groups in a figure, sample sizes in a panel, and seeds at a sample size. These are
# heuristics: higher limits crowd the figure, and take longer to read and to draw.
MOST_GROUPS, _MOST_SIZES, _MOST_SEEDS = 12, 5, 100


def _showable(results: Results) -> pd.Series:
    """Return a mask of the cells that have a run to show: one that was named or did not diverge."""
    cells = results.cells
    return ((cells["diverged"] != 1) & cells["loss_median"].notna()) | bool(results._seeds)


class GroupRuns:
    """The runs of one group that a panel shows, with access to their results and labels.

    These are runs that did not diverge, at a few sample sizes spread over the group's range.

    Attributes:
        results: The results of the whole study.
        title: The panel's title.
        spec: The group's run spec: its model and training settings.
        recording: What the group's runs record during training.
        clock: The label of the time axis, which counts iterations for some engines.
        sizes: The sample sizes n that are shown.
    """

    def __init__(self, results: Results, key: str, title: str, recorded: bool = False) -> None:
        """Choose the sample sizes to show for the group whose hash is `key`.

        If `recorded`, only the runs that made the group's recording during training are shown.
        """
        self.results, self.title, self.spec = results, title, results.specs[key]
        self._in_group, cells = pc.field("group") == key, results.cells
        self._cells = cells[(cells["group"] == key) & _showable(results)].set_index("n")
        self._group, self._recorded = results.study.by_key[key], recorded
        self.recording = self._group.recording
        self.clock = "time, $t$" if self._group.training.traits.timed else "iterations"
        sizes = self._cells.index.tolist()
        sizes = self._undiverged_runs([], sizes)["n"] if recorded else sizes
        self.sizes = some(sizes, len(results._sizes) or _MOST_SIZES)
        if len(results._seeds) == 1:
            self.title += f", {panel_grouping.title([('seed', results._seeds[0])])}"

    def _undiverged_runs(self, columns: list[str], sizes: list[int] | None = None) -> pd.DataFrame:
        """Read `n`, `seed` and `columns` for the group's runs that did not diverge.

        `sizes`, if given, limits the sample sizes. If the panel shows recorded runs only, runs
        without a recording are left out. Seeds that the user named are kept even if they diverged.
        """
        seeds, outcome = self.results._seeds, pc.field("outcome")
        chosen = (
            pc.field("seed").isin(seeds) & outcome.is_valid() if seeds else outcome != "diverged"
        )
        where = self._in_group & chosen
        where = where & pc.field("n").isin(sizes) if sizes else where
        runs = self.results.read("runs", ["n", "seed", *columns], where)
        return runs[self._group.records(runs["seed"], runs["n"])] if self._recorded else runs

    @functools.cached_property
    def final_samples(self) -> pd.DataFrame:
        """Each shown run's final state and outcome, with columns named as in `trajectories`."""
        names = {"final_time": "time", "final_spectrum": "eigenvalues"}
        runs = self._undiverged_runs(["outcome", "teacher_spectrum", *SCALARS, *names], self.sizes)
        return runs.groupby("n").head(_MOST_SEEDS).rename(columns=names)

    def history(self, table: str, columns: list[str]) -> pd.DataFrame:
        """Return the shown runs' values of `columns` over time, with `n`, `seed` and `time`.

        `table` names the table to read, "curves" or "trajectories".
        """
        keys = self.final_samples[["n", "seed"]]
        where = pc.field("n").isin(self.sizes) & pc.field("seed").isin(keys["seed"].unique())
        return self.results.read(table, [*keys, "time", *columns], self._in_group & where).merge(
            keys
        )

    @functools.cached_property
    def teacher(self) -> Array:
        """The teacher's eigenvalues, largest first, each as the median over the shown seeds."""
        return median_teacher(self.spec.ensemble, self.final_samples)

    def series(self) -> Iterator[tuple[int, ColorType]]:
        """Return an iterator over the shown sample sizes n, each paired with its colour."""
        return zip(self.sizes, palette.ordered(len(self.sizes)), strict=True)

    def band_key(self) -> list[style.Key]:
        """Return the legend entry for the quartile band over seeds, or none with only one seed."""
        return [style.key(**threshold_marks.SPREAD)] * int(
            self.final_samples["n"].duplicated().any()
        )

    def summarised(self, words: str) -> str:
        """Return the `words` for how seeds are summarised, or others if only one seed is shown."""
        return words if self.band_key() else "one run"

    def label(self, n: int) -> str:
        """Return the legend text for sample size `n`: its ratio, and how many runs diverged.

        The ratio is n/d or n/d², and the count is given only if some run diverged.
        """
        cell = self._cells.loc[n]
        left_out = f" ({cell['diverged'] * cell['runs']:.0f} diverged)"
        return f"{cell['alpha']:.3g}" + left_out * bool(
            cell["diverged"] > 0 and not self.results._seeds
        )

    def title_at(self, n: int) -> str:
        """Return the group's title with the sample size `n` added, for a panel of that size."""
        size = sample_size_units.size_column(self.results.thresholds), self.label(n)
        return f"{self.title}, {panel_grouping.title([size])}"

    def legend(self, axes: Axes) -> None:
        """Put a legend beside the axes that gives the colour of each shown sample size."""
        handles = [style.key(self.label(n), color=colour) for n, colour in self.series()]
        panel_grouping.legend_beside(
            axes, handles, f"${sample_size_units.symbol(self.results.thresholds)}$"
        )


def groups(
    results: Results, moving: bool = False, recording: Collection[str] | None = None
) -> tuple[list[GroupRuns], str]:
    """Return the groups that get a panel each, and a remark for the legend if some are left out.

    A group needs a run that did not diverge. Of more than `MOST_GROUPS` such groups, an evenly
    spread selection is returned, and the remark says so. Otherwise the remark is empty.

    Args:
        results: The study's results.
        moving: Whether to leave out groups that take no step, or that start at the teacher.
        recording: If given, only groups that record at least one of these quantities are kept.
    """
    cells, thresholds = results.cells, results.thresholds
    usable = _showable(results) & ((cells["median_time"] != 0) | (not moving))
    eligible = thresholds[thresholds["group"].isin(cells.loc[usable, "group"])]
    eligible = eligible[~takes_no_step(eligible)] if moving else eligible
    if recording is not None:
        recorded_names = (results.study.by_key[key].recording.names for key in eligible["group"])
        eligible = eligible.loc[[not set(recording).isdisjoint(names) for names in recorded_names]]
    labels, recorded = coordinates(thresholds), recording is not None
    shown = eligible.iloc[some(range(len(eligible)), MOST_GROUPS)]["group"]
    selected = [
        GroupRuns(results, key, panel_grouping.title(labels.loc[k].items()), recorded)
        for k, key in shown.items()
    ]
    remark = f"{len(shown)} of {len(eligible)} groups; qsweep.plot draws any"
    return [group for group in selected if group.sizes], remark * (len(shown) < len(eligible))
