"""Sensings with many outputs, a link, methods on the weights or a visible part."""

import inspect

import numpy as np
import pytest
from studies import PLUGIN, ROOT, study_of, sweep, table

import qsweep
from qsweep import Instance, QsweepError, define, train
from qsweep.analysis.fit_settings import Fit
from qsweep.engines.recording_settings import NOTHING
from qsweep.engines.settings import Training
from qsweep.engines.training.multiple_starts import trainer_for
from qsweep.plugins.plugin_registry import find
from qsweep.plugins.source_bundle import Bundle
from qsweep.sweep import report_stages
from qsweep.sweep.config import Config
from qsweep.sweep.grid import resolve

EXAMPLES = {
    name: str(ROOT / f"config/examples/{name}.py")
    for name in ("attention", "bilinear", "diffraction", "completion")
}
HEAD = {"d": 5, "m_star": 2, "sensing": "attention", "tokens": 3, "beta": 0.7, "init": "gaussian"}


@pytest.fixture(autouse=True)
def examples(no_pieces_of_other_tests):
    Bundle.read([PLUGIN, *EXAMPLES.values()])


def like(name, **methods):
    """Register a copy of an example's sensing, with other methods, under the name `other`."""
    return define.sensing(type("other", (find("sensing", name).target,), methods))


def define_cross_entropy():
    @define.loss
    def cross_entropy(predictions, labels):
        return -(labels * np.log(predictions)).sum(axis=(1, 2)), -labels / predictions


def torch_objective(torch, instance, loss, decay):
    x, eye = torch.tensor(instance.inputs), torch.eye(3, dtype=torch.float64)

    def outputs(a, noise=0.0):
        return torch.softmax(0.7 * ((x @ a @ x.mT - a.trace() * eye) / 5**0.5 + noise), -1)

    labels = outputs(torch.tensor(instance.teacher), torch.tensor(instance.noise))

    def objective(w):
        found = outputs(w.T @ w)
        losses = (found - labels) ** 2 / 2 if loss == "square" else -labels * found.log()
        return losses.sum() / len(x) + decay * (w * w).sum()

    return objective


@pytest.mark.parametrize("loss", ["square", "cross_entropy"])
def test_steps_hessian_and_minimum_of_attention_are_those_of_autograd(torch, loss):
    define_cross_entropy()
    instance = Instance.draw(**HEAD, n=20, m=3, label_noise=0.3)
    objective, keys = torch_objective(torch, instance, loss, 0.02), {"loss": loss}
    keys["weight_decay"] = "0.4/n"
    for engine, rule in [("gd-exact", torch.optim.SGD), ("adam", torch.optim.Adam)]:
        w = torch.tensor(instance.weights / 3**0.5, requires_grad=True)
        optimiser = rule([w], lr=0.05)
        for _ in range(30):
            optimiser.zero_grad()
            (objective(w) / 2).backward()
            optimiser.step()
        run = train(instance, engine, learning_rate=0.05, max_steps=30, **keys)
        assert run.weights == pytest.approx(w.detach().numpy(), abs=1e-10)
    least, flowed = (
        train(instance, e, record="hessian", record_times=0, **keys) for e in ("erm", "flow")
    )
    start = torch.tensor(instance.weights / 3**0.5)
    hessian = torch.autograd.functional.hessian(objective, start).reshape(15, 15).numpy()
    assert least.trajectory["hessian"][0] == pytest.approx(
        np.linalg.eigvalsh(hessian)[:3], abs=1e-7
    )
    w = torch.tensor(least.weights, requires_grad=True)
    objective(w).backward()
    assert w.grad.abs().max() < 1e-6
    assert least.student == pytest.approx(flowed.student, abs=1e-3)
    assert (least.outcome, least.optimal) == ("stalled", None)


