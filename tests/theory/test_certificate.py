import warnings

import cvxpy
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from witnesses import checked_verdict, complement

from qsweep import Instance, QsweepError, certify, unique_threshold
from qsweep.devices.numpy_device import HOST
from qsweep.model.model_settings import Ensemble
from qsweep.theory import interior_point, smallest_unique_n, uniqueness_certificate
from qsweep.theory.certificate_equations import Elimination
from qsweep.theory.smallest_unique_n import BoundarySearch
from qsweep.theory.uniqueness_certificate import Certifier, Window


def cvxpy_verdict(instance):
    """By the most trace that a fit can put outside the teacher's range. None if unclear."""
    x, v = instance.inputs, complement(instance.teacher)
    fit = cvxpy.Variable((instance.d, instance.d), PSD=True)
    fits = cvxpy.sum(cvxpy.multiply(x @ fit, x), axis=1) == instance.labels
    problem = cvxpy.Problem(cvxpy.Maximize(cvxpy.trace(v.T @ fit @ v)), [fits])
    try:
        with warnings.catch_warnings(action="ignore"):
            problem.solve("CLARABEL")
    except cvxpy.SolverError:
        return None
    return None if 3e-4 < problem.value < 3e-3 else bool(problem.value < 1e-3)


@pytest.mark.slow
def test_verdicts_agree_with_cvxpy():
    cells = [
        (4, 1, 6),
        (6, 2, 14),
        (8, 1, 13),
        (8, 1, 16),
        (8, 4, 30),
        (12, 1, 23),
        (16, 1, 33),
        (16, 2, 51),
    ]
    instances = [Instance.draw(*cell, seed) for cell in cells for seed in range(30)]
    pairs = [(checked_verdict(instance), cvxpy_verdict(instance)) for instance in instances]
    clear = [pair for pair in pairs if pair[1] is not None]
    assert len(clear) >= 200
    assert 60 < sum(ours for ours, _ in clear) < len(clear) - 60
    assert all(ours == theirs for ours, theirs in clear)


@settings(max_examples=200)
@given(st.integers(1, 9), st.integers(1, 11), st.integers(1, 50), st.integers(0, 999))
def test_every_generic_instance_gets_a_valid_witness(d, m_star, n, seed):
    verdict, rank = checked_verdict(Instance.draw(d, m_star, n, seed)), min(d, m_star)
    assert verdict is not None
    if n >= d * (d + 1) // 2:
        assert verdict
    elif n <= d * rank - rank * (rank - 1) // 2:
        assert not verdict


@pytest.mark.parametrize("n", [3, 8, 12, 16])
@pytest.mark.parametrize("seed", range(4))
def test_rows_that_add_nothing_change_nothing(n, seed):
    plain = Instance.draw(6, 1, n, seed)
    x = plain.inputs
    padded = np.vstack(
        [np.zeros((2, 6)), x, -3 * x[:2], x, x * 10.0 ** np.linspace(-3, 3, n)[:, None]]
    )
    assert checked_verdict(Instance(padded, plain.teacher)) is checked_verdict(plain)


def test_degenerate_data():
    x = np.random.default_rng(0).normal(size=(30, 4))
    rank_one = np.diag([1.0, 0, 0, 0])
    assert checked_verdict(Instance(np.zeros((3, 4)), rank_one)) is False
    assert checked_verdict(Instance(np.zeros((3, 4)), np.eye(4))) is False
    assert checked_verdict(Instance(x * [1, 1, 1, 0], rank_one)) is False
    assert checked_verdict(Instance(np.sign(x), np.eye(4))) is False
    assert checked_verdict(Instance(np.eye(4), rank_one)) is True
    assert checked_verdict(Instance(np.eye(4), np.diag([1.0, 1, 0, 0]))) is False
    assert checked_verdict(Instance(x[:4], np.zeros((4, 4)))) is True
    assert checked_verdict(Instance(x[:3], np.zeros((4, 4)))) is False


