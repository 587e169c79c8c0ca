"""Students of few units, whose products and checks go through the weights."""

import os

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.integrate import solve_ivp

from qsweep import Instance, LearningRateWarning, define, train
from qsweep.engines import flop_counts
from qsweep.engines.objectives.few_units_objective import FewUnitsPoint
from qsweep.engines.objectives.objective import Point
from qsweep.engines.objectives.objective_factory import objective_of
from qsweep.engines.objectives.sharpness_and_rates import sharpness, target
from qsweep.engines.settings import Training
from qsweep.engines.solvers.flow import krylov
from qsweep.engines.training.multiple_starts import trainer_for
from qsweep.model import low_rank, population_losses
from qsweep.model.sensing import RankOne
from qsweep.store import format_versions

ENGINES = ["gd", "gd-exact", "flow", "erm", "sgd", "adam"]
SPHERE, NORMALISED = {"constraint": "sphere"}, {"loss": "normalised"}


def narrow(m, n=400, seed=0, d=64, m_star=1, **model):
    return Instance.draw(d, m_star, n, seed, m=m, **{"init": "gaussian"} | model)


def is_near(found, expected):
    return np.linalg.norm(found - expected) <= 1e-9 * np.linalg.norm(expected)


@pytest.fixture
def dense(monkeypatch):
    """Call a function with the engines that form A and G."""

    def call(function, *arguments, **options):
        with monkeypatch.context() as patch:
            patch.setattr(flop_counts, "has_few_units", lambda *_: False)
            return function(*arguments, **options)

    return call


@pytest.fixture
def never_factors(monkeypatch):
    monkeypatch.setattr(flop_counts.StepCosts, "price", lambda *_: np.inf)


@settings(max_examples=40)
@given(
    d=st.integers(80, 97),
    n=st.integers(1, 70),
    m=st.integers(1, 5),
    m_star=st.sampled_from([1, 3, 30]),
    model=st.sampled_from(
        [{}, {"sensing": "centred"}, {"covariance_exponent": 1.0}, {"inputs": "rademacher"}]
    )
    | st.just({"inputs": "sphere", "sensing": "centred"}),
    options=st.sampled_from([{}, SPHERE, NORMALISED]),
)
def test_a_point_has_what_its_matrices_give(d, n, m, m_star, model, options):
    instance = narrow(m, n, d=d, m_star=m_star, label_noise=3, **model)
    objective = objective_of(instance, Training(weight_decay=0.3, **options))
    weights, move = np.random.default_rng(n).standard_normal((2, m, d))
    thin, whole = objective.at(weights), objective._dense.at(weights)
    assert (type(thin), type(whole)) == (FewUnitsPoint, Point)
    for name in ("population", "train", "predictions", "velocity", "neg_grad"):
        assert is_near(getattr(thin, name), getattr(whole, name)), name
    for ask in [
        lambda at: at.objective.hessian(at)(move),
        lambda at: at.objective.change_loss(weights, move),
        lambda at: at.objective.descend(weights, 1e-6, 3),
        lambda at: at.fit.times_neg_grad(move),
    ]:
        assert is_near(ask(thin), ask(whole))


def test_the_population_loss_keeps_its_digits_next_to_the_teacher():
    rng = np.random.default_rng(0)
    teacher, spare = rng.standard_normal((2, 64)), 1e-6 * rng.standard_normal((1, 64))
    thin = low_rank.ThinMatrix(low_rank.thin_factor(teacher.T @ teacher))
    weights = np.linalg.qr(rng.standard_normal((3, 3)))[0] @ np.vstack([teacher, spare])
    expected = 1.5 * np.sum(spare**2) ** 2  # 10⁻²⁴ of the teacher's
    assert population_losses.product_loss(*thin.excess(weights)) == pytest.approx(
        expected, rel=1e-3, abs=0
    )


