"""Seeded random draws of the teacher, the inputs, the label noise and the initial weights.

Each of these has its own random stream, keyed by (seed, d, m*) alone. Data sets are nested: the set
of n samples is the first n rows of its stream. So a run does not depend on the grid, the engine or
the job that it is part of.
"""

import functools
from collections.abc import Callable

import numpy as np
from numpy.random import Generator, SeedSequence

from qsweep._util.array_types import Array
from qsweep._util.errors import QsweepError
from qsweep.model import complex_field, plugin_draws, plugin_samples
from qsweep.model.complex_field import COMPLEX
from qsweep.model.model_settings import Ensemble
from qsweep.model.sensing import RANK_ONE, Sensing, lower_triangle
from qsweep.plugins.plugin_registry import PluginUse

# The numbers of the random streams. Changing one changes every result that draws from it.
_TEACHER, _INPUTS, _WEIGHTS, _NOISE, _BATCHES, _HELD_OUT, _METHOD = range(7)
# The most samples on which the population loss is estimated, where it has no closed form.
HELD_OUT = 4096
# A spectral start raises each eigenvalue to at least this share of the largest, since a hidden unit
# that starts at zero can never grow. The value is a heuristic.
_EIGENVALUE_FLOOR = 1e-3
# The floor on the transformed labels 1 − ȳ/y of `optimal-spectral`, which diverge as y → 0. It is a
# heuristic: a lower floor is closer to the optimal transform, and lets single samples weigh more.
_PREPROCESSING_FLOOR = -50
# Draws of up to this many numbers, and teachers of up to this many entries, are cached.
_CACHED_SIZE = 4096


def _keyed(seed: int, *key: int) -> Generator:
    """Return a new random generator for a seed, with an independent stream for each `key`."""
    return Generator(np.random.PCG64(SeedSequence(seed, spawn_key=key)))


def _stream(ensemble: Ensemble, seed: int, stream: int, part: int = 0) -> Generator:
    """Return a new generator for one numbered stream of a seed, or for one `part` of it."""
    return _keyed(seed, ensemble.d, ensemble.m_star, stream, *([part] if part else []))


def batch_stream(ensemble: Ensemble, seed: int, part: int) -> Generator:
    """Return the generator for one numbered `part` of an optimiser's sequence of batches.

    Each part is independent, so it can be drawn without drawing the earlier ones.
    """
    return _stream(ensemble, seed, _BATCHES, part)


def solver_stream(ensemble: Ensemble, seed: int, part: int = 0) -> Generator:
    """Return the generator for a solver's own random draws. Each `part` is independent."""
    return _stream(ensemble, seed, _METHOD, part)


def rate_stream(ensemble: Ensemble, seed: int) -> Generator:
    """Return the generator of the samples on which the learning rate of online steps is chosen."""
    return _stream(ensemble, seed, _HELD_OUT, part=1)


def start_stream(ensemble: Ensemble, seed: int, start: int) -> Generator:
    """Return the generator of the initial weights, for the start with the number `start`."""
    return _stream(ensemble, seed, _WEIGHTS, start)


def teacher_eigenvalues(ensemble: Ensemble) -> Array | None:
    """Return the non-zero eigenvalues of the teacher before scaling, or None if they are random."""
    if ensemble.spectrum is not None:
        return np.array(ensemble.spectrum)
    if ensemble.spectrum_exponent is not None:
        power_law = np.arange(1.0, ensemble.rank + 1) ** -ensemble.spectrum_exponent
        return (
            power_law
            / power_law.sum()
            * (ensemble.d if ensemble.teacher == "gaussian" else ensemble.rank)
        )
    return np.ones(ensemble.rank) if ensemble.teacher == "orthonormal" else None


@functools.lru_cache(maxsize=4)
def _first_normals(d: int, m_star: int, seed: int, stream: int) -> Array:
    """Return the first _CACHED_SIZE standard normal numbers of a stream, from a cache."""
    return _keyed(seed, d, m_star, stream).standard_normal(_CACHED_SIZE)


def _normals(ensemble: Ensemble, seed: int, stream: int, shape: tuple[int, int]) -> Array:
    """Return the first standard normal numbers of a seed's stream, as a new array of this shape.

    Small draws come from a cache, since a seed's runs are consecutive, and creating a generator is
    much of the cost of a small run.
    """
    if (count := shape[0] * shape[1]) > _CACHED_SIZE:
        return _stream(ensemble, seed, stream).standard_normal(shape)
    return _first_normals(ensemble.d, ensemble.m_star, seed, stream)[:count].reshape(shape).copy()


def _in_field(ensemble: Ensemble, normals: Array) -> Array:
    """Return rows of standard normals in the ensemble's field: as they are, or as CN(0, 1)."""
    return complex_field.complex_rows(normals / 2**0.5) if ensemble.field == COMPLEX else normals