@pytest.mark.parametrize("function", [certify, unique_threshold])
def test_noise_is_refused(function):
    with pytest.raises(QsweepError, match="noise-free"):
        function(Instance.draw(3, 1, 9, label_noise=0.1))


def resumed_at_every_pause(d, m_star, seed):
    ensemble = Ensemble(d=d, m_star=m_star)
    search = BoundarySearch.of_seed(ensemble, seed)
    while (bounds := search.advance()) is None:
        saved, search = search.snapshot(), BoundarySearch.of_seed(ensemble, seed)
        search.restore(saved)
    return bounds


@pytest.fixture
def rounds(monkeypatch):
    """Gains an entry at each Newton step."""
    factor, taken = interior_point._Newton.factor, []
    monkeypatch.setattr(interior_point._Newton, "factor", lambda s: taken.append(1) or factor(s))
    return taken


def test_a_long_path_pauses_after_every_step_and_resumes_where_it_was(rounds, monkeypatch):
    expected = [unique_threshold(Instance.draw(40, 1, 200, seed)) for seed in range(4)]
    unbroken = len(rounds)
    monkeypatch.setattr(uniqueness_certificate, "_PAUSES_FROM", 0)
    rounds.clear()
    assert [resumed_at_every_pause(40, 1, seed) for seed in range(4)] == [
        (n - 1, n) for n in expected
    ]
    assert len(rounds) < 1.2 * unbroken
    search = BoundarySearch.of_seed(Ensemble(d=40, m_star=1), 0)
    rounds.clear()
    while search.advance() is None:
        assert rounds.pop() and not rounds


def test_a_path_that_stalls_ends_however_often_it_is_resumed(monkeypatch):
    monkeypatch.setattr(uniqueness_certificate, "_PAUSES_FROM", 0)
    monkeypatch.setattr(uniqueness_certificate, "RESIDUAL", 0)  # so that no witness passes
    assert resumed_at_every_pause(8, 1, 0) == (0, None)


def test_a_checkpoint_without_pauses_is_resumed():
    search = BoundarySearch.of_seed(Ensemble(d=8, m_star=1), 0)
    search.restore({"verdicts": np.array([[12, 0], [13, 1]])})
    assert search.advance() == (12, 13)


@pytest.mark.parametrize(("d", "m_star"), [(1, 1), (5, 1), (7, 3), (4, 6)])
def test_bisection_finds_the_smallest_unique_n_even_if_resumed(d, m_star):
    for seed in range(8):
        bounds = resumed_at_every_pause(d, m_star, seed)
        verdicts = [certify(Instance.draw(d, m_star, n, seed)).unique for n in range(1, 30)]
        assert verdicts == sorted(verdicts)
        assert bounds == (verdicts.index(True), verdicts.index(True) + 1)


@pytest.mark.parametrize(
    "model", [{"teacher": "orthonormal"}, {"inputs": "sphere"}, {"spectrum": [5, 1]}]
)
def test_models_that_share_certificates_have_equal_verdicts(model):
    for seed in range(20):
        plain, varied = Instance.draw(6, 2, 14, seed), Instance.draw(6, 2, 14, seed, **model)
        assert certify(plain).unique == certify(varied).unique


@pytest.mark.parametrize(("d", "m_star"), [(24, 1), (48, 1), (20, 3), (25, 3), (12, 9)])
def test_every_verdict_of_a_search_has_a_witness_and_equals_a_fresh_one(d, m_star, monkeypatch):
    proofs, alone, in_window = {}, Certifier.certify, Window.certify

    def watched_alone(self, inputs):
        return proofs.setdefault(len(inputs), alone(self, inputs))

    def watched_in_window(*arguments):
        n, proofs[n] = in_window(*arguments)
        return n, proofs[n]

    for seed in range(4):
        instance = Instance.draw(d, m_star, 10 * d, seed)
        with monkeypatch.context() as patch:
            patch.setattr(Certifier, "certify", watched_alone)
            patch.setattr(Window, "certify", watched_in_window)
            threshold = unique_threshold(instance)
        assert {threshold - 1, threshold} <= proofs.keys()
        while proofs:
            n, proof = proofs.popitem()
            part = Instance(instance.inputs[:n], instance.teacher)
            assert checked_verdict(part, proof) is checked_verdict(part) is (n >= threshold)


