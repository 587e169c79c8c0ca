"""Every accepted combination of settings ends, and ends as plain NumPy and SciPy say it should.

QSWEEP_CASES=3000 tries that many random cases too.
"""

import itertools
import os
import warnings

import numpy as np
import oracle
import pytest
from combinations import (
    CHOICES,
    all_pairs,
    covering,
    draws,
    meaningless,
    pairs_of,
    settings,
)
from studies import PLUGIN, ROOT

from qsweep import Instance, QsweepError, train
from qsweep.engines.default_loss_threshold import with_threshold
from qsweep.engines.recording_settings import NOTHING
from qsweep.engines.settings import OUTCOMES, UNSTABLE, Training
from qsweep.engines.solvers.sgd.batches import Batches
from qsweep.engines.state.training_task import Task
from qsweep.engines.training.complex_runs import in_real_form
from qsweep.plugins.source_bundle import Bundle

COVERING = covering()
RANDOM = list(draws(int(os.environ.get("QSWEEP_CASES", "0")), first=1000))
ONCE_WRONG = [*draws(1, first=2728)]  # a perfect fit of negative labels, under the amplitude loss
LOOPED = 2000  # steps of descent that the reference takes, before it follows the flow


@pytest.fixture(autouse=True)
def pieces(no_pieces_of_other_tests):
    Bundle.read([PLUGIN, str(ROOT / "config/examples/attention.py")])


def batches(problem, instance, training, count):
    """Which samples a step sees is part of the data, so that is read from the seeded stream."""
    if "batch_size" not in training:
        return itertools.repeat(None, count)
    keys = {key: training[key] for key in ("batch_size", "online") if key in training}
    stream = Batches(Task(*in_real_form(instance, Training(engine="adam", **keys)), NOTHING))
    taken = (stream.take(step) for step in range(count))
    return ((problem.samples_of(instance_inputs(s, instance)), labels) for s, labels in taken)


def instance_inputs(sensing, instance):
    """A batch's samples in the form of `instance.inputs`, where goe has whole matrices."""
    if instance.field == "complex":
        return sensing.inputs.view(complex).conj() / np.sqrt(2)
    if instance.sensing != "goe":
        return sensing.inputs
    lower = np.zeros((len(sensing.inputs), instance.d, instance.d))
    lower[:, *np.tril_indices(instance.d)] = sensing.inputs
    return lower + np.tril(lower, -1).mT


def reference_path(problem, instance, training, run, start):
    """The weights at the run's final time, or None for an engine that follows no path."""
    engine, rate = training["engine"], run.learning_rate
    steps = round(run.final_time / rate)
    rule = {
        **dict.fromkeys(["gd", "gd-exact"], oracle.momentum_rule(rate, 0.0)),
        "sgd": oracle.momentum_rule(rate, training.get("momentum", 0.0)),
        "heavy_ball": oracle.momentum_rule(rate, training.get("momentum", 0.9)),
        "fixed_step": oracle.momentum_rule(0.002, 0.0),
        "adam": oracle.adam_rule(rate),
    }.get(engine)
    if engine == "flow":
        return problem.flow(start, run.final_time) if run.final_time else start
    if rule is None or "temperature" in training:
        return None
    looped = min(steps, LOOPED)
    weights = problem.step(start, rule, batches(problem, instance, training, looped))
    return problem.flow(weights, (steps - looped) * rate, rate) if steps > looped else weights


def check_path(problem, instance, training, run):
    """A path that magnifies a nudge to its start, as at a saddle, may magnify an error as much."""
    weights = reference_path(problem, instance, training, run, problem.start)
    if weights is None:
        return
    expected, leaps = oracle.gram(weights), training["engine"] in ("gd", "flow")
    error = np.linalg.norm(run.student - expected)
    allowed = (0.03 if leaps else 1e-7) * np.linalg.norm(expected - problem.teacher)
    if error <= allowed + 1e-9 * np.linalg.norm(expected):
        return
    if leaps:  # whose clock may be off by half a percent
        later = problem.flow(weights, 0.005 * run.final_time)
        if error <= allowed + np.linalg.norm(oracle.gram(later) - expected):
            return
    size = (1e-3 if leaps else 1e-13) * np.abs(problem.start).max()
    for seed in range(4):
        nudge = np.random.default_rng(seed).normal(0, size, oracle.reals(problem.start).shape)
        nudge = oracle.like(problem.start, nudge)
        other = reference_path(problem, instance, training, run, problem.start + nudge)
        if error < 3 * np.linalg.norm(oracle.gram(other) - expected):
            return
    pytest.fail(f"{run} ends {error:.3g} from the reference, where {allowed:.3g} is allowed")


