"""Users' own pieces and arrays, in `Instance.draw` and `train`."""

import pickle

import numpy as np
import pytest
from every_kind import descent, loop, matrices
from studies import PLUGIN

from qsweep import Instance, QsweepError, define, train
from qsweep.engines.settings import Training
from qsweep.engines.training.trainer import Trainer
from qsweep.plugins.plugin_registry import PLUGINS
from qsweep.plugins.source_bundle import Bundle

pytestmark = pytest.mark.filterwarnings("ignore::qsweep.LearningRateWarning")
SHORT = {"learning_rate": 2e-3, "max_steps": 300, "threshold": 0}


@pytest.fixture(autouse=True)
def pieces(no_pieces_of_other_tests):
    Bundle.read([PLUGIN])


def clipped(residuals):
    return np.clip(residuals, -0.5, 0.5)


@pytest.mark.parametrize("engine", ["gd-exact", "sgd", "gd", "flow"])
@pytest.mark.parametrize(
    "model",
    [
        {"teacher": "spiked", "gap": 3, "init": "near", "m": 2},
        {"inputs": "student_t", "dof": 12.5, "label_noise": 0.2},
        {"sensing": "masked", "share": 0.3, "init": "gaussian", "m": 7},
    ],
)
@pytest.mark.parametrize("loss", [{}, {"loss": "huber", "knee": 0.5}])
def test_pieces_take_the_steps_of_a_plain_loop(engine, model, loss):
    instance = Instance.draw(4, 2, 30, 1, **model)
    run = train(instance, engine, weight_decay=0.1, **loss, **SHORT)
    expected = loop(instance, clipped if loss else np.positive, descent, decay=0.1)
    assert run.student == pytest.approx(expected, abs=0.02 if engine in ("gd", "flow") else 1e-11)
    assert run.population_loss == pytest.approx(instance.population_loss(run.student))
    assert run.curve[0, 2] == pytest.approx(
        instance.population_loss(loop(instance, np.positive, descent, steps=0))
    )


@pytest.mark.parametrize("options", [{}, {"batch_size": 5}, {"batch_size": 64, "online": True}])
@pytest.mark.parametrize(
    ("sensing", "ours", "own"),
    [
        ("rank-one", {"engine": "sgd"}, {"engine": "sgd", "loss": "squared"}),
        ("rank-one", {"engine": "adam"}, {"engine": "adam", "loss": "squared"}),
        ("rank-one", {"engine": "sgd", "momentum": 0.9}, {"engine": "heavy_ball"}),
        ("outer", {"engine": "sgd"}, {"engine": "sgd"}),
        (
            "outer",
            {"engine": "sgd", "momentum": 0.5},
            {"engine": "heavy-ball", "momentum": 0.5, "loss": "squared"},
        ),
    ],
)
def test_our_ingredients_written_again_give_our_results(options, sensing, ours, own):
    shared = {"learning_rate": 1e-3, "max_steps": 600, "threshold": 0.05, **options}
    built_in = train(Instance.draw(5, 6, 70, 3), **ours, **shared)
    again = train(Instance.draw(5, 6, 70, 3, sensing=sensing), **own, **shared)
    assert (again.outcome, again.time) == (built_in.outcome, built_in.time)
    assert again.curve == pytest.approx(built_in.curve, rel=1e-9)
    assert again.student == pytest.approx(built_in.student, abs=1e-9)


@pytest.mark.parametrize("n", [4, 60])
@pytest.mark.parametrize("engine", ["gd-exact", "gd", "flow", "erm"])
def test_they_end_as_ours_do(engine, n):
    options = {"engine": engine, "learning_rate": "auto" if n == 4 else 0.01}
    built_in = train(Instance.draw(4, 6, n), **options)
    again = train(Instance.draw(4, 6, n, sensing="outer"), loss="squared", **options)
    assert (again.outcome, again.optimal) == (built_in.outcome, True)
    assert again.outcome == ("overfit" if n == 4 else "recovered")
    if n > 4 and engine != "erm":
        assert again.time == pytest.approx(built_in.time, rel=1e-9 if "exact" in engine else 0.01)


