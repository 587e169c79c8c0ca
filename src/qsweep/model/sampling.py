"""Seeded draws.

Each ingredient has its own stream, keyed by (seed, d, m*) alone, and data are nested: the
n-sample set is the first n rows of its stream. So a run depends on no grid, engine or job.
"""

import functools
from collections.abc import Callable

import numpy as np
from numpy.random import Generator, SeedSequence

from qsweep._util.array_types import Array
from qsweep._util.errors import QsweepError
from qsweep.model import plugin_draws, plugin_sensing
from qsweep.model.model_settings import Ensemble
from qsweep.model.sensing import RANK_ONE, Sensing, lower_triangle
from qsweep.plugins.plugin_registry import PluginUse

_TEACHER, _INPUTS, _WEIGHTS, _NOISE, _BATCHES, _HELD_OUT, _METHOD = range(7)
HELD_OUT = 4096  # samples
# A spectral start keeps at least this share of the top eigenvalue, or a unit could never grow.
_FAINTEST = 1e-3
_LEAST_EMPHASIS = -50
_KEPT = 4096  # numbers at the start of a stream


def _keyed(seed: int, *key: int) -> Generator:
    return Generator(np.random.PCG64(SeedSequence(seed, spawn_key=key)))


def _stream(ensemble: Ensemble, seed: int, stream: int, part: int = 0) -> Generator:
    return _keyed(seed, ensemble.d, ensemble.m_star, stream, *([part] if part else []))


def batch_stream(ensemble: Ensemble, seed: int, part: int) -> Generator:
    """For an optimiser's batches. Each part of it can be drawn without the ones before."""
    return _stream(ensemble, seed, _BATCHES, part)


def method_stream(ensemble: Ensemble, seed: int, part: int = 0) -> Generator:
    """For what a method draws itself."""
    return _stream(ensemble, seed, _METHOD, part)


def rate_stream(ensemble: Ensemble, seed: int) -> Generator:
    """For the samples on which the learning rate of online steps is chosen."""
    return _stream(ensemble, seed, _HELD_OUT, part=1)


def start_stream(ensemble: Ensemble, seed: int, start: int) -> Generator:
    return _stream(ensemble, seed, _WEIGHTS, start)


def teacher_eigenvalues(ensemble: Ensemble) -> Array | None:
    """The non-zero eigenvalues of A* before it is scaled, or None if they are random."""
    if ensemble.spectrum is not None:
        return np.array(ensemble.spectrum)
    if ensemble.spectrum_exponent is not None:
        law = np.arange(1.0, ensemble.rank + 1) ** -ensemble.spectrum_exponent
        return law / law.sum() * (ensemble.d if ensemble.teacher == "gaussian" else ensemble.rank)
    return np.ones(ensemble.rank) if ensemble.teacher == "orthonormal" else None


@functools.lru_cache(maxsize=4)
def _first_normals(d: int, m_star: int, seed: int, stream: int) -> Array:
    return _keyed(seed, d, m_star, stream).standard_normal(_KEPT)


def _normals(ensemble: Ensemble, seed: int, stream: int, shape: tuple[int, int]) -> Array:
    """A seed's runs come in a row, and starting a stream is much of a small one's cost."""
    if (count := shape[0] * shape[1]) > _KEPT:
        return _stream(ensemble, seed, stream).standard_normal(shape)
    return _first_normals(ensemble.d, ensemble.m_star, seed, stream)[:count].reshape(shape).copy()


def draw_teacher(ensemble: Ensemble, seed: int) -> Array:
    if ensemble.teacher_file:
        stack = ensemble.teacher_file.values
        return _scaled(ensemble, stack[seed % len(stack)])
    if isinstance(use := ensemble.teacher, PluginUse):
        stream = functools.partial(_stream, ensemble, seed, _TEACHER)
        return _scaled(ensemble, plugin_sensing.teacher(use, stream, ensemble.d, ensemble.m_star))
    small = ensemble.d**2 <= _KEPT
    return _kept_teacher(ensemble, seed).copy() if small else _teacher(ensemble, seed)


def _teacher(ensemble: Ensemble, seed: int) -> Array:
    units = _stream(ensemble, seed, _TEACHER).standard_normal((ensemble.m_star, ensemble.d))
    eigenvalues = teacher_eigenvalues(ensemble)
    if eigenvalues is None:
        teacher = units.T @ units / ensemble.m_star
    elif len(eigenvalues) == ensemble.d and np.ptp(eigenvalues) == 0:
        teacher = np.diag(eigenvalues)  # exactly a multiple of I, in any basis
    else:
        factor = np.linalg.qr(units[: ensemble.rank].T)[0] * np.sqrt(eigenvalues)
        teacher = factor @ factor.T
    return _scaled(ensemble, teacher)