def check_numbers(problem, run):
    student, teacher = run.student, problem.teacher
    predictions = problem.samples.measure(student)
    floor = 1e-9 * problem.losses(0 * predictions)[0].mean()
    assert run.train_loss == pytest.approx(problem.losses(predictions)[0].mean(), 1e-5, floor)
    assert run.mse == pytest.approx(np.sum(np.abs(student - teacher) ** 2) / len(teacher))
    if (loss := problem.population_loss(student)) is not None:
        floor = 1e-13 * (oracle.dot(student, student) + oracle.dot(teacher, teacher))
        assert run.population_loss == pytest.approx(loss, 1e-5, floor)


def check_outcome(problem, training, run, threshold):
    engine, weights = training["engine"], run.weights
    smooth = training["loss"] != "absolute"
    assert (run.time is not None) == (run.outcome == "recovered")
    if run.outcome == "recovered":
        assert run.population_loss < threshold
    elif run.outcome == "overfit":
        wanted = problem.labels.clip(0) if training["loss"] == "amplitude" else problem.labels
        residuals = problem.samples.measure(run.student) - wanted
        assert np.linalg.norm(residuals) <= 1e-6 * np.linalg.norm(problem.labels)
    elif run.outcome == "unfinished":
        usual = {"erm": 1e5, "amp": 2000}.get(engine, 1e15)
        budget = usual if training["max_steps"] is None else training["max_steps"]
        if smooth or engine != "flow":  # which is given up once it is caught in a kink
            assert run.final_time == pytest.approx(budget * run.learning_rate)
    elif run.outcome in UNSTABLE:
        assert engine in ("adam", "heavy_ball", "fixed_step") or not smooth
        assert (run.stable_learning_rate is None) == (
            engine == "fixed_step" or (run.outcome == "oscillating" and not smooth)
        )
    if weights is not None and problem.trace is not None and run.outcome != "diverged":
        assert oracle.dot(weights, weights) == pytest.approx(problem.trace)
    if weights is None or not smooth or problem.trace is not None:
        return
    slack = 1e-5 * problem.objective(weights) + 1e-12 * problem.objective(0 * weights)
    if run.outcome == "stalled":
        forces = np.sqrt(problem.objective(weights) * problem.objective(0 * weights))
        size = max(np.linalg.norm(weights), 1e-3 * np.sqrt(np.trace(problem.teacher).real))
        at_rest = np.linalg.norm(problem.gradient(weights)) * size <= 1e-4 * forces + 1e-3 * slack
        # Along a direction that the samples hardly see, the minimum may be at infinity.
        assert (
            at_rest or problem.least_objective(weights) >= problem.objective(weights) - 1e-4 * slack
        )
        linked = problem.sensing == "attention"
        assert run.optimal or len(weights) < len(problem.teacher) or linked
        assert not (linked and run.optimal)
    if run.optimal and run.outcome != "recovered":  # no wider student does better
        spare = np.random.default_rng(0).normal(
            0, 0.01 * np.abs(weights).max(), (2, len(weights.T))
        )
        wider = problem.least_objective(np.vstack([weights, spare]))
        assert wider >= problem.objective(weights) - 100 * slack


def trained(instance, training, device):
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return train(instance, device=device, **training)


def name_of(case):
    return "-".join(str(case[key]).replace(" ", "_") for key in ["seed", *CHOICES])


@pytest.mark.parametrize("case", COVERING + ONCE_WRONG + RANDOM, ids=name_of)
def test_a_run_ends_as_plain_code_says(case, request):
    model, training = settings(case)
    device = request.getfixturevalue("tensors") if case["device"] == "tensors" else "cpu"
    instance = Instance.draw(**model)
    threshold = with_threshold(Training(), instance).threshold
    starts = [instance.start(k) for k in range(instance.starts)]
    runs = [trained(start, training, device) for start in starts]
    with np.errstate(all="ignore"):
        for start, run in zip(starts, runs, strict=True):
            problem = oracle.Problem(start, model, training)
            assert run.outcome in OUTCOMES
            check_outcome(problem, training, run, threshold)
            if run.outcome != "diverged":
                check_numbers(problem, run)
            has_path = (case["loss"], case["engine"]) != ("absolute", "flow")
            if has_path and run.outcome not in UNSTABLE:
                check_path(problem, start, training, run)
        if len(runs) > 1 and all(run.outcome != "diverged" for run in runs):
            mean = trained(instance, training, device)
            assert mean.student == pytest.approx(np.mean([run.student for run in runs], axis=0))
            check_numbers(problem, mean)


def test_the_cases_have_every_pair_of_choices_but_those_that_are_refused():
    covered = set().union(*map(pairs_of, COVERING))
    plain = {key: values[0] for key, values in CHOICES.items()} | {"seed": 0, "init": "gaussian"}
    for pair in (pair for pair in all_pairs() if pair not in covered):
        assert meaningless(dict(pair))
        model, training = settings(plain | dict(pair))
        with pytest.raises(QsweepError, match=r"\buse |is for|are for"):
            train(Instance.draw(**model), **training)