def _units(ensemble: Ensemble, rng: Generator, count: int) -> Array:
    """Draw `count` standard normal hidden units as rows, real or complex."""
    columns = ensemble.d * (1 + (ensemble.field == COMPLEX))
    return _in_field(ensemble, rng.standard_normal((count, columns)))


def draw_teacher(ensemble: Ensemble, seed: int) -> Array:
    """Return a seed's scaled d × d teacher A*: built-in, from a plugin or from a `teacher_file`."""
    if ensemble.teacher_file:
        stack = ensemble.teacher_file.values
        return _scaled(ensemble, stack[seed % len(stack)])
    if isinstance(use := ensemble.teacher, PluginUse):
        stream = functools.partial(_stream, ensemble, seed, _TEACHER)
        return _scaled(ensemble, plugin_samples.teacher(use, stream, ensemble.d, ensemble.m_star))
    small = ensemble.d**2 <= _CACHED_SIZE
    return _cached_teacher(ensemble, seed).copy() if small else _teacher(ensemble, seed)


def _teacher(ensemble: Ensemble, seed: int) -> Array:
    """Draw and scale a built-in teacher: a Wishart matrix, or a set spectrum in a random basis."""
    units = _units(ensemble, _stream(ensemble, seed, _TEACHER), ensemble.m_star)
    eigenvalues = teacher_eigenvalues(ensemble)
    if eigenvalues is None:
        teacher = units.conj().T @ units / ensemble.m_star
    elif len(eigenvalues) == ensemble.d and np.ptp(eigenvalues) == 0:
        teacher = np.diag(eigenvalues).astype(units.dtype)  # exactly a multiple of I, in any basis
    else:
        factor = np.linalg.qr(units[: ensemble.rank].conj().T)[0] * np.sqrt(eigenvalues)
        teacher = factor @ factor.conj().T
    return _scaled(ensemble, teacher)


def _scaled(ensemble: Ensemble, teacher: Array) -> Array:
    """Return a teacher normalised as `teacher_norm` says, and multiplied by `teacher_scale`."""
    if ensemble.teacher_norm == "frobenius" and teacher.any():
        teacher = teacher * np.sqrt(ensemble.d / np.vdot(teacher, teacher).real)
    return ensemble.teacher_scale * teacher


_cached_teacher = functools.lru_cache(maxsize=1)(_teacher)


def variances(ensemble: Ensemble) -> Array:
    """Return the d input variances: proportional to i^−covariance_exponent, with mean 1."""
    power_law = np.arange(1.0, ensemble.d + 1) ** -ensemble.covariance_exponent
    return power_law / power_law.mean()


def isotropic_inputs(ensemble: Ensemble, inputs: Array) -> Array:
    """Turn rows of standard normals into samples of the ensemble's distribution, with covariance I.

    With goe sensing, a row is the lower triangle of a matrix, and `inputs` is changed in place.
    """
    inputs = _in_field(ensemble, inputs)
    if ensemble.operator.dense:
        inputs[:, np.equal(*lower_triangle(ensemble.d))] *= np.sqrt(2)
    if ensemble.inputs == "rademacher":
        return np.copysign(1.0, inputs)
    if ensemble.inputs == "sphere":
        return inputs * (np.sqrt(ensemble.d) / np.linalg.norm(inputs, axis=1, keepdims=True))
    return inputs


def sampler(ensemble: Ensemble) -> PluginUse | None:
    """Return the inputs plugin or sensing plugin that draws the samples, or else None."""
    sources = (ensemble.inputs, ensemble.sensing)
    return next((use for use in sources if isinstance(use, PluginUse)), None)


def _drawn_count(ensemble: Ensemble, n: int) -> int:
    """Return how many samples to ask of a plugin, for a run that trains on n of them.

    That is n if the population loss has a closed form. Otherwise n is rounded up to HELD_OUT·4^k,
    and HELD_OUT held-out samples follow. All n with the same k then have nested data and the same
    held-out samples, however the plugin uses its generator.
    """
    if not ensemble.estimated_on():
        return n
    capacity = HELD_OUT
    while capacity < n:
        capacity *= 4
    return capacity + HELD_OUT


def draw_plugin_samples(ensemble: Ensemble, seed: int, n: int) -> tuple[Array, Array]:
    """Return the n training samples that a plugin draws, and the held-out samples, if any."""
    use, stream = sampler(ensemble), functools.partial(_stream, ensemble, seed, _INPUTS)
    assert use is not None
    rows = _with_variances(
        ensemble, plugin_samples.samples(use, stream, _drawn_count(ensemble, n), ensemble.d)
    )
    return rows[:n].copy(), rows[max(n, len(rows) - HELD_OUT) :].copy()


