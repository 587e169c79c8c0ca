"""The runs that a panel of one group shows: the sound ones, at a few of its sample sizes."""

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
from qsweep.engines.recording import SCALARS
from qsweep.figures import palette, panel_grouping, sample_size_units, style, threshold_marks
from qsweep.store.results import Results

MOST_GROUPS, _MOST_SIZES, _MOST_SEEDS = 12, 5, 100


class Chosen:
    def __init__(self, results: Results, key: str, title: str, recorded: bool = False) -> None:
        """If `recorded`, it shows only runs that have the group's recording."""
        self.results, self.title, self.spec = results, title, results.specs[key]
        self._own, cells = pc.field("group") == key, results.cells
        self._cells = cells[(cells["group"] == key) & (cells["diverged"] != 1)].set_index("n")
        self._group, self._recorded = results.study.by_key[key], recorded
        self.recording = self._group.recording
        self.clock = "time, $t$" if self._group.training.traits.timed else "iterations"
        self.sizes = some(self._sound([])["n"] if recorded else self._cells.index, _MOST_SIZES)

    def _sound(self, columns: list[str], sizes: list[int] | None = None) -> pd.DataFrame:
        where = self._own & (pc.field("outcome") != "diverged")
        where = where & pc.field("n").isin(sizes) if sizes else where
        runs = self.results.read("runs", ["n", "seed", *columns], where)
        return runs[self._group.records(runs["seed"], runs["n"])] if self._recorded else runs

    @functools.cached_property
    def ends(self) -> pd.DataFrame:
        """Each run's last sample, named as in `trajectories`."""
        names = {"final_time": "time", "final_spectrum": "eigenvalues"}
        runs = self._sound(["outcome", "teacher_spectrum", *SCALARS, *names], self.sizes)
        return runs.groupby("n").head(_MOST_SEEDS).rename(columns=names)

    def along(self, table: str, columns: list[str]) -> pd.DataFrame:
        """Their rows of `curves` or `trajectories`."""
        keys = self.ends[["n", "seed"]]
        where = pc.field("n").isin(self.sizes) & pc.field("seed").isin(keys["seed"].unique())
        return self.results.read(table, [*keys, "time", *columns], self._own & where).merge(keys)

    @functools.cached_property
    def teacher(self) -> Array:
        return median_teacher(self.spec.ensemble, self.ends)

    def series(self) -> Iterator[tuple[int, ColorType]]:
        return zip(self.sizes, palette.ordered(len(self.sizes)), strict=True)

    def band_key(self) -> list[style.Key]:
        """The entry for the band over seeds, if there are several."""
        return [style.key(**threshold_marks.SPREAD)] * int(self.ends["n"].duplicated().any())

    def label(self, n: int) -> str:
        cell = self._cells.loc[n]
        left_out = f" ({cell['diverged'] * cell['runs']:.0f} diverged)"
        return f"{cell['alpha']:.3g}" + left_out * bool(cell["diverged"] > 0)

    def title_at(self, n: int) -> str:
        size = sample_size_units.size(self.results.thresholds), self.label(n)
        return f"{self.title}, {panel_grouping.title([size])}"

    def legend(self, axes: Axes) -> None:
        handles = [style.key(self.label(n), color=colour) for n, colour in self.series()]
        panel_grouping.beside(
            axes, handles, f"${sample_size_units.symbol(self.results.thresholds)}$"
        )


def groups(
    results: Results, moving: bool = False, recording: Collection[str] | None = None
) -> tuple[list[Chosen], str]:
    """Those with a sound run that is `moving` or not, and a remark if that is too many to show.

    With `recording`, only those that record any of these.
    """
    cells, thresholds = results.cells, results.thresholds
    sound = (cells["diverged"] != 1) & cells["loss_median"].notna()
    sound &= (cells["median_time"] != 0) | (not moving)
    able = thresholds[thresholds["group"].isin(cells.loc[sound, "group"])]
    able = able[~takes_no_step(able)] if moving else able
    if recording is not None:
        held = (results.study.by_key[key].recording.names for key in able["group"])
        able = able.loc[[not set(recording).isdisjoint(names) for names in held]]
    labels, recorded = coordinates(thresholds), recording is not None
    shown = able.iloc[some(range(len(able)), MOST_GROUPS)]["group"]
    found = [
        Chosen(results, key, panel_grouping.title(labels.loc[k].items()), recorded)
        for k, key in shown.items()
    ]
    remark = f"{len(shown)} of {len(able)} groups; qsweep.plot draws any"
    return [group for group in found if group.sizes], remark * (len(shown) < len(able))
