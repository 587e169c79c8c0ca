"""The theory of extensive width, and studies in its units."""

import math

import numpy as np
import pytest
from matplotlib.text import Text
from studies import study_of, sweep, table

from qsweep import Instance, QsweepError, plot, train
from qsweep.analysis.fit_settings import Fit
from qsweep.figures import phase_diagram_figure
from qsweep.figures.figure_registry import FIGURES
from qsweep.store.result_tables import Results
from qsweep.sweep import report_stages
from qsweep.theory import extensive, thresholds
from qsweep.theory.noisy_teacher_spectrum import NoisySpectrum


@pytest.mark.parametrize(
    ("function", "arguments", "value"),
    [
        (extensive.bayes_mse, ([0.1, 0.2, 0.3, 0.375], 0.5), [1.4474, 0.7844, 0.2563, 0]),
        (extensive.bayes_mse, (0.3, 0.5, 0.5), 0.6714),
        (extensive.erm_mse, (0.3, 0.5, 0.2), 0.4342),
        (extensive.erm_mse, (0.3, 0.3, 0.2, 0.5), 0.7203),
        (extensive.erm_mse, (0.32, 0.3, 0.02, 0.5, 0.4), 1.7193),
        (extensive.interpolation_threshold, (0.2, 0.5), 0.2946),
        (extensive.interpolation_threshold, (0.5, 0.5), 0.3236),
        (extensive.interpolation_threshold, (1, 0.5), 0.3447),
        (extensive.recovery_threshold, (0.1, 1, True), 0.1576),
        (extensive.recovery_threshold, (0.3, 1, True), 0.3272),
        (extensive.recovery_threshold, (0.5, 1, True), 0.4222),
        (extensive.recovery_threshold, (0.1,), 0.2975),
        (extensive.recovery_threshold, (0.3,), 0.3775),
        (extensive.recovery_threshold, (0.5,), 0.4375),
    ],
)
def test_reference_values(function, arguments, value):
    assert function(*arguments) == pytest.approx(value, rel=1e-3)


@pytest.mark.parametrize("kappa_star", [0.01, 0.3, 1, 1.05, 5])
@pytest.mark.parametrize("xi", [1e-7, 1e-3, 0.05, 1, 300])
def test_the_noisy_spectrum_has_the_moments_of_a_free_sum(kappa_star, xi):
    x, weights, _ = NoisySpectrum(kappa_star, xi).above(-np.inf)
    moments = [weights @ x**k for k in range(3)]
    assert moments == pytest.approx([1, 1, 1 + 1 / kappa_star + xi], rel=2e-4)


def test_the_transform_is_the_root_that_numpy_finds():
    rng = np.random.default_rng(0)
    for kappa, xi in 10 ** rng.uniform([-3, -9], [3, 4], (100, 2)):
        spectrum = NoisySpectrum(kappa, xi)
        inside = rng.choice(spectrum.above(-np.inf)[0], 5)
        for x, g in zip(inside, spectrum.transform(inside), strict=True):
            roots = np.roots([xi, -xi * kappa - x, 1 - kappa + kappa * x, -kappa])
            assert g == pytest.approx(roots[roots.imag.argmax()], rel=1e-7)
        assert not spectrum.transform(spectrum.edges[[0, -1]] + [-0.1, 0.1]).imag.any()


@pytest.mark.parametrize("kappa_star", [0.05, 0.5, 1, 3])
def test_limits_and_order(kappa_star):
    assert extensive.bayes_mse(1e-6, kappa_star) == pytest.approx(1 / kappa_star, rel=1e-3)
    assert extensive.erm_mse(0.3, kappa_star, 1e5) == pytest.approx(1 + 1 / kappa_star)
    assert extensive.erm_mse(1e3, kappa_star, 0, 2) < 1e-3
    edge = extensive.recovery_threshold(kappa_star, regularised=True)
    assert edge == pytest.approx(
        thresholds.statistical_dimension(4000, 4000 * kappa_star) / 16e6, 1e-2
    )
    assert (
        extensive.erm_mse(1.02 * edge, kappa_star, 0)
        < 1e-6
        < extensive.erm_mse(0.95 * edge, kappa_star, 0)
    )
    rng = np.random.default_rng(0)
    for a, decay, delta, kappa in np.exp(rng.uniform([-4, -7, -5, -3], [1, 2, 2, 1], (10, 4))):
        least = extensive.bayes_mse(a, kappa_star, delta)
        assert 0 < least < extensive.erm_mse(a, kappa_star, decay, delta, kappa) < math.inf


@pytest.mark.slow
@pytest.mark.parametrize(("m", "delta"), [(120, 0), (24, 0.5)])
def test_the_minimiser_and_its_spectrum_follow_the_theory(m, delta):
    model = {"sensing": "centred", "m": m, "delta": delta, "init": "gaussian"}
    instances = [Instance.draw(120, 60, 4320, seed, **model) for seed in range(3)]
    runs = [train(instance, "erm", weight_decay=0.3) for instance in instances]
    arguments = 0.3, 0.5, 0.3, delta, m / 120
    assert np.mean([r.mse for r in runs]) == pytest.approx(extensive.erm_mse(*arguments), rel=0.06)
    x, values = np.linspace(0, 8, 4001), np.concatenate([run.spectrum for run in runs])
    density = extensive.erm_spectrum(x, *arguments)
    for level in (0.05, 1, 2, 3):
        assert np.mean(values > level) == pytest.approx(density[x > level].sum() * x[1], abs=0.015)


