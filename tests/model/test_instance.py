import numpy as np
import pytest

from qsweep import Instance, QsweepError


def test_data_are_nested_and_streams_are_separate():
    small = Instance.draw(d=5, m_star=2, n=7, seed=3, label_noise=0.1)
    large = Instance.draw(d=5, m_star=2, n=40, seed=3, label_noise=0.1, init="gaussian", m=9)
    assert np.array_equal(small.inputs, large.inputs[:7])
    assert np.array_equal(small.noise, large.noise[:7])
    assert np.array_equal(small.teacher, large.teacher)
    assert not np.array_equal(small.inputs, Instance.draw(d=5, m_star=2, n=7, seed=4).inputs)


@pytest.mark.parametrize("m_star", [1, 3, 6, 11])
def test_teachers(m_star):
    rank = min(m_star, 6)
    gaussian = [Instance.draw(6, m_star, 1, seed).teacher for seed in range(400)]
    assert np.linalg.matrix_rank(gaussian[0]) == rank
    assert np.mean(gaussian, axis=0) == pytest.approx(np.eye(6), abs=0.25)
    projector = Instance.draw(6, m_star, 1, teacher="orthonormal").teacher
    assert projector @ projector == pytest.approx(projector)
    assert np.trace(projector) == pytest.approx(rank)


@pytest.mark.parametrize(
    ("options", "eigenvalues"),
    [
        ({"spectrum": [1, 3, 2]}, [3, 2, 1]),
        ({"spectrum": [1, 3, 2], "teacher_scale": 0.5}, [1.5, 1, 0.5]),
        ({"spectrum_exponent": 1}, np.array([6, 3, 2]) * 5 / 11),
        ({"spectrum_exponent": 1, "teacher": "orthonormal"}, np.array([6, 3, 2]) * 3 / 11),
    ],
)
def test_spectra(options, eigenvalues):
    teacher = Instance.draw(5, 3, 1, **options).teacher
    assert np.linalg.eigvalsh(teacher)[::-1] == pytest.approx([*eigenvalues, 0, 0], abs=1e-12)


def test_initial_students_and_noise():
    def start(**options):
        weights = Instance.draw(4, 1, 1, **options).weights
        return weights.T @ weights / len(weights)

    assert start(m=9, init_scale=0.1) == pytest.approx(0.1 * np.eye(4))
    assert start(m=2) == pytest.approx(np.diag([1, 1, 0, 0]))
    assert start(m=20000, init="gaussian", init_scale=4) == pytest.approx(4 * np.eye(4), abs=0.15)
    assert Instance.draw(2, 1, 20000, label_noise=0.3).noise.std() == pytest.approx(0.3, rel=0.02)


@pytest.mark.parametrize("inputs", ["gaussian", "rademacher", "sphere"])
def test_population_loss_matches_monte_carlo(inputs):
    instance = Instance.draw(4, 2, 400_000, inputs=inputs)
    student = np.diag([3.0, 0.1, 0.5, 1.0])
    x = instance.inputs
    sampled = np.mean(np.einsum("ki,ij,kj->k", x, student - instance.teacher, x) ** 2) / 2
    assert instance.population_loss(student) == pytest.approx(sampled, rel=0.02)
    assert instance.train_loss(student) == pytest.approx(sampled)


@pytest.mark.parametrize(
    ("inputs", "teacher", "words"),
    [
        ([[1, np.nan]], np.eye(2), r"inputs\[0, 1\] is nan"),
        ([[1, 2]], [[1, 0], [0, np.inf]], "teacher"),
        ([[1, 2]], [[1, 0], [0, -1]], "positive semidefinite"),
        ([[1, 2]], [[1, 1], [0, 1]], "symmetric"),
        ([[1, 2]], np.eye(3), "shape 2 × 2"),
        (np.zeros((0, 2)), np.eye(2), "not be empty"),
        ([[1, 2], [3]], np.eye(2), "rectangular"),
        ([[1, 2]], np.eye(2) + 0j, "real numbers"),
    ],
)
def test_bad_arrays_are_refused(inputs, teacher, words):
    with pytest.raises(QsweepError, match=words):
        Instance(inputs=inputs, teacher=teacher)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"d": 4.5}, "whole"),
        ({"n": 0}, "n: "),
        ({"seed": -1}, "seed"),
        ({"teachr": 1}, "'teacher'"),
        ({"d": 4000, "n": 10**7}, "memory"),
    ],
)
def test_bad_draws_are_refused(options, words):
    with pytest.raises(QsweepError, match=words):
        Instance.draw(**{"d": 4, "m_star": 1, "n": 8} | options)


def test_widths_may_be_shares_of_d():
    shares, units = Instance.draw(8, "0.5d", 9, m="2d"), Instance.draw(8, 4, 9, m=16)
    assert np.array_equal(shares.teacher, units.teacher)
    assert np.array_equal(shares.weights, units.weights)


@pytest.mark.parametrize("key", ["distribution", "sensing"])
def test_an_array_in_place_of_a_name_is_refused(key):
    with pytest.raises(QsweepError, match=f"{key}: must be "):
        Instance(np.eye(2), np.eye(2), **{key: np.eye(2)})
