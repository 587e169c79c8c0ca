"""The theory for any spectrum, and a study of a power-law teacher."""

import re

import numpy as np
import pytest
import yaml
from matplotlib.text import Text
from studies import ROOT, study_of, sweep

import qsweep
from qsweep import Instance, QsweepError, train
from qsweep._util.cores_and_memory import cpu_model
from qsweep.analysis.fit_settings import Fit
from qsweep.analysis.predicted_errors import minimiser_errors
from qsweep.store import output_freshness, provenance
from qsweep.sweep import report_stages
from qsweep.theory.extensive import erm_mse, spectrum_mse
from qsweep.theory.finite_d_spectrum import Sample


def power_law(d, exponent=1.25):
    law = np.arange(1.0, d + 1) ** -exponent
    return law * d**0.5 / np.linalg.norm(law)


def test_the_sums_are_those_of_the_definition():
    teacher, draw = power_law(9), np.random.default_rng(0).standard_normal((9, 9))
    noise, expected = (draw + draw.T) / 18**0.5, []
    for sign in (1, -1):
        x, u = np.linalg.eigh(np.diag(teacher) + 0.5 * sign * noise)
        v = np.where(np.arange(9) >= 9 - 4, np.maximum(x - 0.6, 0), 0)
        pairs = sum((v[i] - v[j]) / (x[i] - x[j]) for i in range(9) for j in range(i))
        error = np.sum(((u * v) @ u.T - np.diag(teacher)) ** 2)
        expected.append([(pairs + np.sum(v > 0)) / 81, error / 9])
    found = Sample(teacher, noise[None], xi=0.25).integrals(q=0.6, m=4)
    assert found[:2] == pytest.approx(np.mean(expected, axis=0))


def test_the_published_theory_at_d_400():
    """The public data of WidthQuadraticNetworks."""
    found = [spectrum_mse(power_law(400), 26_515, 0.12282, 0.1, m) for m in (1, 9, 23, None)]
    assert found == pytest.approx([0.25915, 0.02844, 0.04766, 0.05339], rel=0.03)


def test_a_wishart_spectrum_gives_the_theory_of_large_d_in_any_units():
    values = np.linalg.eigvalsh(Instance.draw(200, 100, 1, seed=0).teacher)
    ratios = np.array([0.1, 0.3])
    found = spectrum_mse(values, ratios * 200**2, 0.2, 0.5, m=60)
    assert found == pytest.approx(erm_mse(ratios, 0.5, 0.2, 0.5, kappa=0.3), rel=0.04)
    scaled = spectrum_mse(1e-8 * values[::-1], 4000, 2e-9, 0.5e-16, np.int64(60))
    assert scaled == pytest.approx(1e-16 * found[0], rel=1e-6, abs=0)


def test_the_limits_of_the_theory():
    teacher = power_law(12)
    assert spectrum_mse(teacher, 100, 1e9) == pytest.approx(1)
    assert spectrum_mse(teacher, 1e7, 0, m=2) == pytest.approx(teacher[2:] @ teacher[2:] / 12, 1e-3)
    assert spectrum_mse(teacher, 1000, 0) == spectrum_mse(np.zeros(3), 9, 1) == 0
    # Far from the cone's edge it is least squares, with 78 unknowns and inputs of variance 2.
    assert spectrum_mse([50] * 12, 200, 0, delta=1) == pytest.approx(78 / (200 - 78) / 2, rel=0.05)


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (([1, -1], 9, 1), "no negative eigenvalue"),
        ((np.eye(2), 9, 1), "must list all d"),
        (([1, np.nan], 9, 1), "eigenvalues must be finite"),
        (([1], 0, 1), "n must be finite and at least 1"),
        (([1], 9, "much"), "weight_decay must hold real numbers"),
        (([1], 9, 1, [1, 2]), "delta must be one number"),
        (([1], 9, 1, 0, 0.5), "m must be a whole number"),
    ],
)
def test_bad_arguments_are_named(arguments, reason):
    with pytest.raises(QsweepError, match=reason):
        spectrum_mse(*arguments)


@pytest.mark.parametrize("shape", [{}, {"teacher": "orthonormal"}, {"spectrum_exponent": 2}])
def test_the_frobenius_norm_only_scales_the_teacher(shape):
    plain = Instance.draw(7, 3, 5, **shape).teacher
    teacher = Instance.draw(7, 3, 5, teacher_norm="frobenius", teacher_scale=2, **shape).teacher
    assert teacher == pytest.approx(2 * 7**0.5 * plain / np.linalg.norm(plain))


@pytest.mark.parametrize(
    ("change", "applies"),
    [
        ({}, [False, True]),
        ({"sensing": "goe"}, [True, True]),
        ({"sensing": "goe", "m": 2}, [False, True]),
        ({"spectrum_exponent": None, "teacher_norm": "frobenius"}, [False, True]),
        ({"sensing": "rank-one"}, [False, False]),
        ({"weight_decay": 0}, [False, False]),
        ({"inputs": "sphere"}, [False, False]),
        ({"covariance_exponent": 1}, [False, False]),
    ],
)
def test_theory_is_left_out_where_it_fails(change, applies):
    entry = {"d": 6, "m_star": 6, "spectrum_exponent": 1, "sensing": "centred", "weight_decay": 1}
    (group,) = study_of(entry | change).groups
    errors = minimiser_errors(group.ensemble, group.training, [0, 1, 2], np.array([36.0, 100.0]))
    assert (errors > 0).tolist() == applies


