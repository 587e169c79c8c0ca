"""The engine `erm`, and the test for a global minimum."""

from collections import Counter

import cvxpy
import numpy as np
import pytest
from references import matrices

from qsweep import Instance, QsweepError, certify, train


def convex_minimum(instance, decay):
    d, samples = instance.d, matrices(instance).reshape(instance.n, -1)
    student = cvxpy.Variable((d, d), PSD=True)
    residuals = samples @ cvxpy.vec(instance.teacher - student, "C") + instance.noise
    objective = cvxpy.sum_squares(residuals) / (2 * instance.n) + decay * cvxpy.trace(student)
    problem = cvxpy.Problem(cvxpy.Minimize(objective))
    problem.solve("CLARABEL", tol_gap_abs=1e-10, tol_gap_rel=1e-10)
    return problem.value, student.value


def objective(run, decay):
    return run.train_loss + decay * run.student.trace()


@pytest.mark.slow
@pytest.mark.parametrize("sensing", ["rank-one", "centred", "goe"])
@pytest.mark.parametrize("start", [{}, {"init": "gaussian", "m": 11}, {"init_scale": 1e-40}])
@pytest.mark.parametrize(
    ("n", "noise", "decay"), [(20, 0, 0.1), (20, 0, 0.002), (40, 1, 0.05), (80, 1, 0), (30, 0, 200)]
)
def test_a_wide_student_finds_the_convex_minimiser(sensing, start, n, noise, decay):
    instance = Instance.draw(8, 3, n, sensing=sensing, label_noise=noise, **start)
    run = train(instance, "erm", weight_decay=decay)
    assert (run.outcome, run.optimal) == ("stalled", True)
    assert run.student == pytest.approx(convex_minimum(instance, decay)[1], abs=2e-3)
    assert run.mse == pytest.approx(((run.student - instance.teacher) ** 2).sum() / 8)
    cosine = np.trace(run.student @ instance.teacher) / np.linalg.norm(instance.teacher)
    assert run.overlap * np.linalg.norm(run.student) == pytest.approx(cosine)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["erm", "flow", "gd"])
def test_optimal_says_whether_the_convex_minimum_was_reached(engine):
    verdicts = []
    for seed in range(40):
        model = {"m": 1 + seed % 4, "init": "gaussian", "label_noise": 0.3 * (seed % 3 == 0)}
        instance = Instance.draw(6, 1 + seed % 2, 18, seed, sensing="centred", **model)
        run = train(instance, engine, weight_decay=0.3)
        excess = objective(run, 0.3) / convex_minimum(instance, 0.3)[0] - 1
        assert excess < 1e-4 if run.optimal else excess > 1e-7
        verdicts.append(run.optimal)
    assert 5 < sum(verdicts) < 35


@pytest.mark.parametrize("engine", ["erm", "flow", "gd", "gd-exact"])
def test_optimal_tells_a_trap_from_a_fit(engine):
    instances = [Instance.draw(10, 1, 30, seed, m=1, init="gaussian") for seed in range(12)]
    runs = [train(instance, engine, learning_rate=3e-4) for instance in instances]
    assert {(run.outcome, run.optimal) for run in runs} == {("recovered", True), ("stalled", False)}
    assert train(Instance.draw(6, 2, 8), engine).optimal
    assert not train(Instance.draw(6, 2, 30), engine, max_steps=3).optimal


@pytest.mark.slow
def test_without_decay_it_recovers_what_is_certified():
    instances = [Instance.draw(6, 1, n, seed) for n in (8, 10, 14) for seed in range(20)]
    runs = [train(instance, "erm", threshold=1e-8, max_steps=20_000) for instance in instances]
    ends = Counter(
        zip([r.outcome for r in runs], [certify(i).unique for i in instances], strict=True)
    )
    assert ends.pop(("unfinished", True), 0) <= 3  # barely unique, so that the valley is flat
    assert set(ends) == {("recovered", True), ("overfit", False)}


@pytest.mark.filterwarnings("ignore::qsweep.InputLawWarning")
@pytest.mark.parametrize("seed", range(3))
def test_it_leaves_a_saddle_that_no_gradient_leads_out_of(seed):
    """No sample couples the last input to the others, and the second unit dies out."""
    x = np.random.default_rng(seed).normal(size=(40, 3)) * np.repeat([[1, 1, 0], [0, 0, 1]], 20, 0)
    instance = Instance(x, np.diag([2, 0, 2]), weights=np.eye(2, 3))
    run = train(instance, "erm", weight_decay=0.6)
    assert run.optimal
    assert run.student == pytest.approx(convex_minimum(instance, 0.6)[1], abs=2e-3)


def test_a_dip_on_the_way_is_no_recovery_but_a_close_minimiser_is():
    assert train(Instance.draw(2, 2, 4, 23), "erm", weight_decay=0.001).outcome == "stalled"
    assert train(Instance.draw(4, 2, 40), "erm", weight_decay=1e-4).outcome == "recovered"


def test_it_has_no_time():
    with pytest.raises(QsweepError, match="erm has no time"):
        train(Instance.draw(2, 1, 3), "erm", max_time=5)