def test_a_teacher_is_factored_only_if_nothing_but_rounding_is_lost():
    rows = np.random.default_rng(0).standard_normal((5, 64))
    four = rows[:4].T @ rows[:4]
    assert low_rank.thin_factor(four).shape == (4, 64)
    assert low_rank.thin_factor(0 * four).shape == (0, 64)
    assert low_rank.thin_factor(rows.T @ rows) is None
    assert low_rank.thin_factor(four.astype(np.float32).astype(float)) is None
    assert low_rank.thin_factor(four + 1e-9 * (1 - np.eye(64))) is None


@pytest.mark.parametrize("m", [1, 3])
def test_the_flow_matches_scipy_between_its_steps_too(m):
    instance, level = narrow(m), 1e-5 if m == 1 else 0.01
    x, y = instance.inputs, instance.labels

    def velocity(_, flat):
        products = flat.reshape(m, -1) @ x.T
        return ((products * (y - np.sum(products**2, axis=0))) @ x).ravel() / len(y)

    def crossing(_, flat):
        return instance.population_loss(flat.reshape(m, -1).T @ flat.reshape(m, -1)) - level

    crossing.terminal, start = True, instance.weights.ravel() / m**0.5
    options = {"events": crossing, "rtol": 1e-8, "atol": 1e-10, "dense_output": True}
    truth = solve_ivp(velocity, (0, 1e3), start, "LSODA", **options)
    times = truth.t[-1] * np.geomspace(1e-3, 0.9, 40)
    run = train(instance, "flow", threshold=level, record="mse", record_times=times)
    weights = truth.sol(np.outer([0.997, 1.003], times).ravel()).T.reshape(2, -1, m, 64)
    errors = np.sum((weights.mT @ weights - instance.teacher) ** 2, axis=(2, 3)) / 64
    assert run.time == pytest.approx(truth.t[-1], rel=0.003)
    assert run.trajectory["mse"].between(0.99 * errors.min(0), 1.01 * errors.max(0)).all()


@pytest.mark.slow
@pytest.mark.usefixtures("never_factors")
@pytest.mark.parametrize(
    ("m", "model", "options", "outcome"),
    [
        (4, {}, {}, "recovered"),
        (4, {"n": 192}, {}, "recovered"),
        (2, {}, {"engine": "gd", "learning_rate": "auto"}, "recovered"),
        (2, {"init_scale": 1e-20}, {}, "recovered"),
        (3, {"m_star": 2, "n": 600, "sensing": "centred"}, {"learning_rate": "auto"}, "recovered"),
        (2, {"covariance_exponent": 1.0, "n": 600}, NORMALISED, "recovered"),
        (2, {"inputs": "rademacher"}, {}, "recovered"),
        (4, {"n": 100}, {}, "overfit"),
        (1, {"n": 130}, {}, "stalled"),
        (2, {"label_noise": 5}, {"weight_decay": 0.5}, "stalled"),
        (2, {"m_star": 64, "sensing": "centred"}, {"max_time": 3}, "unfinished"),
        (1, {}, {"threshold": 0}, "unfinished"),
    ],
)
def test_the_flow_ends_as_the_dense_one_does(dense, monkeypatch, m, model, options, outcome):
    instance, options = narrow(m, **model), {"engine": "flow"} | options
    run = train(instance, **options)
    monkeypatch.setattr(flop_counts.StepCosts, "price", lambda *_: 0)
    expected = dense(train, instance, **options)
    assert (run.outcome, expected.outcome, run.optimal) == (outcome, outcome, expected.optimal)
    assert run.learning_rate == expected.learning_rate
    assert (run.time or 0) == pytest.approx(expected.time or 0, rel=0.005)
    assert run.mse == pytest.approx(expected.mse, rel=0.01, abs=1e-18)
    assert run.spectrum == pytest.approx(expected.spectrum, abs=0.01 * expected.spectrum[0])


