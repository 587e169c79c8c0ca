"""The runs that a panel of one group shows: the sound ones, at a few of its sample sizes."""

import functools
from collections.abc import Iterator

import pandas as pd
import pyarrow.compute as pc
from matplotlib.axes import Axes
from matplotlib.typing import ColorType

from qsweep.analysis.axes import coordinates, some
from qsweep.analysis.over_time import median_teacher
from qsweep.engines.recording import SCALARS
from qsweep.figures import marks, palette, panels, style, units
from qsweep.model.losses import Array
from qsweep.store.results import Results

MOST_GROUPS, _MOST_SIZES, _MOST_SEEDS = 12, 5, 100


class Chosen:
    def __init__(self, results: Results, key: str, title: str) -> None:
        self.results, self.title, self.subject = results, title, results.subjects[key]
        self._own, cells = pc.field("group") == key, results.cells
        self._cells = cells[(cells["group"] == key) & (cells["diverged"] != 1)].set_index("n")
        self.sizes = some(self._cells.index, _MOST_SIZES)

    @functools.cached_property
    def ends(self) -> pd.DataFrame:
        """Each run's last sample, named as in `trajectories`."""
        names = {"final_time": "time", "final_spectrum": "eigenvalues"}
        sound = self._own & (pc.field("outcome") != "diverged") & pc.field("n").isin(self.sizes)
        runs = self.results.read("runs", ["n", "seed", "teacher_spectrum", *SCALARS, *names], sound)
        return runs.groupby("n").head(_MOST_SEEDS).rename(columns=names)

    def along(self, table: str, columns: list[str]) -> pd.DataFrame:
        """Their rows of `curves` or `trajectories`."""
        keys = self.ends[["n", "seed"]]
        where = pc.field("n").isin(self.sizes) & pc.field("seed").isin(keys["seed"].unique())
        return self.results.read(table, [*keys, "time", *columns], self._own & where).merge(keys)

    @functools.cached_property
    def teacher(self) -> Array:
        return median_teacher(self.subject.ensemble, self.ends)

    def series(self) -> Iterator[tuple[int, ColorType]]:
        return zip(self.sizes, palette.ordered(len(self.sizes)), strict=True)

    def band_key(self) -> list[style.Key]:
        """The entry for the band over seeds, if there are several."""
        return [style.key(**marks.SPREAD)] * int(self.ends["n"].duplicated().any())

    def label(self, n: int) -> str:
        cell = self._cells.loc[n]
        left_out = f" ({cell['diverged'] * cell['runs']:.0f} diverged)"
        return f"{cell['alpha']:.3g}" + left_out * bool(cell["diverged"] > 0)

    def legend(self, axes: Axes) -> None:
        handles = [style.key(self.label(n), color=colour) for n, colour in self.series()]
        panels.beside(axes, handles, f"${units.symbol(self.results.thresholds)}$")


def groups(results: Results, moving: bool = False) -> tuple[list[Chosen], str]:
    """Those with a sound run that is `moving` or not, and a remark if that is too many to show."""
    cells, thresholds = results.cells, results.thresholds
    sound = (cells["diverged"] != 1) & cells["loss_median"].notna()
    sound &= (cells["median_time"] != 0) | (not moving)
    able = thresholds[thresholds["group"].isin(cells.loc[sound, "group"])]
    labels = coordinates(thresholds)
    shown = able.iloc[some(range(len(able)), MOST_GROUPS)]["group"]
    found = [Chosen(results, key, panels.title(labels.loc[k].items())) for k, key in shown.items()]
    remark = f"{len(shown)} of {len(able)} groups; qsweep.plot draws any"
    return found, remark * (len(shown) < len(able))
