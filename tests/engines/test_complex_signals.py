"""Complex runs, against complex NumPy."""

import numpy as np
import pytest
from oracle import gram
from studies import PLUGIN, ROOT, study_of, sweep, table

import qsweep
from qsweep import Instance, QsweepError, define, train
from qsweep.analysis.fit_settings import Fit
from qsweep.plugins.source_bundle import Bundle
from qsweep.sweep import report_stages

SOLVERS = str(ROOT / "config/examples/solvers.py")


def normals(seed, *shape):
    return np.random.default_rng(seed).standard_normal((*shape, 2)).view(complex)[..., 0] / 2**0.5


def descend(instance, rate, steps):
    """B ← B + ηGB, with A = BBᴴ and G = (1/n) Σ r·xxᴴ."""
    x, b = instance.inputs, instance.weights.conj().T / len(instance.weights) ** 0.5
    labels = np.einsum("ki,ij,kj->k", x.conj(), instance.teacher, x).real
    for _ in range(steps):
        products = x.conj() @ b
        residuals = labels - (np.abs(products) ** 2).sum(axis=1)
        b = b + rate * x.T @ (residuals[:, None] * products) / len(x)
    return b.conj().T


@pytest.mark.parametrize(("d", "m"), [(5, 1), (5, 3), (5, 5), (5, 8), (32, 1), (32, 2)])
def test_descent_is_that_of_a_complex_loop(d, m):
    instance = Instance.draw(d, 2, 5 * d, field="complex", m=m, init="gaussian")
    names = ["mse", "overlap", "eigenvalues", "student", "weights"]
    run = train(
        instance,
        "gd-exact",
        learning_rate=0.02 / d,
        max_steps=500,
        record=names,
        record_times=4 / d,
    )
    assert np.abs(run.weights - descend(instance, 0.02 / d, 500)).max() < 1e-10
    assert run.student == pytest.approx(gram(run.weights), abs=1e-12)
    assert run.spectrum == pytest.approx(np.linalg.eigvalsh(run.student)[::-1], abs=1e-10)
    error = run.student - instance.teacher
    assert run.population_loss == pytest.approx(
        (np.trace(error @ error) + np.trace(error) ** 2) / 2
    )
    row, earlier = run.trajectory.iloc[0], descend(instance, 0.02 / d, 200)
    student, teacher, norm = gram(earlier), instance.teacher, np.linalg.norm
    wanted = [
        norm(student - teacher) ** 2 / d,
        np.vdot(student, teacher).real / norm(student) / norm(teacher),
    ]
    wanted += [np.linalg.eigvalsh(student)[::-1], student, earlier]
    for name, value in zip(names, wanted, strict=True):
        assert row[name] == pytest.approx(value, abs=1e-9), name


@pytest.mark.parametrize("model", [{}, {"inputs": "sphere"}, {"covariance_exponent": 1}], ids=str)
def test_the_population_loss_is_the_mean_over_fresh_inputs(model):
    instance = Instance.draw(3, 2, 200_000, field="complex", **model)
    x, student = instance.inputs, gram(normals(0, 2, 3))
    assert x.T @ x.conj() / len(x) == pytest.approx(instance.covariance, abs=0.02)
    assert x.T @ x / len(x) == pytest.approx(np.zeros((3, 3)), abs=0.02)
    assert instance.population_loss(student) == pytest.approx(
        instance.train_loss(student), rel=0.02
    )


def test_the_hessian_is_over_real_and_imaginary_parts(torch):
    instance = Instance.draw(2, 1, 9, field="complex", init="gaussian")
    x, labels = torch.tensor(instance.inputs), torch.tensor(instance.labels)

    def loss(parts):
        return (
            ((x @ torch.view_as_complex(parts).T).abs().square().sum(1) - labels) ** 2
        ).mean() / 2

    start = torch.view_as_real(torch.tensor(instance.weights / 2**0.5))
    wanted = np.linalg.eigvalsh(
        torch.autograd.functional.hessian(loss, start).reshape(8, 8).numpy()
    )
    assert train(instance, max_steps=0, record="hessian").trajectory["hessian"][0] == pytest.approx(
        wanted[:3]
    )


def test_a_second_unit_that_grows_late_is_no_stall():
    model = {
        "field": "complex",
        "m": 2,
        "init": "gaussian",
        "spectrum": [1, 0.1],
        "init_scale": 1e-30,
    }
    assert train(Instance.draw(3, 2, 60, **model), "flow").outcome == "recovered"


def test_the_optimal_spectral_start_has_the_predicted_cosine():
    for alpha, cosine in [(2, 0.584), (4, 0.857)]:
        model = {"field": "complex", "m": 1, "init": "optimal-spectral"}
        drawn = [Instance.draw(100, 1, 100 * alpha, seed, **model) for seed in range(12)]
        found = [train(one, max_steps=0, learning_rate=1).overlap ** 0.5 for one in drawn]
        assert np.mean(found) == pytest.approx(cosine, abs=3 * np.std(found) / 11**0.5)
        assert (
            0.8
            < np.mean([np.trace(gram(one.weights)) / one.teacher.trace() for one in drawn]).real
            < 1.2
        )


