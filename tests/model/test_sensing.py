"""Each operator, in each of its forms, against its samples written out as matrices."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from references import matrices
from scipy.integrate import solve_ivp

from qsweep import Instance, QsweepError, certify, train
from qsweep._util.cores_and_memory import blas_threads
from qsweep.engines.objectives.dense_products import fastest_products

KINDS = [
    ("rank-one", "gaussian"),
    ("centred", "gaussian"),
    ("centred", "sphere"),
    ("centred", "rademacher"),
    ("goe", "gaussian"),
]


def descent(instance, samples, student):
    residuals = np.einsum("kij,ij->k", samples, instance.teacher - student) + instance.noise
    return residuals, np.einsum("k,kij->ij", residuals, samples) / instance.n


@settings(max_examples=80)
@given(
    kind=st.sampled_from(KINDS),
    d=st.integers(1, 70),
    n=st.integers(1, 300),
    scale=st.sampled_from([1e-12, 1, 1e12]),
    threads=st.integers(1, 2),
)
def test_products_equal_a_loop(kind, d, n, scale, threads):
    instance = Instance.draw(d, 2, n, sensing=kind[0], inputs=kind[1], label_noise=scale)
    operator, change = instance.operator, scale * instance.teacher
    samples = matrices(instance)
    residuals = instance.noise - np.einsum("kij,ij->k", samples, change)
    expected = np.einsum("k,kij->ij", residuals, samples) / n
    size, products = d * d * scale, fastest_products(operator)
    assert instance.noise - operator.measure(change) == pytest.approx(residuals, abs=1e-12 * size)
    assert operator.adjoint(residuals) == pytest.approx(expected, abs=1e-12 * size)
    with blas_threads(threads):
        found, response = products.residuals(change, instance.noise), products.response(change)
    assert found[0] == pytest.approx(residuals, abs=1e-12 * size)
    assert found[1] == pytest.approx(expected, abs=1e-12 * size)
    assert response + operator.adjoint(instance.noise) == pytest.approx(expected, abs=1e-5 * size)


@pytest.mark.parametrize(("sensing", "inputs"), KINDS)
def test_the_population_loss_matches_monte_carlo(sensing, inputs):
    instance = Instance.draw(4, 2, 200_000, sensing=sensing, inputs=inputs)
    student = Instance.draw(4, 3, 1, seed=1).teacher + np.eye(4)
    halves = np.einsum("kij,ij->k", matrices(instance), student - instance.teacher) ** 2 / 2
    error = halves.std() / np.sqrt(len(halves))
    assert instance.population_loss(student) == pytest.approx(halves.mean(), abs=4 * error)
    assert instance.train_loss(student) == pytest.approx(halves.mean())


@pytest.mark.parametrize(("sensing", "inputs"), KINDS[1:])
@pytest.mark.parametrize(("d", "m", "n"), [(1, 1, 2), (4, 4, 9), (7, 3, 30), (18, 25, 101)])
def test_exact_descent_equals_a_loop(sensing, inputs, d, m, n):
    model = {"sensing": sensing, "inputs": inputs, "init": "gaussian", "label_noise": 0.1}
    instance = Instance.draw(d, 2, n, m=m, **model)
    samples, factor = matrices(instance), instance.weights.T / np.sqrt(m)
    for _ in range(50):
        factor += 0.002 * (descent(instance, samples, factor @ factor.T)[1] @ factor - 0.3 * factor)
    training = {"learning_rate": 0.002, "weight_decay": 0.3, "threshold": 0, "max_steps": 50}
    run = train(instance, "gd-exact", **training)
    assert run.student == pytest.approx(factor @ factor.T, abs=1e-10)
    assert run.population_loss == pytest.approx(instance.population_loss(run.student), abs=1e-12)
    assert run.train_loss == pytest.approx(instance.train_loss(run.student))


@pytest.mark.parametrize(("sensing", "inputs"), KINDS[1:])
@pytest.mark.parametrize(("d", "n"), [(5, 14), (6, 70), (13, 75)])
def test_the_flow_equals_scipy(sensing, inputs, d, n):
    instance = Instance.draw(d, 2, n, sensing=sensing, inputs=inputs)
    samples = matrices(instance)

    def velocity(_, flat):
        factor = flat.reshape(d, d)
        return (descent(instance, samples, factor @ factor.T)[1] @ factor).ravel()

    solution = solve_ivp(velocity, (0, 4), np.eye(d).ravel(), "DOP853", rtol=1e-9, atol=1e-12)
    factor = solution.y[:, -1].reshape(d, d)
    for engine, rate in [("flow", 0.007), ("gd", 1e-4)]:
        run = train(instance, engine, learning_rate=rate, max_time=4, threshold=0)
        assert (run.outcome, run.final_time) == ("unfinished", pytest.approx(4))
        assert run.population_loss == pytest.approx(
            instance.population_loss(factor @ factor.T), rel=0.005
        )


@pytest.mark.parametrize("sensing", ["centred", "goe"])
def test_the_automatic_rate_settles(sensing):
    for seed in range(60):
        rng = np.random.default_rng(seed)
        d, m_star, m, n = map(int, rng.integers(1, [9, 9, 9, 50]))
        noise = rng.choice([0, 0.1, 3])
        instance = Instance.draw(d, m_star, n, seed, sensing=sensing, m=m, label_noise=noise)
        assert train(instance, learning_rate="auto").stable_learning_rate is None, seed


@pytest.mark.parametrize("sensing", ["centred", "goe"])
def test_own_data_give_the_run_that_drawn_data_do(sensing):
    drawn = Instance.draw(5, 2, 20, sensing=sensing)
    own = Instance(drawn.inputs, drawn.teacher, sensing=sensing.upper().replace("RED", "ERED"))
    assert np.array_equal(train(own).student, train(drawn).student)
    assert np.array_equal(Instance.draw(5, 2, 7, sensing=sensing).inputs, drawn.inputs[:7])
    with pytest.raises(QsweepError, match="certificates are for rank-one sensing"):
        certify(own)


@pytest.mark.parametrize(
    ("inputs", "words"),
    [(np.ones((3, 2)), "n × d × d"), (np.triu(np.ones((3, 2, 2))), "symmetric")],
)
def test_goe_inputs_must_be_symmetric_matrices(inputs, words):
    with pytest.raises(QsweepError, match=words):
        Instance(inputs, np.eye(2), sensing="goe")
