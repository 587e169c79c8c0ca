from fractions import Fraction

import numpy as np
import pytest
import references
from scipy.optimize import linprog, minimize_scalar

from qsweep import Instance, certify, train
from qsweep.theory import cones, population, thresholds
from qsweep.theory.lotka_volterra import LotkaVolterra
from qsweep.theory.proximal import proximal_flow

TEACHER = Instance.draw(4, 2, 1).teacher
START = np.diag([0.5, 1.0, 1.5, 2.0])


def test_the_papers_threshold():
    assert [thresholds.paper_samples(8, m) for m in (1, 2, 4, 8, 12)] == [15, 21, 30, 36, 36]


@pytest.mark.parametrize("formula", [thresholds.paper_samples, thresholds.statistical_dimension])
def test_both_thresholds_are_where_half_become_unique_at_d_8(formula):
    centre = round(formula(8, 4))
    below, above = (
        np.mean([certify(Instance.draw(8, 4, n, seed)).unique for seed in range(80)])
        for n in (centre - 2, centre + 1)
    )
    assert below < 0.5 < above


@pytest.mark.parametrize(("d", "r"), [(40, 1), (40, 10), (60, 30)])
def test_statistical_dimension_against_random_matrices(d, r):
    draws = np.random.default_rng(0).normal(size=(100, d - r, d - r))
    values = np.linalg.eigvalsh((draws + draws.transpose(0, 2, 1)) / 2)
    best = minimize_scalar(
        lambda tau: r * tau**2 + (np.maximum(values - tau, 0) ** 2).sum(axis=1).mean(),
        bounds=(0, 20),
    )
    expected = d * r - r * (r - 1) / 2 + best.fun
    assert thresholds.statistical_dimension(d, r) == pytest.approx(expected, rel=0.01)


def test_cover_efron_count_against_monte_carlo():
    n, d, rng, counts = 8, 4, np.random.default_rng(0), []
    while len(counts) < 400:
        points = rng.normal(size=(n, d))
        if linprog(np.zeros(d), -points, -np.ones(n), bounds=(None, None)).success:
            counts.append(cones.count_rays(points))
    error = np.std(counts) / np.sqrt(len(counts))
    assert np.mean(counts) == pytest.approx(float(cones.expected_rays(n, d)), abs=3 * error)
    assert cones.expected_rays(12, 4) == Fraction(168, 29)


@pytest.mark.parametrize("alpha", [1.5, 2, 4])
def test_the_limit_of_the_ray_count(alpha):
    count = cones.expected_rays(int(alpha * 1000), 1000)
    assert float(count) / 1000 == pytest.approx(cones.ray_limit(alpha), rel=0.02)


def test_population_flow_is_the_limit_of_much_data():
    instance = Instance.draw(4, 2, 300_000)
    run = train(instance, "flow", threshold=0, learning_rate=0.01, max_steps=50)
    assert run.student == pytest.approx(population.matrix_flow(TEACHER, [0.5])[0], abs=0.02)


def test_the_three_forms_of_the_flow_agree():
    times = [0, 0.1, 1, 10]
    spectrum = np.linalg.eigvalsh(TEACHER)
    students, values = (
        population.matrix_flow(TEACHER, times),
        population.eigenvalue_flow(spectrum, times),
    )
    assert np.linalg.eigvalsh(students) == pytest.approx(values, abs=1e-7)
    losses = [references.population_loss(Instance.draw(4, 2, 1), a) for a in students]
    assert population.eigenvalue_loss(spectrum, values) == pytest.approx(losses, rel=1e-5)

    system, projector = LotkaVolterra(7, 2), [1, 1, 0, 0, 0, 0, 0]
    values = population.eigenvalue_flow(projector, times)
    assert system.solve(times) == pytest.approx(values[:, [0, -1]], abs=1e-7)
    assert system.loss(*system.solve(times).T) == pytest.approx(
        population.eigenvalue_loss(projector, values), rel=1e-5
    )