def test_a_path_that_picks_its_sizes_takes_fewer_rounds_than_bisection(rounds, monkeypatch):
    instances = [Instance.draw(48, 1, 200, seed) for seed in range(6)]

    def search():
        rounds.clear()
        return list(map(unique_threshold, instances)), len(rounds)

    thresholds, picking = search()
    monkeypatch.setattr(Certifier, "window", lambda *_: None)
    bisected, warm = search()
    monkeypatch.setattr(Certifier, "start", property(lambda _: None, lambda *_: None), False)
    restarted, cold = search()
    assert thresholds == bisected == restarted
    assert picking < 0.8 * warm < 0.8**2 * cold


def test_a_path_never_takes_turns_between_sizes(monkeypatch):
    monkeypatch.setattr(
        interior_point, "_PREDICTS_FROM", 0
    )  # small problems are the most prone to it
    for seed in range(40):
        search = BoundarySearch.of_seed(Ensemble(d=4, m_star=1), seed)
        while (bounds := search.advance()) is None:
            pass
        assert bounds.smallest_unique == bounds.largest_ambiguous + 1


@pytest.mark.parametrize("guess", [1, 30, 120, 1000])
def test_a_threshold_far_from_the_guess_is_found(guess, monkeypatch):
    instances = [Instance.draw(24, 1, 310, seed) for seed in range(3)]
    expected = list(map(unique_threshold, instances))
    monkeypatch.setattr(smallest_unique_n, "predicted_samples", lambda *_: guess)
    assert list(map(unique_threshold, instances)) == expected


def test_one_factor_gives_the_step_of_every_smaller_problem():
    points = np.random.default_rng(0).normal(size=(30, 9))
    elimination = Elimination(HOST, points, 1, np.arange(12))
    elimination.extend(np.arange(12, 30))
    start = interior_point.Point(np.eye(8) + 0.1 * points[:8, :8], np.linspace(0.1, 0.4, 8))

    def step(kept, factored):
        newton = interior_point._Newton(elimination.subspace(factored), start)
        assert newton.factor()
        return newton.step(kept)

    for n in range(12, 31):
        cut, own = step(n, 30), step(n, n)
        np.testing.assert_allclose(cut.primal, own.primal, atol=1e-8)
        np.testing.assert_allclose(cut.dual, own.dual, atol=1e-8)
        x, y = points[elimination.rows], elimination.subspace(30).expand(cut.unknowns[1:])
        assert not y[n:].any()
        assert np.abs((x.T * y) @ x[:, 0]).max() < 1e-10 * np.abs(y).max()


def test_witnesses_next_to_the_threshold_fit_to_rounding(monkeypatch):
    """Margins shrink as d grows, so at large d anything worse leaves these sizes undecided."""
    instance = Instance.draw(256, 1, 800, 0)
    monkeypatch.setattr(uniqueness_certificate, "RESIDUAL", 1e-14)
    threshold = unique_threshold(instance)
    assert checked_verdict(Instance.draw(256, 1, threshold - 1, 0)) is False


def test_the_threshold_of_a_users_own_rows():
    plain = Instance.draw(6, 1, 40, 3)
    n, x = unique_threshold(plain), plain.inputs
    assert unique_threshold(Instance(x[:n], plain.teacher)) == n
    assert unique_threshold(Instance(x[: n - 1], plain.teacher)) is None
    assert unique_threshold(Instance(x[:1], plain.teacher)) is None
    assert unique_threshold(Instance(np.repeat(x, 50, axis=0), plain.teacher)) == 50 * (n - 1) + 1
    assert unique_threshold(Instance(np.vstack([np.zeros((7, 6)), x]), plain.teacher)) == n + 7
    assert unique_threshold(Instance(x, np.zeros((6, 6)))) == 6
    assert unique_threshold(Instance(x, np.eye(6))) == 21
