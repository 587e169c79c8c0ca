"""`erm` on columns of unlike sizes, with large means, or nearly parallel."""

import cvxpy
import numpy as np
import pytest
from studies import PLUGIN

from qsweep import Instance, train
from qsweep.plugins.source_bundle import Bundle

Z = np.random.default_rng(0).normal(size=(200, 3))


def parallel(angle):
    return np.c_[Z[:, 0], Z[:, 0] + angle * Z[:, 1]], [[1, 0], [-1 / angle, 1 / angle]]


def labelled(x, weights, **more):
    labels = ((x @ np.transpose(weights)) ** 2).sum(1)
    test = {"test_inputs": x[150:], "test_labels": labels[150:]}
    return Instance(x[:150], labels=labels[:150], **test, **more)


@pytest.mark.parametrize(
    "data",
    [
        (Z[:, :2] * [1e3, 1e-3], [[1e-3, 1e3]]),
        parallel(1e-4),
        (1e4 + Z[:, :2], [[1, -1]]),
        (np.c_[Z, Z[:, 0] + Z[:, 1], 0 * Z[:, 0]] * [1e3, 1, 1e-4, 3, 1], [[1e-3, 1, 1e4, 0, 0]]),
    ],
)
def test_it_fits_what_a_student_can(data):
    instance = labelled(*data)
    run = train(instance, "erm", record=["student", "weights"])
    assert run.optimal
    assert max(run.train_loss, run.population_loss, instance.train_loss(run.student)) < 1e-12
    assert run.weights.T @ run.weights == pytest.approx(run.student)
    assert run.trajectory["student"][0] == pytest.approx(np.eye(instance.d), abs=1e-6)
    losses = [instance.train_loss(student) for student in run.trajectory["student"]]
    assert run.curve[:, 1] == pytest.approx(losses, rel=1e-3, abs=1e-9)


def test_a_minimiser_beyond_float64_is_said_to_be_so():
    instance = labelled(*parallel(1e-8))
    with pytest.warns(UserWarning, match="beyond float64"):
        run = train(instance, "erm")
    assert run.optimal is False
    predictions = ((instance.inputs @ run.weights.T) ** 2).sum(1)
    assert predictions == pytest.approx(instance.labels, abs=1e-5)


@pytest.mark.parametrize("data", [parallel(1e-8), (Z[:, :2] * [1e3, 1e-3], [[1e-3, 1e3]])])
def test_the_flow_claims_no_optimum_where_it_cannot_see_one(data):
    run = train(labelled(*data), "flow")
    assert run.train_loss > 1
    assert (run.outcome, run.optimal) in [("unfinished", False), ("stalled", None)]


def convex_minimum(z, labels, penalty):
    """For well-conditioned inputs, with tr(penalty·A) in place of the decay."""
    student = cvxpy.Variable((z.shape[1],) * 2, PSD=True)
    predictions = cvxpy.sum(cvxpy.multiply(z @ student, z), axis=1)
    loss = cvxpy.sum_squares(predictions - labels) / (2 * len(z))
    return cvxpy.Problem(cvxpy.Minimize(loss + cvxpy.trace(penalty @ student))).solve("CLARABEL")


@pytest.mark.parametrize("seed", range(24))
def test_it_reaches_the_convex_minimum_of_noisy_labels(seed):
    rng = np.random.default_rng(seed)
    d, decay = int(rng.integers(2, 7)), [0, 1e-3, 0.3][seed % 3]
    z = rng.normal(size=(120, d))
    z[:, 0] = 1 if seed % 2 else z[:, 0]  # which the mixing turns into large means
    labels = ((z @ rng.normal(size=(d, 2))) ** 2).sum(1) + rng.normal(size=120)
    mixing = (
        rng.normal(size=(d, d)) * np.geomspace(1e3, 1, d)[:, None] * 10 ** rng.uniform(-2, 2, d)
    )
    run = train(Instance(z @ mixing, labels=labels), "erm", weight_decay=decay)
    inverse = np.linalg.inv(mixing)
    least = convex_minimum(z, labels, decay * inverse.T @ inverse)
    assert (run.outcome, run.optimal) == ("stalled", True)
    assert run.train_loss + decay * np.trace(run.student) == pytest.approx(least, rel=1e-5)


@pytest.mark.parametrize(
    "model",
    [
        {"inputs": "sphere"},
        {"sensing": "centred"},
        {"inputs": "student_t"},
        {"starts": 2},
        {"d": 64, "n": 400, "m": 2, "init": "gaussian", "covariance_exponent": 3},
    ],
)
def test_a_teacher_is_recovered_and_scored_in_the_users_coordinates(model):
    Bundle.read([PLUGIN])
    instance = Instance.draw(**{"d": 6, "m_star": 1, "n": 60, "covariance_exponent": 8} | model)
    run = train(instance, "erm", threshold=1e-14, record="mse")
    assert (run.outcome, run.optimal) == ("recovered", True)
    assert run.student == pytest.approx(instance.teacher, abs=0.05)
    assert run.population_loss == pytest.approx(instance.population_loss(run.student), rel=1e-3)
    start = instance.weights.T @ instance.weights / len(instance.weights)
    assert run.trajectory["mse"][0] == pytest.approx(
        np.sum((start - instance.teacher) ** 2) / instance.d
    )
