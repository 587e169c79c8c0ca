"""Curves against training time: runs on a common time grid, and the flow with infinite data."""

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

# The number of times in the default common grid, enough for a curve to look smooth.
_POINTS = 150
# The population flow is integrated up to this many times its time scale, 1/(tr A* + weight decay).
# Later, its velocity is lost in rounding. The value is a heuristic: a higher one draws the curve
# further, and risks a solver that stalls.
_LONGEST = 1e7


class Spread(NamedTuple):
    """The quartiles over seeds of a quantity recorded during training, as a function of time.

    `low`, `median` and `high` are the three quartiles, each with a row for each of `times`.
    """

    times: Array
    low: Array
    median: Array
    high: Array


def interpolate_runs(
    samples: pd.DataFrame, column: str, times: Sequence[float] | None = None, beyond: bool = False
) -> tuple[Array, list[int], Array]:
    """Interpolate several runs' recordings onto one time grid; return the grid, seeds and values.

    The values have a row for each seed. Interpolation is linear in log time, and also in the
    logarithm of the value where that is positive. A run that has ended keeps its last value.

    Args:
        samples: The recordings of one group at one sample size, with the columns `seed` and `time`.
            Each run's rows are in order of time.
        column: The quantity to interpolate. Its entries may be numbers or arrays.
        times: The grid. The default is a logarithmic grid over all recorded times, since runs with
            different learning rates share no times.
        beyond: Whether to keep those `times` that come after the end of the last run.
    """
    recorded, values = samples["time"].to_numpy(float), np.array(samples[column].tolist())
    first = recorded[recorded > 0].min(initial=recorded.max())
    clock = (
        np.geomspace(first, recorded.max(), _POINTS)
        if first < recorded.max()
        else np.unique(recorded)
    )
    if times is not None:
        clock = np.array([t for t in times if beyond or t <= recorded.max()] or [0.0])
    offset = 1e-9 * first or 1.0  # added to all times, so that time 0 has a logarithm
    log_clock, log_recorded = np.log(clock + offset), np.log(recorded + offset)
    neighbours, fractions, runs = [], [], samples.groupby("seed").indices
    for run in runs.values():
        position = np.interp(log_clock, log_recorded[run], np.arange(len(run)))
        neighbours.append([run[position.astype(int)], run[np.ceil(position).astype(int)]])
        fractions.append(position % 1)
    before, after = values[np.swapaxes(neighbours, 0, 1)]
    fraction = np.expand_dims(fractions, tuple(range(2, before.ndim)))
    with np.errstate(all="ignore"):  # a power-law decay is straight on logarithmic axes
        geometric = before * (after / before) ** fraction
    rows = np.where((before > 0) & (after > 0), geometric, before + fraction * (after - before))
    return clock, list(runs), rows


def spread(samples: pd.DataFrame, column: str, times: Sequence[float] | None = None) -> Spread:
    """Return the quartiles over seeds of the recorded quantity `column`, as a function of time.

    `samples` holds the recordings of one group at one sample size. They are interpolated to
    `times`, or by default to a logarithmic grid.
    """
    clock, _, rows = interpolate_runs(samples, column, times)
    return Spread(clock, *np.quantile(rows, [0.25, 0.5, 0.75], axis=0))


def median_teacher(ensemble: Ensemble, runs: pd.DataFrame) -> Array:
    """Return the teacher's eigenvalues, largest first, each as its median over the runs' seeds."""
    runs = runs.drop_duplicates("seed")
    if ensemble.has_custom_teacher:
        return np.asarray(np.median(runs["teacher_spectrum"].tolist(), axis=0)).clip(0)
    teachers = (sampling.draw_teacher(ensemble, seed) for seed in runs["seed"].tolist())
    spectrum = np.median([np.linalg.eigvalsh(teacher)[::-1] for teacher in teachers], axis=0)
    return np.where(np.arange(ensemble.d) < ensemble.rank, spectrum, 0.0)


def population_flow(
    ensemble: Ensemble, training: Training, teacher: Array, times: Array
) -> dict[str, Array] | None:
    """Return the observables that gradient flow would have at `times` with infinite data.

    The keys are `eigenvalues`, `mse`, `overlap` and `population_loss`. `teacher` holds the
    teacher's d eigenvalues. From a student that is a multiple of I, with isotropic Gaussian inputs,
    only the student's eigenvalues move, by the paper's (A.49). Return None for settings that this
    does not describe. Values are NaN at times so late that rounding hides the flow.
    """
    engine = training.traits
    aligned = ensemble.init == "identity" and ensemble.width >= ensemble.d
    if not (ensemble.isotropic and aligned and engine.timed) or engine.adaptive:
        return None
    if not training.is_ordinary or training.weight_decay_times_n:
        return None
    sees_trace = ensemble.sensing == RANK_ONE

    def velocity(logarithms: Array) -> Array:
        error = teacher - np.exp(logarithms)
        return 2 * (sees_trace * error.sum() + 2 * error - training.weight_decay)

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
        "population_loss": squares + sees_trace * errors.sum(axis=1) ** 2 / 2,
    }