def _scaled(ensemble: Ensemble, teacher: Array) -> Array:
    if ensemble.teacher_norm == "frobenius" and teacher.any():
        teacher = teacher * np.sqrt(ensemble.d / np.vdot(teacher, teacher))
    return ensemble.teacher_scale * teacher


_kept_teacher = functools.lru_cache(maxsize=1)(_teacher)


def variances(ensemble: Ensemble) -> Array:
    law = np.arange(1.0, ensemble.d + 1) ** -ensemble.covariance_exponent
    return law / law.mean()


def isotropic_inputs(ensemble: Ensemble, inputs: Array) -> Array:
    """From rows of standard normals, which it overwrites, as the ensemble's operator takes them."""
    if ensemble.operator.dense:
        inputs[:, np.equal(*lower_triangle(ensemble.d))] *= np.sqrt(2)
    if ensemble.inputs == "rademacher":
        return np.copysign(1.0, inputs)
    if ensemble.inputs == "sphere":
        return inputs * (np.sqrt(ensemble.d) / np.linalg.norm(inputs, axis=1, keepdims=True))
    return inputs


def sampler(ensemble: Ensemble) -> PluginUse | None:
    """The user's piece that draws the samples, if there is one."""
    pieces = (ensemble.inputs, ensemble.sensing)
    return next((use for use in pieces if isinstance(use, PluginUse)), None)


def _drawn_count(ensemble: Ensemble, n: int) -> int:
    """How many samples a user's piece is asked for. If some are held out, they come last.

    They then follow a number of rows that many n share, so that these n have nested data and the
    same held-out samples, however the piece uses its generator.
    """
    if not ensemble.estimated_on():
        return n
    room = HELD_OUT
    while room < n:
        room *= 4
    return room + HELD_OUT


def draw_plugin_samples(ensemble: Ensemble, seed: int, n: int) -> tuple[Array, Array]:
    """The training samples that a user's piece draws, and those that are held out, if any."""
    use, stream = sampler(ensemble), functools.partial(_stream, ensemble, seed, _INPUTS)
    assert use is not None
    rows = _shaped(
        ensemble, plugin_sensing.samples(use, stream, _drawn_count(ensemble, n), ensemble.d)
    )
    return rows[:n].copy(), rows[max(n, len(rows) - HELD_OUT) :].copy()


def fresh_sampler(ensemble: Ensemble, seed: int, n: int) -> Callable[[Generator, int], Array]:
    """A function that draws more samples like a seed's n, before any covariance."""
    if use := sampler(ensemble):
        stream, count = _stream(ensemble, seed, _INPUTS), _drawn_count(ensemble, n)
        return plugin_draws.more_samples(use, stream, count, ensemble.d)
    return lambda rng, count: isotropic_inputs(
        ensemble, rng.standard_normal((count, ensemble.columns))
    )


def _shaped(ensemble: Ensemble, inputs: Array) -> Array:
    if ensemble.covariance_exponent:
        inputs *= np.sqrt(variances(ensemble))
    return inputs


def _shuffled_rows(ensemble: Ensemble, seed: int, chosen: slice) -> Array:
    assert ensemble.inputs_file is not None
    rows = ensemble.inputs_file.values
    return rows[_stream(ensemble, seed, _INPUTS).permutation(len(rows))[chosen]]


def draw_inputs(ensemble: Ensemble, seed: int, n: int) -> Array:
    """The training samples of a built-in law, or of a file."""
    if ensemble.inputs_file:
        return _shaped(ensemble, _shuffled_rows(ensemble, seed, slice(n)))
    normals = _normals(ensemble, seed, _INPUTS, (n, ensemble.columns))
    return _shaped(ensemble, isotropic_inputs(ensemble, normals))


def held_out_rows(ensemble: Ensemble, seed: int, n: int) -> Array:
    """Rows of the inputs' file that this seed does not train on: the last after shuffling."""
    assert ensemble.inputs_file is not None
    count = min(ensemble.inputs_file.shape[0] - n, HELD_OUT)
    return _shaped(ensemble, _shuffled_rows(ensemble, seed, slice(-count, None)))


def draw_noise(ensemble: Ensemble, seed: int, n: int) -> Array:
    if not ensemble.label_noise:
        return np.zeros(n)
    return ensemble.label_noise * _stream(ensemble, seed, _NOISE).standard_normal(n)


