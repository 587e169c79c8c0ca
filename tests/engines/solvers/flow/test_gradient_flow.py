import numpy as np
import pytest
import references

from qsweep import Instance, train


@pytest.mark.slow
@pytest.mark.parametrize(
    ("d", "m_star", "n", "model"),
    [
        (1, 1, 3, {}),
        (4, 1, 12, {}),
        (5, 2, 17, {}),
        (8, 1, 24, {}),
        (8, 4, 36, {}),
        (8, 12, 40, {}),
        (13, 1, 42, {}),
        (7, 2, 90, {}),  # solved by entry
        (6, 6, 300, {}),
        (6, 2, 30, {"teacher": "orthonormal"}),
        (6, 1, 24, {"init_scale": 1e-12}),
        (6, 3, 30, {"init_scale": 1e-6, "init": "gaussian", "m": 9}),
        (6, 1, 30, {"init_scale": 1e3}),
        (6, 1, 24, {"teacher_scale": 30}),
        (6, 3, 40, {"spectrum_exponent": 2}),
        (6, 1, 90, {"m": 1, "init": "gaussian"}),
        (6, 1, 40, {"m": 3, "init": "gaussian"}),
        (5, 5, 200, {"label_noise": 1e-3}),
    ],
)
@pytest.mark.parametrize("seed", range(2))
def test_time_matches_scipy(d, m_star, n, model, seed):
    instance = Instance.draw(d, m_star, n, seed, **model)
    run = train(instance, "flow")
    expected, _ = references.solve_flow(instance, 1e9, threshold=1e-5)
    assert run.outcome == "recovered"
    assert run.time == pytest.approx(expected, rel=0.005)
    assert 0.99e-5 < run.population_loss < 1e-5
    assert run.population_loss == pytest.approx(instance.population_loss(run.student))
    assert run.train_loss == pytest.approx(instance.train_loss(run.student), rel=1e-3)


@pytest.mark.parametrize(
    ("n", "model", "decay"),
    [
        (16, {}, 0),
        (8, {}, 0),
        (70, {"label_noise": 0.5}, 0),
        (14, {"label_noise": 0.5}, 0.05),
        (60, {"inputs": "rademacher"}, 0),
        (15, {"inputs": "sphere"}, 0),
        (12, {"m": 1, "init": "gaussian"}, 0),
    ],
)
def test_curves_match_scipy(n, model, decay):
    instance = Instance.draw(5, 2, n, 1, **model)
    run = train(instance, "flow", weight_decay=decay, max_steps=10**6)
    times, train_losses, population_losses = run.curve.T
    assert times[0] == 0
    assert np.all(np.diff(times) > 0)
    assert np.all(times[2:] / times[1:-1] < 2.01)
    _, students = references.solve_flow(instance, times[-1], weight_decay=decay, times=times)
    assert population_losses == pytest.approx([*map(instance.population_loss, students)], rel=0.01)
    expected = [*map(instance.train_loss, students)]
    assert train_losses == pytest.approx(expected, rel=0.1, abs=1e-9)


@pytest.mark.slow
def test_a_system_large_enough_for_blas_and_lapack():
    instance = Instance.draw(70, 1, 260)
    settings = {"threshold": 0, "learning_rate": 2e-5, "max_steps": 20_000}
    flow, exact = (train(instance, engine, **settings) for engine in ("flow", "gd-exact"))
    assert flow.population_loss == pytest.approx(exact.population_loss, rel=0.005)
    assert flow.student == pytest.approx(exact.student, abs=0.005)


@pytest.mark.parametrize(("d", "m_star"), [(4, 1), (8, 1), (8, 4), (8, 7), (16, 4)])
def test_late_slope_is_minus_two(d, m_star):
    instance = Instance.draw(d, m_star, d * (m_star + 3))
    times = [train(instance, "flow", threshold=level).time for level in (1e-11, 1e-13)]
    assert np.log(1e-2) / np.log(times[1] / times[0]) == pytest.approx(-2, abs=0.1)


def test_a_full_rank_teacher_is_approached_exponentially():
    instance = Instance.draw(4, 8, 30)
    first, second, third = (train(instance, "flow", threshold=10.0**-k).time for k in (8, 10, 12))
    assert third - second == pytest.approx(second - first, rel=0.01)