def random_case(seed):
    pick = np.random.default_rng(seed).choice
    model = {"sensing": str(pick(["rank-one", "centred"], p=[0.8, 0.2])), "m_star": pick([1, 1, 2])}
    model |= {"label_noise": pick([0, 0, 0, 0.01, 3]), "init_scale": pick([1, 1, 1e-6, 4])}
    model |= {"init": str(pick(["gaussian", "gaussian", "identity", "spectral"]))}
    options = {"engine": str(pick(["gd", "flow"])), "weight_decay": pick([0, 0, 0, 1e-3, 0.3])}
    options |= {"learning_rate": "auto", "max_time": pick([30, 1e4, 1e12, 1e12])}
    n = model["m_star"] * pick(np.arange(64, 400))
    return narrow(pick([1, 2, 3, 4]), n, seed, **model), options | pick([{}, {}, NORMALISED])


def test_outcomes_agree_with_the_dense_solver_over_random_settings(dense):
    """A start on the border between two basins may take either, so a rare case can differ."""
    cases, apart = range(int(os.environ.get("QSWEEP_CASES", "6"))), []
    for seed in cases:
        instance, options = random_case(seed)
        run, expected = train(instance, **options), dense(train, instance, **options)
        ends = [(one.outcome, one.optimal, one.time or one.mse) for one in (run, expected)]
        if ends[0] != (*ends[1][:2], pytest.approx(ends[1][2], rel=0.01)):
            apart.append(seed)
            print(seed, *ends)
    assert len(apart) <= 0.02 * len(cases)


@pytest.mark.parametrize(
    ("m", "options"),
    [(1, SPHERE), (2, SPHERE | NORMALISED), (2, {"loss": "amplitude"}), (2, {"loss": "soft"})],
)
def test_leaps_follow_exact_steps_under_other_losses_and_on_the_sphere(m, options):
    @define.loss
    def soft(predictions, labels):
        root = np.hypot(predictions - labels, 30)
        return 30 * root, 30 * (predictions - labels) / root

    instance, options = narrow(m), options | {"learning_rate": "auto", "threshold": 0.1}
    exact, leapt = (train(instance, engine, **options) for engine in ("gd-exact", "gd"))
    assert leapt.time == pytest.approx(exact.time, rel=0.005)
    small = options | {"learning_rate": exact.learning_rate / 4, "threshold": 3}
    exact, flow = (train(instance, engine, **small) for engine in ("gd-exact", "flow"))
    assert flow.time == pytest.approx(exact.time, rel=0.02)


def test_exact_steps_match_the_dense_kernels(dense):
    options = {"threshold": 1.0, "learning_rate": 2e-4, "weight_decay": 1e-3}
    run, expected = (
        call(narrow(3), "gd-exact", **options)
        for call in (train, lambda *given, **named: dense(train, *given, **named))
    )
    assert run.outcome == "recovered"
    assert run.curve == pytest.approx(expected.curve, rel=1e-9)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ({}, {"engine": "sgd", "batch_size": 30, "momentum": 0.5, "weight_decay": 0.1}),
        ({"sensing": "centred"}, {"engine": "adam", "batch_size": 50, "online": True}),
        ({"covariance_exponent": 0.5}, {"engine": "sgd"} | NORMALISED),
    ],
)
def test_optimisers_match_the_dense_kernels(dense, model, options):
    options = options | {"learning_rate": 1e-4, "max_steps": 700, "record": "eigenvalues"}
    run, expected = (
        train(narrow(3, **model), **options),
        dense(train, narrow(3, **model), **options),
    )
    assert run.curve == pytest.approx(expected.curve, rel=1e-9)
    spectra = (np.stack(one.trajectory["eigenvalues"]) for one in (run, expected))
    assert is_near(*spectra)