def test_the_population_loss_is_on_the_outputs_of_fresh_samples():
    instance, fresh = (Instance.draw(**HEAD, n=n) for n in (5, 4096))
    run = train(instance, "erm", max_steps=3)
    assert run.population_loss == pytest.approx(instance.population_loss(run.student))
    assert run.population_loss == pytest.approx(fresh.train_loss(run.student), rel=0.08)
    assert run.train_loss == pytest.approx(instance.train_loss(run.student))
    assert instance.labels.sum(axis=-1) == pytest.approx(np.ones((5, 3)))


@pytest.mark.parametrize(
    "keys",
    [
        {"engine": "erm"},
        {"engine": "flow", "max_time": 3},
        {"engine": "sgd", "online": True, "max_steps": 30},
    ],
    ids=str,
)
@pytest.mark.parametrize(
    "model",
    [HEAD | {"label_noise": 0.1}, {"d": 4, "m_star": 1, "m": 2, "field": "complex"}],
    ids=["link", "complex"],
)
def test_a_resumed_run_is_the_same(model, keys):
    instance, training = Instance.draw(**model, n=15), Training(weight_decay="0.1/n", **keys)
    trainer, whole = trainer_for(instance, training, NOTHING), train(instance, **dict(training))
    for _ in range(9):
        assert trainer.advance() is None
    resumed = trainer_for(instance, training, NOTHING)
    resumed.restore(trainer.snapshot())
    while (run := resumed.advance()) is None:
        pass
    assert np.array_equal(run.student, whole.student)


def define_rank_two(calls):
    @define.sensing
    class rank_two:
        def draw(self, rng, n, d):
            return rng.standard_normal((n, 2, d))

        def measure(self, samples, matrix):
            calls.append("measure")
            return np.vecdot(samples @ matrix, samples).sum(axis=1)

        def adjoint(self, samples, values):
            calls.append("adjoint")
            return np.einsum("k,kai,kaj->ij", values, samples, samples, optimize=True)

        def measure_weights(self, samples, weights):
            return (
                ((samples.reshape(-1, weights.shape[1]) @ weights.T) ** 2)
                .reshape(len(samples), -1)
                .sum(1)
            )

        def adjoint_weights(self, samples, values, weights):
            rows = samples.reshape(-1, weights.shape[1])
            return (weights @ rows.T * values.repeat(2)) @ rows


@pytest.mark.parametrize("engine", ["gd", "gd-exact", "flow", "erm", "sgd", "adam", "heavy_ball"])
def test_a_narrow_student_is_trained_with_no_square_matrix(engine):
    define_rank_two(calls := [])
    instance = Instance.draw(64, 1, 600, sensing="rank_two", m=1, init="spectral")
    train(instance, max_steps=0)  # the trial, and the test for blindness
    calls.clear()
    rate = (
        {"learning_rate": 0.003 if engine == "adam" else 3e-4}
        if engine in ("adam", "heavy_ball")
        else {}
    )
    run = train(instance, engine, **rate)
    assert (run.outcome, calls) == ("recovered", [])
    assert run.population_loss == pytest.approx(instance.population_loss(run.student), rel=1e-6)
    assert run.mse < 1e-5


def test_diffraction_by_fft_is_complex_phase_retrieval():
    instance = Instance.draw(16, 1, 3000, sensing="diffraction")
    signal = np.linalg.eigh(instance.teacher)[1][:, -1].copy().view(complex)
    signal *= np.trace(instance.teacher) ** 0.5
    masks = instance.inputs.view(complex)
    assert instance.labels == pytest.approx(np.abs(np.fft.fft(masks * signal)) ** 2)
    assert instance.population_loss(np.eye(16)) == pytest.approx(
        instance.train_loss(np.eye(16)), 0.1
    )
    run = train(Instance.draw(16, 1, 6, sensing="diffraction", m=1, init="spectral"), "erm")
    assert run.outcome == "recovered"
    assert run.mse < 1e-5 < np.sum((run.student - instance.teacher) ** 2)  # its phase differs