def test_the_minimiser_finds_that_of_a_users_loss():
    from scipy.optimize import minimize

    instance = Instance.draw(3, 3, 40, label_noise=2)

    def objective(flat):
        student = flat.reshape(3, 3).T @ flat.reshape(3, 3)
        residuals = np.tensordot(matrices(instance), student) - instance.labels
        return np.mean(clipped(residuals) * (residuals - clipped(residuals) / 2))

    best = minimize(objective, np.eye(3).ravel(), tol=1e-12)
    run = train(instance, "erm", loss="huber", knee=0.5)
    assert (run.train_loss, run.optimal) == (pytest.approx(best.fun, rel=1e-8), True)


def test_a_stationary_point_of_a_loss_that_is_not_convex_is_not_called_optimal():
    @define.loss
    def cauchy(predictions, labels):
        residuals = predictions - labels
        return np.log1p(residuals**2) / 2, residuals / (1 + residuals**2)

    run = train(Instance.draw(3, 3, 40, label_noise=1), "flow", loss="cauchy")
    assert (run.outcome, run.optimal) == ("stalled", None)


def test_an_optimiser_keeps_its_state_and_resumes_to_the_bit():
    def lion(weights, gradient, state):
        mean, state["mean"] = state.get("mean", 0), 0.8 * state.get("mean", 0) + 0.2 * gradient
        return weights - 2e-3 * np.sign(0.5 * mean + 0.5 * gradient)

    instance = Instance.draw(3, 1, 20, m=5)  # of which two units start at zero
    run = train(instance, "noisy_lion", betas=np.array([0.5, 0.8]), **SHORT)
    assert run.student == pytest.approx(loop(instance, np.positive, lion), abs=1e-12)
    options = {"engine": "noisy_lion", "noise": 0.1, "batch_size": 4, **SHORT}
    trainer = Trainer(instance, Training(**options))
    while (run := trainer.advance()) is None:
        saved, trainer = trainer.snapshot(), Trainer(instance, Training(**options))
        trainer.restore(saved)
    assert np.array_equal(run.student, train(instance, **options).student)


def test_an_estimator_is_scored_like_any_student():
    instance = Instance.draw(4, 1, 8)
    run = train(instance, "ridge", penalty=1e-13, record="mse")
    features = matrices(instance).reshape(8, -1)
    assert run.student.ravel() == pytest.approx(np.linalg.lstsq(features, instance.labels)[0])
    assert (run.outcome, run.optimal, run.final_time) == ("overfit", False, 1)
    assert run.trajectory["mse"].iloc[-1] == run.mse
    assert train(instance, "ridge").outcome == "stalled"
    assert train(Instance.draw(4, 1, 30), "ridge", penalty=1e-7).outcome == "recovered"
    assert train(Instance(instance.inputs, labels=instance.labels), "ridge").train_loss < 1


@pytest.mark.parametrize("engine", ["gd", "heavy_ball"])
def test_observables_are_those_of_the_recorded_students(engine):
    instance = Instance.draw(4, 1, 20)
    run = train(instance, engine, record=["moment", "diagonal"], power=2, **SHORT)
    students = train(instance, engine, record="student", **SHORT).trajectory["student"]
    assert list(run.trajectory) == ["time", "diagonal", "moment"]
    assert run.trajectory["moment"].tolist() == pytest.approx([np.sum(a**2) for a in students])
    assert run.trajectory["diagonal"][5] == pytest.approx(np.diag(students[5] - instance.teacher))


@pytest.mark.parametrize("model", [{"inputs": "student_t"}, {"sensing": "masked"}])
def test_samples_are_nested_and_seeded(model):
    few, many, other = (Instance.draw(3, 1, *which, **model) for which in [(5,), (200,), (5, 1)])
    assert np.array_equal(few.inputs, many.inputs[:5])
    assert not np.array_equal(few.inputs, other.inputs)
    assert np.array_equal(pickle.loads(pickle.dumps(few)).labels, few.labels)