@pytest.mark.parametrize(
    ("m", "model", "options", "optimal"),
    [
        (2, {"n": 600}, {}, True),
        (4, {"label_noise": 3, "init": "identity"}, {"weight_decay": 4}, True),
        (4, {"label_noise": 1e-4}, {"weight_decay": 1.5e-4}, True),
        (2, {"m_star": 64, "sensing": "centred", "n": 3000, "spectrum_exponent": 1.5}, {}, False),
        (3, {"n": 900}, {"loss": "amplitude", "weight_decay": 0.02}, False),
    ],
)
def test_the_minimiser_is_the_dense_one(dense, m, model, options, optimal):
    instance = narrow(m, **model)
    run, expected = train(instance, "erm", **options), dense(train, instance, "erm", **options)
    assert (run.outcome, run.optimal, expected.optimal) == (expected.outcome, optimal, optimal)
    assert run.mse == pytest.approx(expected.mse, rel=1e-3, abs=1e-6)


def test_the_minimiser_wakes_a_unit_that_has_died_out():
    drawn = narrow(2, 900, m_star=2)
    alone = train(narrow(1, 900, m_star=2), "erm").weights[0]
    weights = np.array([2**0.5 * alone, 1e-9 * drawn.weights[1]])
    assert train(Instance(drawn.inputs, drawn.teacher, weights=weights), "erm").time


def test_leaps_stop_at_the_edge_of_stability():
    instance = narrow(2)
    rate = 2 / sharpness(target(objective_of(instance, Training())))
    with pytest.warns(LearningRateWarning):
        assert train(instance, learning_rate=1.02 * rate).outcome == "oscillating"
    assert train(instance, learning_rate=0.97 * rate).outcome == "recovered"


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("sensing", ["rank-one", "centred"])
def test_no_matrix_is_formed_on_the_way(engine, sensing, monkeypatch):
    instance = narrow(2, 600, sensing=sensing)
    instance = Instance(
        instance.inputs, instance.teacher, weights=instance.weights, sensing=sensing
    )
    trainer = trainer_for(instance, Training(engine=engine, learning_rate=1e-3, threshold=0.05))
    monkeypatch.setattr(trainer, "_result", lambda outcome, _: outcome)
    for owner, name in [(RankOne, "measure"), (RankOne, "adjoint"), (Point, "student")]:
        monkeypatch.setattr(owner, name, None)
    while (outcome := trainer.advance()) is None:
        pass
    assert outcome == "recovered"


def test_near_its_threshold_a_run_turns_to_a_factored_matrix(dense):
    trainer = trainer_for(narrow(4, 140), Training(engine="flow"))
    while (run := trainer.advance()) is None:
        pass
    assert trainer.snapshot()["switched"] == 1
    assert run.time == pytest.approx(dense(train, narrow(4, 140), "flow").time, rel=0.005)


@pytest.mark.usefixtures("never_factors")
@pytest.mark.parametrize("options", [{}, SPHERE])
def test_rounding_does_not_cut_short_the_steps_of_an_ill_conditioned_run(options, monkeypatch):
    steps, step = [], krylov.Krylov._step
    monkeypatch.setattr(krylov.Krylov, "_step", lambda *at: steps.append(step(*at)) or steps[-1])
    assert train(narrow(4, 140), "flow", max_time=3e5, **options).final_time > 3e4
    assert sum(one is None for one in steps) < 3


@pytest.mark.slow
@pytest.mark.usefixtures("never_factors")
@pytest.mark.parametrize(
    "change", [(flop_counts.StepCosts, "directions", lambda *_: 10), (krylov, "ROUGH_REACH", 0)]
)
def test_the_solver_with_little_room_and_in_double_precision(monkeypatch, change):
    usual = train(narrow(4, 230), "flow")
    monkeypatch.setattr(*change)
    other = train(narrow(4, 230), "flow")
    assert other.time == pytest.approx(usual.time, rel=0.002)
    assert other.time != usual.time