def draw_weights(ensemble: Ensemble, seed: int, start: int = 0) -> Array:
    """The student's m hidden units, as rows: A(0) = (1/m) Σ wwᵀ. For starts that use no data."""
    m, d = ensemble.width, ensemble.d
    if ensemble.init == "identity":
        return np.sqrt(ensemble.init_scale * m) * np.eye(m, d)
    units = start_stream(ensemble, seed, start).standard_normal((m, d))
    return np.sqrt(ensemble.init_scale) * units


def teacher_range(teacher: Array) -> tuple[Array, Array]:
    """Orthonormal columns that span its range, and ones that span the rest."""
    values, vectors = np.linalg.eigh(teacher)
    inside = values > 1e-10 * values[-1]
    return vectors[:, inside], vectors[:, ~inside]


def warm_weights(ensemble: Ensemble, seed: int, start: int, teacher: Array) -> Array:
    """Units of norm √d, each at the cosine `init_overlap` with the teacher's range."""
    normals = start_stream(ensemble, seed, start).standard_normal((ensemble.width, ensemble.d))
    cosine, units = ensemble.init_overlap or 0.0, np.zeros(normals.shape)
    for share, basis in zip((cosine, np.sqrt(1 - cosine**2)), teacher_range(teacher), strict=True):
        if share and not basis.size:
            raise QsweepError("init: warm needs a teacher whose rank is above 0 and below d")
        part = normals @ basis @ basis.T
        units += share and share * part / np.linalg.norm(part, axis=1, keepdims=True)
    return np.sqrt(ensemble.init_scale * ensemble.d) * units


def _emphasis(labels: Array) -> Array:
    """The function of the labels that is best for a single neuron (Luo, Alghamdi and Lu)."""
    usual = np.abs(labels).mean() or 1.0
    return 1 - usual / np.maximum(labels, usual / (1 - _LEAST_EMPHASIS))


def spectral_directions(ensemble: Ensemble, operator: Sensing, labels: Array) -> Array:
    """The top min(m, d) eigenvectors of Σ y·M as rows, each times the root of its eigenvalue."""
    optimal = ensemble.init == "optimal-spectral"
    values, vectors = np.linalg.eigh(operator.adjoint(_emphasis(labels) if optimal else labels))
    values -= values[0] * optimal  # whose largest eigenvalues may be negative
    sizes = np.maximum(values[::-1][: ensemble.width] / (np.abs(values).max() or 1.0), _FAINTEST)
    return (vectors[:, ::-1][:, : ensemble.width] * np.sqrt(sizes)).T


def _mean_fresh_label(units: Array, inputs: Array, covariance: Array | None) -> float:
    """The mean of ‖units·x‖² over fresh inputs x, whose covariance is known up to scale, or not.

    If it is not, it is the inputs' own, with the correlations shrunk by as much as they are noise
    (Ledoit and Wolf, J. Multivariate Anal. 88, 2004).
    """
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
    """The mean square of the units' labels on fresh samples that are as large as the operator's."""
    probes = np.random.default_rng(0).standard_normal((4, units.shape[1], units.shape[1]))
    probes += probes.mT.copy()
    seen = sum(float(np.mean(operator.measure(probe) ** 2)) for probe in probes)
    scored = sum(map(operator.population_loss, probes))
    return operator.population_loss(units.T @ units) * seen / (scored or 1.0)


def spectral_weights(
    ensemble: Ensemble, operator: Sensing, labels: Array, covariance: Array | None
) -> Array:
    """The spectral start, scaled to the size that the labels suggest for the teacher.

    Its labels on fresh samples have the data's mean or, if a sensing's labels need not be
    positive, their mean square. The training samples would not do for that: the start is chosen
    to line up with them, so on them it looks many times larger than it is.

    Args:
        ensemble: The model.
        operator: That of the training samples.
        labels: Their labels.
        covariance: That of the inputs' law, or None if it is not known.
    """
    m, d, units = ensemble.width, ensemble.d, spectral_directions(ensemble, operator, labels)
    root_mean_square = float(np.mean(labels**2)) ** 0.5
    if ensemble.sensing == RANK_ONE:
        wanted = max(float(labels.mean()), root_mean_square / len(labels) ** 0.5)  # its own error
        found = _mean_fresh_label(units, operator.inputs, covariance)
    else:
        wanted, found = root_mean_square, _mean_fresh_square(units, operator) ** 0.5
    scale = ensemble.init_scale * (wanted / found if wanted and found else 1.0)
    return np.vstack([np.sqrt(scale * m) * units, np.zeros((max(m - d, 0), d))])
