"""Both criteria in both fields, against their witnesses and against CVXPY."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from witnesses import cvxpy_says

from qsweep import Instance, QsweepError, certify, unique_threshold
from qsweep.model.model_settings import Ensemble
from qsweep.theory import uniqueness_certificate
from qsweep.theory.smallest_unique_n import BoundarySearch
from qsweep.theory.thresholds import predicted_samples, statistical_dimension

CASES = [("real", "least-trace"), ("complex", "unique"), ("complex", "least-trace")]


def verdict(instance, criterion, **options):
    """The certificate's verdict, after checking its witness."""
    found, x, teacher = (
        certify(instance, criterion=criterion, **options),
        instance.inputs,
        instance.teacher,
    )
    if found.multipliers is not None:
        y = (x.T * found.multipliers) @ x.conj()
        dual = np.eye(instance.d) - y if criterion == "least-trace" else y
        values, vectors = np.linalg.eigh(teacher)
        null = vectors[:, values <= 1e-10 * values[-1]]
        assert np.linalg.norm(dual @ teacher) <= 1e-8 * np.linalg.norm(dual) * values[-1]
        assert np.linalg.eigvalsh(null.conj().T @ dual @ null)[0] > 0
    if found.unique is False:
        rival, size = found.rival, np.linalg.norm(teacher)
        assert rival == pytest.approx(rival.conj().T)
        assert np.linalg.eigvalsh(rival)[0] > -1e-11 * size
        assert instance.train_loss(rival) ** 0.5 < 1e-6 * np.linalg.norm(rival - teacher)
        assert criterion == "unique" or rival.trace().real <= teacher.trace().real + 1e-11 * size
    return found.unique


@settings(max_examples=90)
@given(st.sampled_from(CASES), st.integers(1, 6), st.integers(1, 7), st.integers(0, 999))
def test_there_are_witnesses_on_both_sides_of_the_threshold(case, d, m_star, seed):
    (field, criterion), draw = case, lambda n: Instance.draw(d, m_star, n, seed, field=case[0])
    least = unique_threshold(draw(d * d + 1), criterion=criterion)
    assert (
        least <= unique_threshold(draw(d * d + 1)) <= Ensemble(d=d, m_star=1, field=field).entries
    )
    for n in {1, d, max(least // 2, 1), max(least - 1, 1), least, least + 1}:
        assert verdict(draw(n), criterion) is (n >= least)


@pytest.mark.parametrize(("field", "criterion"), CASES)
def test_thresholds_agree_with_cvxpy(field, criterion):
    answers = []
    for seed in range(8):
        least = unique_threshold(Instance.draw(4, 1, 18, seed, field=field), criterion=criterion)
        for n in (least - 1, least):
            answers.append(
                (cvxpy_says(Instance.draw(4, 1, n, seed, field=field), criterion), n == least)
            )
    assert sum(theirs is None for theirs, _ in answers) <= 2
    assert all(theirs in (ours, None) for theirs, ours in answers)


@pytest.mark.filterwarnings("ignore::qsweep.InputLawWarning")
def test_degenerate_inputs():
    rng, unit = np.random.default_rng(0), np.diag([1.0, 0, 0, 0])
    flat = rng.standard_normal((30, 4)) * [1, 1, 1, 0]
    assert verdict(Instance(flat, unit), "least-trace") is True  # what is unseen is best left out
    assert verdict(Instance(flat, unit), "unique") is False
    assert verdict(Instance(flat, np.ones((4, 4))), "least-trace") is False
    assert verdict(Instance(flat, 0 * unit), "least-trace") is True
    signs = rng.choice([-1.0, 1.0], (40, 4))  # these fix the trace, and miss the diagonal
    assert verdict(Instance(signs, unit, distribution="rademacher"), "least-trace") is False
    assert (
        verdict(Instance(signs, np.ones((4, 4)), distribution="rademacher"), "least-trace") is True
    )
    real = rng.standard_normal((30, 3)) + 0j  # these cannot tell a matrix from its conjugate
    w = np.array([1, 1j, 2])
    assert not verdict(Instance(real, np.outer(w, w.conj())), "unique")
    assert verdict(Instance(real, np.eye(3)), "unique") is False


def test_a_search_for_least_trace_resumes_and_runs_on_tensors(monkeypatch, tensors):
    monkeypatch.setattr(uniqueness_certificate, "_PAUSES_FROM", 0)
    instance = Instance.draw(12, 1, 90, field="complex")
    least, snapshot, found = unique_threshold(instance, criterion="least-trace"), None, None
    while found is None:
        search = BoundarySearch.of_seed(instance._ensemble, 0, criterion="least-trace")
        if snapshot:
            search.restore(snapshot)
        found, snapshot = (
            search.advance() or search.advance() or search.advance(),
            search.snapshot(),
        )
    assert found == (least - 1, least)
    assert unique_threshold(instance, criterion="least-trace", device=tensors) == least


def test_the_complex_formulas_have_their_known_values():
    assert [predicted_samples(d, 1, "complex") / d for d in (8, 32, 64)] == pytest.approx(
        [3.057, 4.119, 4.538], abs=1e-3
    )
    assert statistical_dimension(5, 9, "complex") == 25
    assert statistical_dimension(10**9, 1, "complex") / 1e9 == pytest.approx(6, abs=0.01)


def test_an_unknown_criterion_is_refused():
    with pytest.raises(QsweepError, match="criterion: must be 'unique' or 'least-trace'"):
        certify(Instance.draw(3, 1, 5), criterion="phaselift")