def test_errors_are_taken_on_the_visible_part():
    instance = Instance.draw(8, 1, 12, sensing="bilinear", length="0.4d", init="gaussian")
    run = train(instance, "erm", weight_decay=1e-3, record="mse")
    found, wanted = run.student[:3, 3:], instance.teacher[:3, 3:]
    assert (
        run.mse
        == run.trajectory["mse"].iloc[-1]
        == pytest.approx(np.sum((found - wanted) ** 2) / 8)
    )
    assert run.overlap == pytest.approx(
        np.vdot(found, wanted) / np.linalg.norm(found) / np.linalg.norm(wanted)
    )


def masked(name, mask):
    """Register a sensing whose samples are Gaussian matrices, changed by `mask`."""
    methods = {
        "draw": lambda self, rng, n, d: mask(rng.standard_normal((n, d, d))),
        "measure": lambda self, samples, matrix: np.tensordot(samples, matrix),
        "adjoint": lambda self, samples, values: np.tensordot(values, samples, 1),
        "population_loss": lambda self, difference: np.sum(difference**2),
    }
    define.sensing(type(name, (), methods))
    return name


@pytest.mark.parametrize("d", [4, 40])
def test_a_blind_sensing_reports_no_error_and_any_other_does(d):
    eye = np.eye(d)
    blind = [
        masked("corner", lambda x: np.triu(x, d // 2)),
        masked("band", lambda x: np.tril(np.triu(x), 1)),
        masked("traceless", lambda x: x - np.trace(x, 0, 1, 2)[:, None, None] * eye / d),
    ]
    for name in [*blind, masked("whole", np.asarray), "entries", "outer", "attention"]:
        run = train(
            Instance.draw(d, 1, 3, sensing=name), max_steps=0, learning_rate=1, record="overlap"
        )
        assert (run.mse is None) == (run.overlap is None) == (name in blind), name
        assert run.trajectory["overlap"].isna().all() == (name in blind)


def raw_values(self, scores, values):
    return values


def over_samples(self, scores):
    return np.exp(scores) / np.exp(scores).sum(axis=0)


def tokens_first(self, samples, matrix):
    return (samples @ matrix @ samples.mT).T


def one_number(self, scores, values):
    return values.sum(axis=(1, 2))


def first_unit(self, samples, weights):
    return np.abs(self.transforms(samples, weights)[0]) ** 2


def no_adjoint(self, samples, values, weights):
    return weights * values.sum()


def transposed(self, samples, values, weights):
    return weights.T


def top_row(self, matrix):
    return matrix[0]


def squares(self, matrix):
    return matrix**2


@pytest.mark.parametrize(
    ("base", "method", "function", "words"),
    [
        ("attention", "link_adjoint", raw_values, "link_adjoint that does not match"),
        ("attention", "link", over_samples, "mixes the samples"),
        ("attention", "measure", tokens_first, "must return n values, or n arrays"),
        ("attention", "link_adjoint", one_number, "shaped as the scores"),
        ("attention", "visible", top_row, "leaves out a part"),
        ("attention", "visible", squares, "linear in it"),
        ("diffraction", "measure_weights", first_unit, "measure_weights that disagrees"),
        ("diffraction", "adjoint_weights", no_adjoint, "adjoint_weights that disagrees"),
        ("diffraction", "adjoint_weights", transposed, "must return m × d"),
    ],
)
def test_a_faulty_method_is_refused_with_its_line(base, method, function, words):
    sound = find("sensing", base).target()
    adjoint = {"adjoint": lambda self, samples, values: sound.adjoint(samples, values)}
    like(base, **{method: function}, **adjoint)
    with pytest.raises(
        QsweepError, match=rf"line {inspect.getsourcelines(function)[1]}: .*{words}"
    ):
        Instance.draw(6, 1, 10, sensing="other")


def test_a_study_with_a_faulty_method_has_no_jobs(tmp_path):
    source = (ROOT / "config/examples/attention.py").read_text("utf-8")
    (path := tmp_path / "head.py").write_text(
        source.replace("self.beta * outputs", "outputs"), "utf-8"
    )
    with pytest.raises(QsweepError, match=r"head.py, line 35: .*link_adjoint"):
        study_of({"d": 30, "sensing": "attention", "beta": 2}, plugins=[str(path)])


def test_half_of_a_pair_of_methods_is_refused_but_a_key_of_that_name_is_not():
    with pytest.raises(
        QsweepError, match=r"has link, so it needs link_adjoint\(self, scores, values\)"
    ):
        like("entries", link=over_samples)
    with pytest.raises(QsweepError, match=r"visible must take \(self, matrix\)"):
        like("entries", visible=raw_values)
    like("entries", __annotations__={"visible": float, "link": str}, visible=0.5, link="2d")
    assert train(Instance.draw(3, 1, 9, sensing="other", link="3d"), max_steps=0).mse > 0


def test_a_coupled_loss_with_a_wrong_slope_is_refused():
    @define.loss
    def row_norms(predictions, labels):
        residuals = predictions - labels
        return np.linalg.norm(residuals, axis=(1, 2)), np.sign(residuals)

    with pytest.raises(QsweepError, match="not the derivative"):
        train(Instance.draw(**HEAD, n=9), loss="row_norms")


def test_keys_as_shares_of_d_and_decay_over_n_in_a_study(tmp_path):
    entry = {"d": [4, 6], "sensing": "bilinear", "length": "0.5d", "init": "gaussian", "seeds": 2}
    entry |= {"engine": "erm", "weight_decay": ["0.5/n", "1 / n", 0.1], "n": [5, 10]}
    sweep(tmp_path, entry, plugins=[EXAMPLES["bilinear"]])
    report_stages.fit(tmp_path, Fit())
    results, runs = qsweep.load(tmp_path), table(tmp_path)
    assert (runs["length"] == runs["d"] // 2).all()
    for rows in (runs, results.cells):
        times_n = (rows["weight_decay_times_n"] / rows["n"]).replace(0, 0.1)
        assert rows["weight_decay"].tolist() == times_n.tolist()
    text = report_stages.summary(tmp_path)
    assert "| 0.5/n" in text
    assert "length" not in text
    row = runs.query("weight_decay_times_n == 1 and n == 5").iloc[0]
    assert results.rerun(row).mse == results.rerun(row, weight_decay=0.2).mse == row["mse"]
    assert sweep(tmp_path, results.config["sweeps"], plugins=[EXAMPLES["bilinear"]]) == 0
    for wrong in ("x/n", "-1/n", "0.5/d"):
        with pytest.raises(QsweepError, match="weight_decay"):
            train(results.instance(row), weight_decay=wrong)
    instance = Instance.draw(4, 1, 9)
    shares, numbers = (train(instance, "erm", loss="huber", knee=k) for k in ("0.1d", 0.4))
    assert np.array_equal(shares.student, numbers.student)


def test_a_study_of_a_blind_sensing_says_so_and_has_its_reports(tmp_path):
    source = (ROOT / "config/examples/bilinear.py").read_text("utf-8").replace("visible", "block")
    (path := tmp_path / "blind.py").write_text(source, "utf-8")
    entry = {"d": 4, "sensing": "bilinear", "length": 2, "init": "gaussian", "seeds": 2}
    entry |= {"engine": "erm", "weight_decay": 0.1, "n_over_d2": [0.2, 0.5]}
    sections = {"plugins": [str(path)], "record": ["mse"]}
    (note,) = resolve(Config.parse({"sweeps": entry, **sections}))[1]
    assert "mse and overlap are left empty" in note
    sweep(tmp_path, entry, **sections)
    assert table(tmp_path)[["mse", "overlap"]].isna().all(axis=None)
    report_stages.fit(tmp_path, Fit())
    report_stages.report(tmp_path, "figures")
    assert "median final population loss" in (tmp_path / "summary.md").read_text("utf-8")