def fresh_sampler(ensemble: Ensemble, seed: int, n: int) -> Callable[[Generator, int], Array]:
    """Return a function that draws new samples from the distribution of a seed's n samples.

    The function takes a generator and a count. The caller must apply any input covariance.
    """
    if use := sampler(ensemble):
        stream, count = _stream(ensemble, seed, _INPUTS), _drawn_count(ensemble, n)
        return plugin_draws.more_samples(use, stream, count, ensemble.d)
    return lambda rng, count: isotropic_inputs(
        ensemble, rng.standard_normal((count, ensemble.columns))
    )


def _with_variances(ensemble: Ensemble, inputs: Array) -> Array:
    """Scale the inputs' columns in place to the variances of `covariance_exponent`; return them."""
    if ensemble.covariance_exponent:
        inputs *= np.sqrt(variances(ensemble))
    return inputs


def _shuffled_rows(ensemble: Ensemble, seed: int, chosen: slice) -> Array:
    """Return the slice `chosen` of the `inputs_file`'s rows, in this seed's shuffled order."""
    assert ensemble.inputs_file is not None
    rows = ensemble.inputs_file.values
    return rows[_stream(ensemble, seed, _INPUTS).permutation(len(rows))[chosen]]


def draw_inputs(ensemble: Ensemble, seed: int, n: int) -> Array:
    """Return a seed's n training samples, from a built-in distribution or from an `inputs_file`."""
    if ensemble.inputs_file:
        return _with_variances(ensemble, _shuffled_rows(ensemble, seed, slice(n)))
    normals = _normals(ensemble, seed, _INPUTS, (n, ensemble.columns))
    return _with_variances(ensemble, isotropic_inputs(ensemble, normals))


def held_out_rows(ensemble: Ensemble, seed: int, n: int) -> Array:
    """Return the rows of the `inputs_file` on which a seed's student is scored.

    They are the last rows after shuffling: at most HELD_OUT, and none of the n training rows.
    """
    assert ensemble.inputs_file is not None
    count = min(ensemble.inputs_file.shape[0] - n, HELD_OUT)
    return _with_variances(ensemble, _shuffled_rows(ensemble, seed, slice(-count, None)))


def draw_noise(ensemble: Ensemble, seed: int, *shape: int) -> Array:
    """Return a seed's Gaussian noise on measurements of this shape, or zeros if there is none."""
    if not ensemble.label_noise:
        return np.zeros(shape)
    return ensemble.label_noise * _stream(ensemble, seed, _NOISE).standard_normal(shape)


def draw_weights(ensemble: Ensemble, seed: int, start: int = 0) -> Array:
    """Return the student's m initial hidden units as rows, for `init` "identity" or "gaussian".

    The initial student is A(0) = (1/m) Σ wwᵀ over the rows w. `start` numbers the Gaussian starts.
    """
    m, d = ensemble.width, ensemble.d
    if ensemble.init == "identity":
        return np.sqrt(ensemble.init_scale * m) * np.eye(
            m, d, dtype=complex if ensemble.field == COMPLEX else float
        )
    units = _units(ensemble, start_stream(ensemble, seed, start), m)
    return np.sqrt(ensemble.init_scale) * units


def teacher_range(teacher: Array) -> tuple[Array, Array]:
    """Return orthonormal bases, as columns, of the teacher's range and of its null space."""
    values, vectors = np.linalg.eigh(teacher)
    inside = values > 1e-10 * values[-1]
    return vectors[:, inside], vectors[:, ~inside]


def warm_weights(ensemble: Ensemble, seed: int, start: int, teacher: Array) -> Array:
    """Return random initial hidden units, each at the cosine `init_overlap` to the teacher's range.

    Each of the m rows has the norm √(init_scale·d). `start` is the number of the random start.
    """
    normals = _units(ensemble, start_stream(ensemble, seed, start), ensemble.width)
    cosine, units = ensemble.init_overlap or 0.0, np.zeros_like(normals)
    for share, basis in zip((cosine, np.sqrt(1 - cosine**2)), teacher_range(teacher), strict=True):
        if share and not basis.size:
            raise QsweepError("init: warm needs a teacher whose rank is above 0 and below d")
        part = normals @ basis @ basis.conj().T
        units += share and share * part / np.linalg.norm(part, axis=1, keepdims=True)
    return np.sqrt(ensemble.init_scale * ensemble.d) * units


def _preprocessed_labels(labels: Array) -> Array:
    """Return the labels y transformed to max(1 − ȳ/y, −50), where ȳ is the mean of |y|.

    Without the floor, this is the best preprocessing for the spectral start of a single neuron
    (Luo, Alghamdi and Lu).
    """
    mean_size = np.abs(labels).mean() or 1.0
    return 1 - mean_size / np.maximum(labels, mean_size / (1 - _PREPROCESSING_FLOOR))