MODEL = {"sensing": "goe", "spectrum_exponent": 1.25, "teacher_norm": "frobenius", "delta": 0.1}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder, shared = tmp_path_factory.mktemp("scaling"), {"d": 12, "m_star": 12, "seeds": 5}
    sizes = {"start": 400, "stop": 4000, "per_decade": 3}
    grids = [{"n": sizes, "weight_decay": [0.01, 1]}, {"n": 400, "m": [1, 2, 4, 48]}]
    training = {"engine": "erm", "weight_decay": 0.01}
    sweep(folder, [shared | grid for grid in grids], model=MODEL, training=training)
    report_stages.fit(folder, Fit())
    return qsweep.load(folder)


def test_runs_follow_the_theory_at_their_own_d_and_width(results):
    cells = results.cells
    assert cells["mse_mean"].to_numpy() == pytest.approx(cells["mse_theory"].to_numpy(), rel=0.2)
    (cell,) = cells.query("m == 2").itertuples()
    assert cell.mse_theory == pytest.approx(spectrum_mse(power_law(12), 400, 0.01, 0.1, 2))
    assert cells["mse_bayes"].isna().all()


def test_the_summary_and_the_figure_give_exponents_and_the_best_decay(results):
    report_stages.summary(results.folder)
    text = re.sub(" +", " ", (results.folder / "summary.md").read_text())
    fit = qsweep.fit_exponent(results.runs.query("m == 12 and weight_decay == 0.01"))
    assert fit.ci_low < np.log10((400 - 78) / (4000 - 78)) < fit.ci_high  # as least squares
    assert f"| 0.01 | n = 400 to 4000 | {fit.exponent:.3f} | {fit.ci_low:.3f} to " in text
    assert re.search(r"m = 1 to 48 .* not a power law", text)  # it levels off at m = d
    assert all(f"| {n} | 0.01° |" in text for n in (400, 862, 1857, 4000))
    figure = qsweep.plot.scaling(results)
    assert {(a.get_xscale(), a.get_yscale()) for a in figure.axes} == {("log", "log")}
    words = {text.get_text() for text in figure.findobj(Text)}
    verdict = f"{fit.exponent:.3f} ± {fit.ci_high - fit.exponent:.3f}".replace("-", "−")
    assert {f"0.01: {verdict}", f"best: {verdict}", "theory"} <= words
    assert "† not a power law: only the mean slope" in words


@pytest.mark.parametrize("name", ["final_loss", "final_spectrum", "width", "double_descent"])
def test_a_power_law_gets_logarithmic_axes(results, name):
    chosen = {"weight_decay": 0.01} if name == "width" else {"m": 12}
    figure = getattr(qsweep.plot, name)(results, **chosen)
    assert {(a.get_xscale(), a.get_yscale()) for a in figure.axes} == {("log", "log")}
    labels = [text.get_text() for text in figure.legends[0].get_texts()]
    assert ("the minimiser, in theory" in labels) == (name in ("width", "double_descent"))
    assert "Bayes-optimal" not in labels


def lowest_rows(results):
    curves = results.curves.dropna(subset="population_loss")
    best = curves.loc[curves.groupby(["group", "n", "seed"])["population_loss"].idxmin()]
    return results.runs.merge(best, on=["group", "n", "seed"], suffixes=["", "_least"])


def test_the_best_early_stop(tmp_path):
    entry = {"d": 6, "m_star": 6, "n": 24, "label_noise": 3, "max_time": 300, "seeds": 3}
    sweep(tmp_path, [entry, entry | {"learning_rate": 1e9}])
    new, old = qsweep.load(tmp_path), qsweep.load(ROOT / "tests/data/tables-1")
    for results in (new, old):
        rows = lowest_rows(results)
        assert len(rows) == len(results.runs)
        assert rows["best_loss"].tolist() == rows["population_loss_least"].tolist()
        assert rows["best_time"].tolist() == rows["time_least"].tolist()
    first = new.runs.query("learning_rate < 1").iloc[0]
    assert 0 < first["best_time"] < 10 and first["best_loss"] < first["population_loss"] / 2
    run = train(Instance.draw(6, 6, 24, 0, label_noise=3), max_time=300)
    assert (run.best_loss, run.best_time) == (first["best_loss"], first["best_time"])


def test_a_summary_says_what_computed_it(results, tmp_path):
    report_stages.summary(results.folder)
    text = (results.folder / "summary.md").read_text().partition("## To cite this study")[2]
    named = [
        qsweep.__version__,
        output_freshness.source_hash()[:16],
        f"numpy {np.__version__}",
        cpu_model(),
    ]
    assert [name for name in ["everything", *named] if name not in text] == []
    citation = yaml.safe_load((ROOT / "CITATION.cff").read_text(encoding="utf-8"))
    assert citation["version"] == qsweep.__version__

    entry = {"d": 2, "n": 4, "seeds": 1, "certify": False}
    with pytest.MonkeyPatch.context() as patch:
        elsewhere = {"packages": {"qsweep": "0.1.0", "numpy": "1.0"}}
        patch.setattr(provenance, "here", lambda: elsewhere)
        sweep(tmp_path, entry)
    for seeds, old in [([0, 1], True), ([1], False)]:
        sweep(tmp_path, entry | {"seeds": seeds})
        report_stages.fit(tmp_path, Fit())
        report_stages.summary(tmp_path)
        text = re.sub(" +", " ", (tmp_path / "summary.md").read_text())
        assert ("| 0.1.0 | not recorded | numpy 1.0 | not recorded |" in text) == old