def test_own_complex_arrays_with_and_without_a_teacher():
    mixing = normals(3, 4, 4) + 2 * np.eye(4)
    x, teacher = normals(0, 300, 4) @ mixing.T, gram(normals(1, 1, 4))
    labels = np.einsum("ki,ij,kj->k", x.conj(), teacher, x).real
    taught = Instance(x.tolist(), teacher.astype(np.complex64), covariance=mixing @ mixing.conj().T)
    assert taught.labels == pytest.approx(labels, rel=1e-4)
    assert taught.population_loss(np.eye(4)) == pytest.approx(taught.train_loss(np.eye(4)), rel=0.3)
    assert qsweep.certify(Instance(x[:15], teacher, covariance=taught.covariance)).unique
    for engine in ("flow", "erm"):
        assert train(taught, engine).student == pytest.approx(teacher, abs=0.01)
        split = {"labels": labels[:40], "test_inputs": x[40:], "test_labels": labels[40:]}
        run = train(Instance(x[:40], **split, m=1, init="spectral"), engine, record="weights")
        assert (run.outcome, run.mse, run.weights.shape) == ("fitted", None, (1, 4))
        assert run.student == pytest.approx(teacher, abs=1e-6)
        assert run.population_loss < 1e-10 < run.curve[0, 2]
    with pytest.warns(qsweep.InputLawWarning, match="complex gaussian"):
        Instance(2**0.5 * normals(0, 300, 4), teacher)
    with pytest.raises(QsweepError, match="teacher must be a Hermitian matrix"):
        Instance(x, teacher + 1j * np.eye(4))
    with pytest.raises(QsweepError, match=r"labels must be .* real"):
        Instance(x, labels=labels + 1j)


@pytest.mark.parametrize(
    "setting",
    [
        {"sensing": "centred"},
        {"sensing": "outer"},
        {"inputs": "rademacher"},
        {"teacher": "spiked"},
        {"engine": "amp"},
    ],
    ids=str,
)
def test_a_setting_with_no_complex_form_is_refused_by_name(setting):
    with pytest.raises(QsweepError, match=f"{next(iter(setting.values()))} is for real signals"):
        study_of({"d": 4, "field": "complex"} | setting, plugins=[PLUGIN])


def test_plugins_see_complex_arrays():
    Bundle.read([SOLVERS])
    instance = Instance.draw(16, 1, 120, field="complex", m=1, init="spectral")
    for engine in ("wirtinger_flow", "gerchberg_saxton"):
        assert train(instance, engine).outcome == "recovered"

    @define.observable
    def corner(student, instance):
        return (student - instance.teacher)[0, 1].imag

    @define.estimator
    def unconjugated(instance):
        return instance.weights.T @ instance.weights

    run = train(instance, max_steps=3, record="corner")
    assert run.trajectory["corner"].iloc[-1] == (run.student - instance.teacher)[0, 1].imag
    with pytest.raises(QsweepError, match="must return a Hermitian matrix"):
        train(instance, "unconjugated")


def test_a_study_of_both_fields_and_both_criteria(tmp_path):
    both = {"d": 4, "field": ["real", "complex"], "engine": "flow", "n": [5, 8, 11, 14], "seeds": 6}
    assert sweep(tmp_path, both) == 48
    entries = [both | {"certify": ["unique", "Least-Trace"]}]
    entries += [
        both | {"weight_decay": 1e-6, "certify": "least-trace", "seeds": 8, "record": "student"}
    ]
    assert sweep(tmp_path, entries) == 64
    report_stages.fit(tmp_path, Fit())
    results, runs = qsweep.load(tmp_path), table(tmp_path)
    plain, decayed = (runs[runs["weight_decay"] == decay] for decay in (0, 1e-6))
    assert ((plain["outcome"] == "recovered") == plain["unique"]).all()
    assert ((decayed["mse"] < 1e-3) == decayed["least_trace"]).mean() > 0.95
    assert (plain["least_trace"] > plain["unique"]).any()
    certificates = results.certificates.query("field == 'complex'")
    instances = [Instance.draw(4, 1, 18, seed, field="complex") for seed in range(8)]
    sizes = [qsweep.unique_threshold(one, criterion="least-trace") for one in instances]
    assert certificates["n_least_trace"].tolist() == sizes
    assert certificates["n_unique"].isna().tolist() == [False] * 6 + [True] * 2
    last = results.thresholds.query("field == 'complex' and weight_decay > 0").iloc[0]
    assert last["alpha_least_trace"] == np.median(sizes) / 4
    row = decayed.query("field == 'complex'").iloc[-1]
    assert np.array_equal(
        results.rerun(row).student,
        results.trajectories.query("field == 'complex'")["student"].iloc[-1],
    )
    assert "least trace" in report_stages.summary(tmp_path)
    assert sweep(tmp_path, results.config["sweeps"]) == 0
    legend = qsweep.plot.phase_diagram(results).legends[0]
    assert "least trace" in " ".join(text.get_text() for text in legend.texts)


def test_a_plugins_own_key_called_field_goes_on_working(tmp_path):
    (path := tmp_path / "tilt.py").write_text(
        "from qsweep import define\n@define.loss\ndef tilted(p, y, *, field=0.0):\n"
        "    return (p - y) ** 2 / 2 + field * p, p - y + field\n"
    )
    entry = {"d": 3, "n": [4, 8], "seeds": 2, "engine": "erm"}
    sweep(tmp_path, [entry, entry | {"loss": "tilted", "field": [0.1, 0.2]}], plugins=[str(path)])
    report_stages.fit(tmp_path, Fit())
    results = qsweep.load(tmp_path)
    assert results.thresholds["field"].fillna(0).tolist() == [0, 0.1, 0.2]
    assert results.rerun(results.runs.iloc[-1]).mse == results.runs["mse"].iloc[-1]
    assert "| 0.2" in report_stages.summary(tmp_path)
    assert report_stages.page(tmp_path).exists()