@pytest.mark.parametrize("bad", [-1, "much", math.nan])
def test_bad_arguments_are_named(bad):
    with pytest.raises(QsweepError, match="delta must be a number"):
        extensive.erm_mse(0.3, 0.5, 0.1, bad)


def test_delta_is_noise_that_follows_d():
    (one, two) = study_of({"d": [4, 9], "delta": 0.25}).groups
    assert (one.ensemble.label_noise, two.ensemble.label_noise) == (1, 1.5)
    assert one.key == study_of({"d": 4, "label_noise": 1}).groups[0].key


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ({"delta": 1, "label_noise": 1}, "label_noise or delta"),
        ({"delta": -1}, "delta"),
        ({"max_time": 1, "max_steps": 1}, "max_steps or max_time"),
        ({"starts": 2, "init": "identity"}, "all starts would be the same"),
        ({"sensing": "goe", "inputs": "sphere"}, "no sphere inputs"),
        ({"sensing": "centred", "train": False}, "certificates are for rank-one"),
        ({"sensing": "gue"}, "'rank-one', 'centred' or 'goe'"),
    ],
)
def test_contradictions_are_refused(entry, words):
    with pytest.raises(QsweepError, match=words):
        study_of({"d": 4} | entry)


def test_starts_report_the_mean_of_their_students():
    instance = Instance.draw(8, 4, 14, m=4, starts=5)
    singles = [train(instance.start(k), "flow") for k in range(5)]
    run, first = train(instance, "flow"), Instance.draw(8, 4, 14, m=4, init="gaussian")
    assert np.array_equal(singles[0].student, train(first, "flow").student)
    assert run.student == pytest.approx(np.mean([single.student for single in singles], axis=0))
    assert run.mse < min(single.mse for single in singles)
    assert run.population_loss == pytest.approx(instance.population_loss(run.student))
    assert (run.outcome, run.optimal) == ("overfit", True)


def words(pages):
    return " ".join(text.get_text() for page in pages for text in page.findobj(Text))


@pytest.mark.slow
@pytest.mark.parametrize("sensing", ["centred", "goe"])
def test_a_sensing_has_its_own_grid_and_theory_and_no_certificates(tmp_path, sensing):
    sweep(tmp_path, {"d": 12, "m_star": [3, 6], "sensing": sensing, "seeds": 15, "engine": "flow"})
    report_stages.fit(tmp_path, Fit(bootstrap=0))
    found = table(tmp_path, "thresholds")
    assert found["alpha_half"].tolist() == pytest.approx(found["alpha_predicted"], rel=0.08)
    assert found[["alpha_paper", "alpha_unique"]].isna().all(axis=None)
    assert found["note"].str.contains("certificates are for rank-one").all()
    assert table(tmp_path, "certificates").empty
    results = Results(tmp_path)
    text = words(phase_diagram_figure.phase_diagram(results.thresholds, results.cells).pages())
    assert "centred or GOE" in text
    assert "conjecture" not in text


@pytest.mark.slow
def test_a_study_in_the_fields_units(tmp_path):
    shared = {"sensing": "centred", "engine": "erm", "m_star": "0.5d", "seeds": 3}
    ratios = {"n_over_d2": [0.125, 0.25, 0.375, 0.5]}
    entries = [
        {"d": [8, 16], "weight_decay": 0.2, "delta": [0, 0.5], **ratios},
        {"d": 16, "weight_decay": 0.2, "m": [2, 4], "n_over_d2": 0.25},
        {"d": 8, "weight_decay": 0.4, "teacher_scale": 2, "delta": 2, "n_over_d2": 0.25},
        {"d": 8, "starts": [1, 3], "init": "gaussian", "max_steps": 500, "n_over_d2": [0.25, 1]},
    ]
    sweep(tmp_path, [shared | entry for entry in entries])
    report_stages.fit(tmp_path, Fit())
    runs, cells = table(tmp_path), table(tmp_path, "cells")
    chosen = "d == 8 and n == 16 and weight_decay == 0.2 and delta == 0.5"
    own, (cell,) = runs.query(chosen), cells.query(chosen).itertuples()
    assert own["mse"].tolist() == pytest.approx((own["population_loss"] / 8).tolist())
    assert (cell.n_over_d2, cell.diverged) == (0.25, 0)
    assert (cell.mse_mean, cell.mse_error) == pytest.approx((own["mse"].mean(), own["mse"].sem()))
    assert cell.mse_theory == pytest.approx(extensive.erm_mse(0.25, 0.5, 0.2, 0.5))
    assert cell.mse_bayes == pytest.approx(extensive.bayes_mse(0.25, 0.5, 0.5))
    (scaled,) = cells.query("teacher_scale == 2").itertuples()
    assert scaled.mse_theory == pytest.approx(4 * cell.mse_theory)
    assert scaled.mse_mean == pytest.approx(4 * cell.mse_mean, rel=1e-3)
    assert set(table(tmp_path, "thresholds")["status"]) == {"no dynamics"}
    results = Results(tmp_path)
    drawn = {n: words([getattr(plot, n)(results)]) for n in FIGURES["extensive_figures"]}
    assert all(drawn.values())
    assert "mean mse" in report_stages.summary(tmp_path)