@pytest.mark.parametrize("d", [5, 42])  # through the moments, and through the samples
@pytest.mark.parametrize("sensing", ["rank-one", "centred"])
def test_the_loss_with_no_closed_form_is_taken_on_fresh_samples(d, sensing):
    @define.inputs
    def normal(rng, n, d):
        return rng.standard_normal((n, d))

    model = {"sensing": sensing, "covariance_exponent": 0.5}
    exact, estimated = (
        Instance.draw(d, 2, 9, **model, inputs=law) for law in ("gaussian", "normal")
    )
    assert np.array_equal(exact.inputs, estimated.inputs)
    run = train(estimated, "gd-exact", learning_rate=1e-4, max_steps=20, record="student")
    students = run.trajectory["student"]
    assert run.curve[:, 2] == pytest.approx([*map(estimated.population_loss, students)], rel=1e-10)
    assert run.curve[:, 2] == pytest.approx([*map(exact.population_loss, students)], rel=0.25)


@pytest.mark.parametrize("name", ["x.npy", "x.npz", "x.csv", "x.txt", "semicolons.csv"])
def test_a_files_rows_are_shuffled_and_the_rest_held_out(tmp_path, name):
    rows, path = np.random.default_rng(0).integers(-99, 99, (40, 3)) / 64, tmp_path / name
    if ".np" in name:
        (np.save if name.endswith("y") else np.savez)(path, rows.astype(np.float32))
    else:
        apart = {"x.csv": ",", "x.txt": "\t"}.get(name, ";")
        np.savetxt(path, rows, delimiter=apart, newline="\r\n", header="x", encoding="utf-16")
    few, many = (Instance.draw(3, 1, n, 4, inputs_file=path) for n in (5, 30))
    assert np.array_equal(few.inputs, many.inputs[:5])
    assert not np.array_equal(few.inputs, Instance.draw(3, 1, 5, 5, inputs_file=path).inputs)
    rest = np.array([row for row in rows if row.tolist() not in many.inputs.tolist()])
    assert len(rest) == 10
    errors = np.einsum("ki,ij,kj->k", rest, many.teacher, rest)
    assert many.population_loss(np.zeros((3, 3))) == pytest.approx(np.mean(errors**2) / 2)
    with pytest.raises(QsweepError, match="40 rows, too few for n = 31"):
        Instance.draw(3, 1, 31, inputs_file=path)
    with pytest.raises(QsweepError, match="an inputs_file has none"):
        train(many, "sgd", online=True, batch_size=2, **SHORT)


def test_seeds_take_a_stack_of_teachers_in_turn(tmp_path):
    stack = np.array([np.diag([1.0, 0, 0]), np.diag([0, 2.0, 1])])
    np.save(tmp_path / "t.npy", stack)
    for seed in range(3):
        drawn = Instance.draw(3, 1, 9, seed, teacher_file=tmp_path / "t.npy", teacher_scale=2)
        assert np.array_equal(drawn.teacher, 2 * stack[seed % 2])