def spectral_directions(ensemble: Ensemble, operator: Sensing, labels: Array) -> Array:
    """Return the unscaled hidden units of a spectral start, as min(m, d) rows.

    They are the top eigenvectors of Σ y·M, over the samples' labels y and sensing matrices M. Each
    is multiplied by the root of its eigenvalue relative to the largest. With `optimal-spectral`,
    the labels are transformed first, and the eigenvalues are shifted so that the lowest is 0.
    """
    optimal = ensemble.init == "optimal-spectral"
    values, vectors = np.linalg.eigh(
        operator.adjoint(_preprocessed_labels(labels) if optimal else labels)
    )
    values -= values[0] * optimal  # with transformed labels, even the top ones may be negative
    sizes = np.maximum(
        values[::-1][: ensemble.width] / (np.abs(values).max() or 1.0), _EIGENVALUE_FLOOR
    )
    return (vectors[:, ::-1][:, : ensemble.width] * np.sqrt(sizes)).conj().T


def _mean_fresh_label(units: Array, inputs: Array, covariance: Array | None) -> float:
    """Estimate the mean of ‖units·x‖² over fresh inputs x that are distributed like `inputs`.

    `covariance` is the inputs' covariance up to scale. If it is None, the sample covariance is
    used, with its correlations shrunk by the share of them that is noise (Ledoit and Wolf, J.
    Multivariate Anal. 88, 2004).
    """
    if np.iscomplexobj(inputs):
        rows = complex_field.paired(complex_field.real_inputs(inputs))
        real = None if covariance is None else complex_field.real_matrix(covariance)
        return _mean_fresh_label(complex_field.real_rows(units), rows, real)
    variances = np.einsum("kj,kj->j", inputs, inputs) / len(inputs)
    if covariance is not None:
        return float(np.vdot(units @ covariance, units) * variances.sum() / covariance.trace())
    standard = inputs / np.sqrt(np.where(variances > 0, variances, 1.0))
    correlations, squares = standard.T @ standard / len(inputs), standard**2
    np.fill_diagonal(correlations, 0.0)
    total = float(np.vdot(correlations, correlations))
    noise = (np.mean(squares.sum(axis=1) ** 2 - (squares**2).sum(axis=1)) - total) / len(inputs)
    shrink = min(noise / total, 1.0) if total else 1.0
    in_sample = np.sum((inputs @ units.T) ** 2) / len(inputs)
    return float(shrink * np.sum(units**2 * variances) + (1 - shrink) * in_sample)


def _mean_fresh_square(units: Array, operator: Sensing) -> float:
    """Estimate the mean square output of the student unitsᵀ·units on fresh samples.

    The estimate is the student's population loss, calibrated to the size of the operator's own
    samples by measuring a few random matrices.
    """
    probes = np.random.default_rng(0).standard_normal((4, units.shape[1], units.shape[1]))
    probes += probes.mT.copy()
    sample_squares = sum(float(np.mean(operator.measure(probe) ** 2)) for probe in probes)
    population_squares = sum(map(operator.population_loss, probes))
    return operator.population_loss(units.T @ units) * sample_squares / (population_squares or 1.0)


def spectral_weights(
    ensemble: Ensemble, operator: Sensing, labels: Array, covariance: Array | None
) -> Array:
    """Return the m × d hidden units of a spectral start, scaled to the teacher's apparent size.

    On fresh samples, the start's outputs have the mean of the labels or, if a sensing's labels need
    not be positive, their mean square. The training samples cannot set that scale: the start is
    chosen to line up with them, so on them it looks many times larger than it is.

    Args:
        ensemble: The model.
        operator: The sensing operator of the training samples.
        labels: The labels of the training samples.
        covariance: The covariance of the inputs' distribution, or None if it is not known.
    """
    m, d, units = ensemble.width, ensemble.d, spectral_directions(ensemble, operator, labels)
    root_mean_square = float(np.mean(labels**2)) ** 0.5
    if ensemble.sensing == RANK_ONE:
        # Noise can make the mean label tiny or negative, so it is held above its standard error.
        target_size = max(float(labels.mean()), root_mean_square / len(labels) ** 0.5)
        start_size = _mean_fresh_label(units, operator.inputs, covariance)
    else:
        target_size, start_size = root_mean_square, _mean_fresh_square(units, operator) ** 0.5
    scale = ensemble.init_scale * (target_size / start_size if target_size and start_size else 1.0)
    return np.vstack([np.sqrt(scale * m) * units, np.zeros((max(m - d, 0), d))])