@pytest.mark.parametrize("engine", ["flow", "erm"])
def test_labels_with_no_teacher_are_fitted(dense, engine):
    drawn = narrow(2, m_star=2, n=700)
    inputs = np.asfortranarray(drawn.inputs)
    inputs.flags.writeable = False
    instance = Instance(inputs, labels=drawn.labels, m=2, init="spectral")
    run = train(instance, engine)
    assert run.outcome == dense(train, instance, engine).outcome == "fitted"
    assert run.student == pytest.approx(drawn.teacher, abs=1e-6)


@pytest.mark.parametrize("sensing", ["rank-one", "centred"])
def test_the_population_loss_of_own_inputs_is_that_of_their_held_out_samples(sensing):
    @define.inputs
    def uniform(rng, n, d):
        return rng.uniform(-2, 2, (n, d))

    instance = narrow(2, inputs="uniform", sensing=sensing)
    run = train(instance, "flow", max_time=0.1)
    assert run.population_loss == pytest.approx(instance.population_loss(run.student), rel=1e-9)


@pytest.mark.parametrize("engine", ["gd", "gd-exact", "sgd"])
def test_a_rate_that_is_too_high_gets_advice_that_works(engine):
    with pytest.warns(LearningRateWarning):
        run = train(narrow(1), engine, learning_rate=1.0)
    assert (run.outcome, run.optimal) == ("diverged", False)
    assert train(narrow(1), engine, learning_rate=run.stable_learning_rate).outcome == "recovered"


@pytest.mark.parametrize("engine", ["gd", "flow", "erm"])
@pytest.mark.parametrize("size", [0.0, 1.0])
def test_a_single_sample_even_of_zeros(dense, engine, size):
    instance = Instance(np.full((1, 64), size), labels=[3.0], m=2, init="gaussian")
    assert train(instance, engine).outcome == dense(train, instance, engine).outcome


@pytest.mark.parametrize(("x", "w"), [(1e-7, 1e12), (1e14, 1e-28), (1.0, 1e-12), (1.0, 1e12)])
def test_the_units_of_inputs_and_weights_do_not_matter(x, w):
    drawn, pace = narrow(2), x**4 * w**2
    arrays = {"weights": w * drawn.weights, "covariance": x**2 * np.eye(64)}
    scaled = Instance(x * drawn.inputs, w**2 * drawn.teacher, **arrays)
    run = train(scaled, "flow", threshold=1e-5 * (x * w) ** 4, learning_rate=0.003 / pace)
    assert run.time * pace == pytest.approx(train(drawn, "flow").time, rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ENGINES[1:])
def test_a_checkpoint_of_the_dense_engines_resumes(dense, engine):
    """They wrote those of format 2."""
    options = {"engine": engine, "learning_rate": 5e-4, "threshold": 0.01, "max_steps": 2 * 10**5}
    instance, training = narrow(2), Training(**options)
    stopped = dense(trainer_for, instance, training)
    for _ in range(9 if engine == "erm" else 1):
        assert stopped.advance() is None
    trainer = trainer_for(instance, training)
    trainer.restore(format_versions.upgrade_checkpoint(stopped.snapshot(), version=2))
    while (run := trainer.advance()) is None:
        pass
    within = 0.5 if engine in ("erm", "adam") else 0.01  # which count iterations, or are chaotic
    assert run.time == pytest.approx(train(instance, **options).time, rel=within)


@pytest.mark.parametrize("engine", ENGINES)
def test_resuming_after_every_slice_changes_no_bit(engine):
    instance, options = narrow(2), {"engine": engine, "learning_rate": 1e-3, "threshold": 0.1}
    expected, trainer = train(instance, **options), trainer_for(instance, Training(**options))
    while (run := trainer.advance()) is None:
        saved, trainer = trainer.snapshot(), trainer_for(instance, Training(**options))
        trainer.restore(saved)
    assert np.array_equal(run.weights, expected.weights)
    assert np.array_equal(run.curve, expected.curve)