@pytest.mark.parametrize(
    ("key", "content", "message"),
    [
        ("teacher_file", -np.eye(3), "positive semidefinite"),
        ("teacher_file", np.eye(4), "is for d = 4, and d is 3"),
        ("teacher_file", np.ones((3, 2)), "must have shape"),
        ("inputs_file", np.full((30, 3), np.nan), "must not be NaN"),
        ("inputs_file", np.array([[{}]]), "cannot read"),
        ("inputs_file", "a b c\n1 2 3\n", "only numbers"),
        ("inputs_file", "#N/A,1,2\n1,2,3\n", "#N/A"),
        ("inputs_file", "0 1 2\n4 5 6\n", "like the labels that pandas writes"),
        ("inputs_file", "", "not be empty"),
        ("inputs_file", None, "No such file"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, key, content, message):
    path = tmp_path / ("x.npy" if isinstance(content, np.ndarray) else "x.txt")
    if content is not None:
        path.write_text(content) if isinstance(content, str) else np.save(path, content)
    with pytest.raises(QsweepError, match=message):
        Instance.draw(3, 1, 9, **{key: path})


def sensing_with(**methods):
    return type("wrong", (PLUGINS["sensing", "outer"].target,), methods)


def in_place(instance):
    instance.inputs[:] = 0


MISTAKES = [
    ("teacher", lambda rng, d, m: np.ones((d, m)), r"d × d, here of shape \(3, 3\)"),
    ("teacher", lambda rng, d, m: -np.eye(d), "positive semidefinite"),
    ("teacher", lambda rng, d, m: None, "returned None"),
    ("inputs", lambda rng, n, d: np.full((n, d), np.inf), "NaN or infinite"),
    ("inputs", lambda rng, n, d: np.random.default_rng(0).random((n, d)), "same rows twice"),
    ("init", lambda rng, instance, m: np.zeros((m, 3)), "only zeros"),
    ("loss", lambda p, y: ((p - y) ** 2, p - y), "not the derivative"),
    ("loss", lambda p, y: ((p - y) ** 2 / 2, y - p), "not the derivative"),
    ("loss", lambda p, y: (np.mean(p - y), p - y), "ℓ for each sample"),
    ("loss", lambda p, y: (p - y) ** 2, "a pair"),
    ("loss", lambda p, y: (p * np.nan, p), "not finite at the prediction"),
    ("optimiser", lambda w, g, state, rng: None, "the next weights"),
    ("optimiser", lambda w, g, state, rng: state["v"], "KeyError: 'v'"),
    ("estimator", lambda instance: np.tri(3), "symmetric"),
    ("estimator", in_place, "read-only"),
    ("observable", lambda student, instance: student, "a number or a 1-D array"),
    ("sensing", {"adjoint": lambda _, x, v: (x.T * v) @ x / len(v)}, "with no 1/n"),
    ("sensing", {"measure": lambda _, x, a: np.sum(x @ a, 1) ** 2}, "linearly"),
    ("sensing", {"draw": lambda _, rng, n, d: rng.random((d, n))}, "n finite rows"),
    ("sensing", {"population_loss": lambda _, a: np.linalg.norm(a)}, "quadratic"),
]


@pytest.mark.parametrize(("kind", "piece", "message"), MISTAKES)
def test_a_mistake_is_named_with_its_file_and_line(kind, piece, message):
    piece = sensing_with(**piece) if kind == "sensing" else piece
    piece.__name__ = "wrong"
    exec(compile("register(piece)", __file__, "exec"), {"register": getattr(define, kind)} | vars())
    slot = {"optimiser": "engine", "estimator": "engine", "observable": "record"}.get(kind, kind)
    model = {slot: "wrong"} if slot in ("teacher", "inputs", "init", "sensing") else {}
    with pytest.raises(
        QsweepError, match=rf"test_plugin_registry.py, line \d+: the {kind} wrong.*{message}"
    ):
        train(Instance.draw(3, 1, 70, **model), **({} if model else {slot: "wrong"}), **SHORT)


def test_a_kink_is_no_mistake():
    @define.loss
    def absolute(predictions, labels):
        return np.abs(predictions - labels), np.sign(predictions - labels)

    perfect = Instance.draw(3, 3, 9, teacher="orthonormal")  # the start is the teacher
    assert train(perfect, "sgd", loss="absolute", max_steps=9).outcome == "recovered"


def test_definitions_that_cannot_work_are_refused():
    def gaussian(rng, d, m_star): ...
    def short(rng, d): ...
    def starless(rng, d, m_star, gap=1.0): ...
    def clashing(rng, d, m_star, *, threshold=1): ...

    for piece, message in [
        (gaussian, "its own teacher called gaussian"),
        (short, r"must take \(rng, d, m_star\)"),
        (starless, r"put a \* before it"),
        (clashing, "threshold is a key of qsweep's own"),
    ]:
        with pytest.raises(QsweepError, match=message):
            define.teacher(piece)
    with pytest.raises(QsweepError, match="unknown key 'gap'"):
        Instance.draw(3, 1, 9, gap=2)
    with pytest.raises(QsweepError, match=r"gap: must be a number \(got 'wide'\)"):
        Instance.draw(3, 1, 9, teacher="spiked", gap="wide")
    with pytest.raises(QsweepError, match="unknown key 'knee'"):
        train(Instance.draw(3, 1, 9), knee=2)
    with pytest.raises(QsweepError, match="own samples: no student_t"):
        Instance.draw(3, 1, 9, sensing="outer", inputs="student_t")
