"""Message passing, against the Bayes-optimal theory and the paper's own form of the iteration."""

import numpy as np
import pytest
from studies import study_of, sweep

import qsweep
from qsweep import Instance, QsweepError, train
from qsweep.analysis.fit_settings import Fit
from qsweep.engines.settings import Training
from qsweep.engines.solvers import message_passing
from qsweep.engines.training.trainer import Trainer
from qsweep.sweep import report_stages
from qsweep.theory.extensive import bayes_mse
from qsweep.theory.noisy_teacher_spectrum import NoisySpectrum


@pytest.mark.parametrize(("kappa_star", "xi"), [(0.5, 2), (0.2, 0.05), (3, 1e3)])
def test_the_denoiser_is_close_to_the_oracle_that_knows_the_teacher(kappa_star, xi):
    teacher = Instance.draw(300, round(300 * kappa_star), 1).teacher
    noise = np.random.default_rng(0).standard_normal((300, 300))
    x, u = np.linalg.eigh(teacher + (xi / 600) ** 0.5 * (noise + noise.T))
    spectrum, oracle = NoisySpectrum(kappa_star, xi), np.einsum("ik,ik->k", u, teacher @ u)
    errors = [np.sum(((u * v) @ u.T - teacher) ** 2) / 300 for v in (spectrum.denoise(x), oracle)]
    assert errors == pytest.approx([spectrum.posterior_mse()] * 2, rel=0.05)
    assert errors[0] < 1.02 * errors[1]


def published_iteration(instance, kappa_star, delta):
    d, sensing = instance.d, instance.operator
    student, g, omega, c, variance = np.eye(d), 0, None, 2 / kappa_star, 2 / kappa_star
    for _ in range(60):
        variance, fresh = (variance + c) / 2, sensing.measure(student) / d**0.5 - c * g
        omega = fresh if omega is None else (omega + fresh) / 2
        g = (instance.labels / d**0.5 - omega) / (delta + variance)
        q = 2 * g @ g / d**2
        spectrum = NoisySpectrum(kappa_star, 1 / (2 * q))
        x, u = np.linalg.eigh(student + len(g) * sensing.adjoint(g) / (q * d**1.5))
        student, c = (u * spectrum.denoise(x)) @ u.T, 2 * spectrum.posterior_mse()
    return student


@pytest.mark.parametrize("sensing", ["rank-one", "centred", "goe"])
def test_it_reaches_the_bayes_error(sensing):
    d, n = (40, 480) if sensing == "goe" else (100, 3000)  # goe is nearer to its limit, and dearer
    instances = [Instance.draw(d, d // 2, n, seed, sensing=sensing, delta=0.5) for seed in (0, 1)]
    runs = qsweep.train_many(instances, "amp")
    assert {run.outcome for run in runs} == {"stalled"}
    assert np.mean([run.mse for run in runs]) == pytest.approx(bayes_mse(0.3, 0.5, 0.5), rel=0.12)
    if sensing != "rank-one":
        gap = runs[0].student - published_iteration(instances[0], 0.5, 0.5)
        assert np.sum(gap**2) / d < 0.01 * runs[0].mse


def test_it_recovers_in_any_units_and_resumes_bit_for_bit():
    run = train(Instance.draw(12, 3, 100), "amp")
    tiny = Instance.draw(12, 3, 100, teacher_scale=1e-3)
    training = Training(engine="amp", threshold=1e-11)
    first, second = Trainer(tiny, training), Trainer(tiny, training)
    for _ in range(10):
        first.advance()
    second.restore(first.snapshot())
    ends = [next(filter(None, iter(trainer.advance, ...))) for trainer in (first, second)]
    assert (run.outcome, ends[0].time) == ("recovered", run.time)
    assert ends[0].student == pytest.approx(1e-3 * run.student)
    assert np.array_equal(ends[0].student, ends[1].student)


def test_with_labels_that_say_nothing_it_gives_the_priors_mean():
    run = train(Instance.draw(20, 10, 240, delta=1e8), "amp")
    assert run.student == pytest.approx(np.eye(20), abs=0.01)


def test_the_damping_adapts_where_a_fixed_one_circles(monkeypatch):
    """Here a gap opens in the spectrum, and the denoiser is steep across it."""
    instance = Instance.draw(60, 18, 2160, seed=1000, delta=0.5)
    run = train(instance, "amp", max_steps=200)
    assert (run.outcome, run.mse) == ("stalled", pytest.approx(bayes_mse(0.6, 0.3, 0.5), rel=0.15))
    monkeypatch.setattr(message_passing.Amp, "_adapt", lambda self, move: None)
    assert train(instance, "amp", max_steps=200).outcome == "unfinished"


@pytest.mark.parametrize(
    ("entry", "reason"),
    [
        ({"teacher": "orthonormal"}, "Gaussian teacher as its prior"),
        ({"spectrum_exponent": 1}, "Gaussian teacher as its prior"),
        ({"teacher_norm": "frobenius"}, "Gaussian teacher as its prior"),
        ({"inputs": "sphere"}, "for Gaussian inputs"),
        ({"covariance_exponent": 1}, "for Gaussian inputs"),
        ({"starts": 2}, "no weight_decay, starts"),
    ],
)
def test_it_is_refused_where_its_prior_is_not_the_teachers(entry, reason):
    with pytest.raises(QsweepError, match=reason):
        study_of({"d": 4, "engine": "amp"} | entry)
    with pytest.raises(QsweepError, match=reason):
        train(Instance.draw(4, 1, 9, **entry), "amp")


def test_it_takes_no_arrays_and_no_decay():
    drawn = Instance.draw(4, 1, 9)
    with pytest.raises(QsweepError, match="must know the teacher's prior"):
        train(Instance(drawn.inputs, drawn.teacher), "amp")
    with pytest.raises(QsweepError, match="no weight_decay"):
        train(drawn, "amp", weight_decay=0.1)


@pytest.mark.slow
def test_a_sweep_draws_it_on_the_bayes_curve(tmp_path):
    grid = {"d": 10, "m_star": 5, "n_over_d2": [0.1, 0.2, 0.6, 0.8], "seeds": 2, "sensing": "goe"}
    sweep(tmp_path, [grid | {"engine": "amp"}, grid | {"engine": "erm", "weight_decay": 0.2}])
    report_stages.fit(tmp_path, Fit())
    results = qsweep.load(tmp_path)
    cells = results.cells.query("engine == 'amp'")
    assert cells["recovered"].tolist() == [0, 0, 1, 1]
    assert (cells["mse_theory"].count(), cells["mse_bayes"].count()) == (0, 4)
    assert results.thresholds.query("engine == 'amp'")["alpha_predicted"].isna().all()
    figure = qsweep.plot.mse(results)
    (axes,) = figure.axes
    assert {"amp", "Bayes-optimal"} <= {text.get_text() for text in figure.legends[0].get_texts()}
    assert any(np.array_equal(line.get_ydata(), cells["mse_mean"]) for line in axes.lines)
