"""Many runs' samples on one clock: their spread over seeds, and the population flow beside them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from qsweep._util.array_types import Array
from qsweep.engines.settings import Training
from qsweep.model import sampling
from qsweep.model.model_settings import Ensemble
from qsweep.model.sensing import RANK_ONE
from qsweep.theory.population import integrate

_POINTS = 150  # of a common clock
_LONGEST = 1e7  # of the flow's time scales. Later, its velocity is lost in rounding


class Spread(NamedTuple):
    """Quartiles over seeds, with a row for each time."""

    times: Array
    low: Array
    median: Array
    high: Array


def on_one_clock(
    samples: pd.DataFrame, column: str, times: Sequence[float] | None = None, beyond: bool = False
) -> tuple[Array, list[int], Array]:
    """The times, the seeds, and a row of values for each, from one cell's runs in order of time.

    A run that has ended keeps its last value. Runs that have their own rates share no times, so by
    default the clock is logarithmic. `times` are cut where all runs have ended, unless `beyond`.
    """
    own, values = samples["time"].to_numpy(float), np.array(samples[column].tolist())
    first = own[own > 0].min(initial=own.max())
    clock = np.geomspace(first, own.max(), _POINTS) if first < own.max() else np.unique(own)
    if times is not None:
        clock = np.array([t for t in times if beyond or t <= own.max()] or [0.0])
    early = 1e-9 * first or 1.0  # which stands in for time 0
    wanted, known = np.log(clock + early), np.log(own + early)
    ends, shares, runs = [], [], samples.groupby("seed").indices
    for run in runs.values():
        place = np.interp(wanted, known[run], np.arange(len(run)))
        ends.append([run[place.astype(int)], run[np.ceil(place).astype(int)]])
        shares.append(place % 1)
    before, after = values[np.swapaxes(ends, 0, 1)]
    share = np.expand_dims(shares, tuple(range(2, before.ndim)))
    with np.errstate(all="ignore"):  # decays are straight on logarithmic axes
        between = before * (after / before) ** share
    rows = np.where((before > 0) & (after > 0), between, before + share * (after - before))
    return clock, list(runs), rows


def spread(samples: pd.DataFrame, column: str, times: Sequence[float] | None = None) -> Spread:
    clock, _, rows = on_one_clock(samples, column, times)
    return Spread(clock, *np.quantile(rows, [0.25, 0.5, 0.75], axis=0))


def median_teacher(ensemble: Ensemble, runs: pd.DataFrame) -> Array:
    """The median over these runs' seeds of each of its eigenvalues, largest first."""
    runs = runs.drop_duplicates("seed")
    if ensemble.has_custom_teacher:
        return np.asarray(np.median(runs["teacher_spectrum"].tolist(), axis=0)).clip(0)
    teachers = (sampling.draw_teacher(ensemble, seed) for seed in runs["seed"].tolist())
    spectrum = np.median([np.linalg.eigvalsh(teacher)[::-1] for teacher in teachers], axis=0)
    return np.where(np.arange(ensemble.d) < ensemble.rank, spectrum, 0.0)


def population_flow(
    ensemble: Ensemble, training: Training, teacher: Array, times: Array
) -> dict[str, Array] | None:
    """What would be recorded with infinite data, for a teacher with this spectrum.

    From a multiple of I, and with isotropic Gaussian inputs, only the eigenvalues move (A.49).
    """
    engine = training.traits
    aligned = ensemble.init == "identity" and ensemble.width >= ensemble.d
    if not (ensemble.isotropic and aligned and engine.timed) or engine.adaptive:
        return None
    if not training.is_ordinary:
        return None
    pinned = ensemble.sensing == RANK_ONE

    def velocity(logarithms: Array) -> Array:
        error = teacher - np.exp(logarithms)
        return 2 * (pinned * error.sum() + 2 * error - training.weight_decay)

    start = np.full(len(teacher), np.log(ensemble.init_scale))
    clock, values = times / (1 - training.momentum), np.full((len(times), len(teacher)), np.nan)
    if (early := clock * (teacher.sum() + training.weight_decay) < _LONGEST).any():
        values[early] = np.exp(integrate(velocity, start, clock[early], rough=True))
    errors, sizes = values - teacher, np.linalg.norm(values, axis=1) * np.linalg.norm(teacher)
    squares = (errors**2).sum(axis=1)
    return {
        "eigenvalues": values,
        "mse": squares / len(teacher),
        "overlap": values @ teacher / np.where(sizes, sizes, np.inf),
        "population_loss": squares + pinned * errors.sum(axis=1) ** 2 / 2,
    }
