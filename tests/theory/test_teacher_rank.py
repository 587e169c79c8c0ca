"""Certificates judge a teacher's rank at the precision with which it is given."""

import numpy as np
import pytest

from qsweep import Instance, QsweepError, certify, unique_threshold


def in_single_precision(teacher):
    values, vectors = np.linalg.eigh(teacher)
    factor = (vectors * np.sqrt(np.abs(values))).astype(np.float32)
    return factor @ factor.T.copy()


FORMS = {
    "10 decimals": lambda a: a.round(10),
    "13 decimals": lambda a: a.round(13),
    "6 decimals": lambda a: a.round(6),
    "7 digits": lambda a: np.char.mod("%.6e", a).astype(float),
    "float32": lambda a: a.astype(np.float32),
    "float32, as a list": lambda a: a.astype(np.float32).tolist(),
    "a product in float32": in_single_precision,
    "scaled, in float32": lambda a: (1e-6 * a).astype(np.float32),
}


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_a_rounded_teacher_has_the_same_threshold(form):
    for d, m_star in [(2, 1), (3, 2), (6, 1), (6, 5), (6, 6), (12, 3), (20, 1)]:
        for seed in range(5):
            exact = Instance.draw(d, m_star, d * (d + 1) // 2 + 1, seed)
            rounded = Instance(exact.inputs, form(exact.teacher))
            assert unique_threshold(rounded) == unique_threshold(exact), (d, m_star, seed)


def test_ten_decimals_leave_a_unique_teacher_unique():
    exact = Instance.draw(6, 1, 15, 0)
    assert certify(Instance(exact.inputs, exact.teacher.round(10))).unique is True


@pytest.mark.parametrize("given", [False, True])
@pytest.mark.parametrize(("d", "n"), [(20, 202), (20, 209), (40, 800)])
def test_a_fading_spectrum_is_never_unique_too_early(d, n, given):
    def verdict(n):
        drawn = Instance.draw(d, d, n, spectrum_exponent=10)
        return certify(Instance(drawn.inputs, drawn.teacher) if given else drawn).unique

    assert verdict(n) is not True
    assert verdict(d) is False
    assert verdict(d * (d + 1) // 2) is True


def test_an_eigenvalue_that_was_drawn_below_rounding_leaves_the_verdict_open():
    assert certify(Instance.draw(6, 2, 16, spectrum=[1e12, 1e-12])).unique is None


@pytest.mark.parametrize("small", [0.005, 1e-9, 1e-12])
@pytest.mark.parametrize("large", [1, 1.2345])
def test_a_small_eigenvalue_that_was_typed_counts(large, small):
    inputs = np.random.default_rng(0).normal(size=(21, 6))
    typed, plain = (Instance(inputs, np.diag([large, x, 0, 0, 0, 0])) for x in (small, 1))
    assert unique_threshold(typed) == unique_threshold(plain)
    assert unique_threshold(plain) > unique_threshold(Instance(inputs, np.diag([1, 0, 0, 0, 0, 0])))


@pytest.mark.parametrize("teacher", [[[1, 0], [0, -1e-3]], np.float32([[1, 1.001], [1.001, 1]])])
def test_what_rounding_cannot_explain_is_refused(teacher):
    with pytest.raises(QsweepError, match="positive semidefinite"):
        Instance(np.eye(2), teacher)