def test_fixed_points_and_nullclines():
    system, signal = LotkaVolterra(16, 3), np.linspace(0, 1, 5)
    points = system.fixed_points().T
    assert points * system.growth(*points) == pytest.approx(np.zeros((2, 3)))
    for k, rest in enumerate(system.nullclines(signal)):
        assert system.growth(signal, rest)[k] == pytest.approx(np.zeros(5))


def test_the_approximations_at_d_512():
    system, times = LotkaVolterra(512, 1), np.geomspace(1e-4, 1e4, 2000)
    signal, rest = system.solve(times).T
    early = times < 0.1
    assert rest[early] == pytest.approx(system.early_rest(times[early]), rel=0.12)
    assert rest[-1] == pytest.approx(system.late_rest(times[-1]), rel=0.01)
    assert rest[-1] / system.early_rest(times[-1]) == pytest.approx(1.5, rel=0.01)
    dip = times[signal.argmin()]
    assert dip == pytest.approx(system.dip_time(), rel=0.25)
    back = times[(times > dip) & (signal > 0.5)][0]
    assert back - dip == pytest.approx(system.jump_time(), rel=0.05)
    assert system.logistic_signal(system.dip_time()) == pytest.approx(3 / 514)
    assert system.logistic_signal(times[times > 20]) == pytest.approx(signal[times > 20], abs=0.02)


def test_the_convergence_bounds_hold():
    times = np.geomspace(1e-3, 300, 60)
    students = population.matrix_flow(TEACHER, times, START)
    instance = Instance.draw(4, 2, 1)
    losses = np.array([instance.population_loss(a) for a in students])
    bound, first = population.loss_bound(TEACHER, times, START), instance.population_loss(START)
    constant = population.bound_constant(TEACHER, [START, *students])
    assert np.all(losses <= bound)
    assert np.all(bound <= first / (1 + 2 * constant * first * times) * (1 + 1e-6))
    assert bound[-1] < 10 * losses[-1]


def test_the_rates():
    spectrum = [2.0, 0.7, 0, 0, 0, 0]
    late = population.eigenvalue_loss(spectrum, population.eigenvalue_flow(spectrum, [1e4]))
    assert late == pytest.approx(population.late_loss(6, 2, [1e4]), rel=0.01)
    spectrum = [2.0, 1.5, 0.3]
    first, second = population.eigenvalue_loss(
        spectrum, population.eigenvalue_flow(spectrum, [5, 6])
    )
    assert np.log(first / second) == pytest.approx(population.exponential_rate(spectrum), rel=0.01)


def test_the_proximal_scheme_is_of_first_order():
    instance = Instance.draw(3, 1, 10)
    _, exact = references.solve_flow(instance, 0.2)
    errors = [np.abs(proximal_flow(instance, 0.2 / k, k)[-1] - exact).max() for k in (50, 100, 200)]
    assert np.log2(np.divide(errors[:-1], errors[1:])) == pytest.approx([1, 1], abs=0.1)


@pytest.mark.parametrize("sensing", ["centred", "goe"])
def test_the_proximal_scheme_follows_the_flow_of_any_sensing(sensing):
    instance = Instance.draw(3, 1, 10, sensing=sensing)
    flowed = train(instance, "flow", max_time=0.2).student
    assert proximal_flow(instance, 0.002, 100)[-1] == pytest.approx(flowed, abs=0.01)


def test_the_sde_represents_the_inverse():
    expected = np.linalg.inv(population.matrix_flow(TEACHER, [0.7], START)[0])
    sampled = population.inverse_by_sde(TEACHER, 0.7, START, steps=200)
    assert np.abs(sampled - expected).max() < 0.03 * np.abs(expected).max()


def test_the_limit_of_the_inverse():
    student = population.matrix_flow(TEACHER, [1e4], START)[0]
    assert population.inverse_trace(TEACHER, student) == pytest.approx(np.trace(TEACHER), rel=1e-3)
