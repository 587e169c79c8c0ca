"""NumPy and pandas values mean what they look like."""

import itertools
import json
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
from studies import study_of

import qsweep
from qsweep import Instance, QsweepError
from qsweep._util.python_values import before_float32, plain
from qsweep.sweep.config import config_of
from qsweep.sweep.grid import resolve
from qsweep.sweep.yaml_reader import parse_yaml
from qsweep.theory import cones, extensive, population, thresholds
from qsweep.theory.lotka_volterra import LotkaVolterra
from qsweep.workflow import run_study

F32 = np.float32


def sizes(**entry):
    return study_of(entry).groups[0].blocks[0].sizes


def masked(values):
    return np.ma.array(values, mask=np.arange(np.size(values)).reshape(np.shape(values)) == 1)


@pytest.mark.parametrize(
    ("given", "clean"),
    [
        ({"alpha": np.linspace(1, 4, 7)}, {"alpha": [1, 1.5, 2, 2.5, 3, 3.5, 4]}),
        ({"alpha": F32(2.3), "weight_decay": F32(0.1)}, {"n": 23, "weight_decay": 0.1}),
        ({"alpha": F32([2.3, 0.7]).tolist()}, {"n": [7, 23]}),
        ({"alpha": np.float16([2.1, 0.3]), "m": np.array(3)}, {"n": [3, 21], "m": 3}),
        (
            {"alpha": (k / 2 for k in (2, 3)), "seeds": iter([4, 2])},
            {"n": [10, 15], "seeds": [2, 4]},
        ),
        ({"alpha": np.ma.array([1, 2]), "seeds": np.array(3)}, {"n": [10, 20], "seeds": 3}),
        ({"alpha": Fraction(3, 2), "certify": np.False_}, {"n": 15, "certify": False}),
        ({"label_noise": pd.Series([0.1, 0.3], [7, 8], F32)}, {"label_noise": [0.1, 0.3]}),
        ({"threshold": pd.Series([0.1], dtype="Float32")}, {"threshold": 0.1}),
        ({"engine": np.array(["gd", "flow"])}, {"engine": ["gd", "flow"]}),
        ({"d": np.geomspace(4, 32, 4), "n": np.uint8(9)}, {"d": [4, 8, 16, 32], "n": 9}),
        ({"n": np.arange(0.1, 0.75, 0.1) * 10}, {"n": range(1, 8)}),
        ({"alpha": {"start": 0.1, "stop": 0.7 - 0.4, "step": 0.1}}, {"n": [1, 2, 3]}),
        (
            {"m_star": 2, "spectrum": F32([[2, 0.1], [3, 0.7]])},
            {"m_star": 2, "spectrum": [[2, 0.1], [3, 0.7]]},
        ),
        (
            {"m_star": 2, "spectrum": [np.array([2, 1]), (3, 1), range(4, 6)]},
            {"m_star": 2, "spectrum": [[2, 1], [3, 1], [5, 4]]},
        ),
    ],
)
def test_the_caller_and_the_workflow_read_the_clean_study(given, clean):
    config, values = run_study._config({"sweeps": {"d": 10} | given})
    read_back = config_of(parse_yaml(run_study._to_json(values), "config"))
    expected = study_of({"d": 10} | clean).to_dict()
    assert resolve(config)[0].to_dict() == resolve(read_back)[0].to_dict() == expected


def test_rounding_noise_loses_no_sample():
    assert sizes(d=10, n_over_d2=np.linspace(0.05, 0.6, 12)) == list(range(5, 65, 5))
    rng = np.random.default_rng(0)
    for _ in range(60):
        d, first, step, count = rng.choice([20, 100]), *rng.integers(1, [60, 9, 40])
        wanted, kind = first + step * np.arange(count), rng.choice([F32, float])
        for alpha in (
            np.linspace(kind(first / d), kind(wanted[-1] / d), count),
            np.arange(first / d, (wanted[-1] + 0.5) / d, step / d, dtype=kind),
        ):
            assert sizes(d=d, alpha=alpha) == wanted.tolist()
        assert sizes(d=d + 1, n_over_d2=wanted / (d + 1) ** 2) == wanted.tolist()


def test_typed_numbers_keep_their_sizes_and_settings_their_identity():
    assert sizes(d=10, alpha=[1.9999999, "2.99999999999", 3.35]) == [19, 29, 33]
    assert sizes(d=3, alpha=0.666666666666) == [1]
    assert sizes(d=512, n_over_d2=np.arange(78_000, 79_000) / 512**2) == list(range(78_000, 79_000))
    (group,) = study_of({"d": 3, "weight_decay": 0.1 + 0.2}).groups
    assert group.training.weight_decay == 0.1 + 0.2
    assert [before_float32(x) for x in (float(F32(2.3)), 1 / 4096, 1e300)] == [2.3, 1 / 4096, 1e300]
    assert json.dumps(plain({"a": F32([1.2345678, 1e-7])})) == '{"a": [1.2345678, 1e-07]}'


@pytest.mark.parametrize(
    ("entry", "reason"),
    [
        ({"seeds": range(10**9)}, "seeds: a study may have at most 20,000,000 runs"),
        ({"n": range(1, 10**30)}, "n: may have at most 1,000,000 values"),
        ({"alpha": itertools.count(1)}, "alpha: may have at most 1,000,000"),
        ({"spectrum": np.broadcast_to(1.0, (10**6, 10**6))}, "spectrum: may have at most"),
        ({"n": 9.001}, "n: must be a whole number"),
        ({"alpha": masked([1.0, 2.0])}, "alpha: has masked entries"),
        ({"weight_decay": [0.1, np.ma.masked]}, "weight_decay: has masked entries"),
        ({"certify": masked([True, False])}, "certify: has masked entries"),
        ({"d": np.True_}, "d: must be a number"),
        ({"alpha": np.array([1j])}, "alpha: must hold numbers or names, not complex"),
    ],
)
def test_a_refusal_names_the_key_and_writes_nothing(tmp_path, entry, reason):
    with pytest.raises(QsweepError, match=reason):
        qsweep.run({"sweeps": {"d": 4} | entry, "output": tmp_path})
    assert not list(tmp_path.iterdir())


def test_draws_and_training_take_numpy_values():
    one = Instance.draw(np.array(3), np.int8(2), F32(12), np.uint64(5), spectrum=F32([2.3, 0.1]))
    other = Instance.draw(3, 2, 12, 5, spectrum=[2.3, 0.1])
    assert np.array_equal(one.labels, other.labels)
    runs = [
        qsweep.train(one, learning_rate=rate, max_steps=steps, record=names, record_times=times)
        for rate, steps, names, times in [
            (np.array(0.01, F32), F32(90), np.array(["mse"]), pd.Series(F32([0.1, 0.7]))),
            (0.01, 90, "mse", [0.1, 0.7]),
        ]
    ]
    assert np.array_equal(runs[0].student, runs[1].student)
    assert list(runs[0].trajectory["time"]) == list(runs[1].trajectory["time"]) == [0.1, 0.7]
    with pytest.raises(QsweepError, match="record_times: may have at most"):
        qsweep.train(one, record="mse", record_times=range(10**12))


def test_masked_data_are_refused_and_other_forms_are_read():
    inputs = np.random.default_rng(0).normal(size=(40, 3))
    labels = inputs[:, 0] ** 2
    for name, arguments in [
        ("labels", {"inputs": inputs, "labels": masked(labels)}),
        ("inputs", {"inputs": list(masked(inputs)), "labels": labels}),
        ("teacher", {"inputs": inputs, "teacher": masked(np.eye(3))}),
        ("weights", {"inputs": inputs, "labels": labels, "weights": masked(np.eye(3))}),
    ]:
        with pytest.raises(QsweepError, match=f"{name} has masked entries"):
            Instance(**arguments)
    with pytest.raises(QsweepError, match="labels may have at most 10,000,000 rows"):
        Instance(inputs, labels=range(10**12))
    for given in (np.ma.array(labels), pd.Series(labels), iter(labels)):
        assert np.array_equal(Instance(pd.DataFrame(inputs), labels=given).labels, labels)
    assert np.array_equal(Instance(iter(inputs), iter(np.eye(3))).teacher, np.eye(3))


@pytest.mark.parametrize("alphas", [np.linspace(2.2, 4, 7), np.arange(7, 14) / 3])
def test_sizes_that_went_through_float32_are_the_same_cells(alphas):
    alpha, seed = np.repeat(alphas, 20), np.tile(np.arange(20), 7)
    time = 100 / (alpha - 2) ** 2 * np.random.default_rng(0).lognormal(0, 0.3, len(alpha))
    clean = qsweep.fit_threshold({"alpha": alpha, "seed": seed, "time": time})
    mixed = {"alpha": np.where(seed % 2, alpha.astype(F32), alpha), "seed": seed, "time": time}
    found = qsweep.fit_threshold(mixed)
    assert (found.points, found.alpha_c, found.ci_low) == (7, clean.alpha_c, clean.ci_low)
    slopes = (qsweep.fit_exponent(t, "alpha", "time") for t in (mixed, mixed | {"alpha": alpha}))
    assert len({(fit.exponent, fit.ci_low) for fit in slopes}) == 1
    with pytest.raises(QsweepError, match="time has masked entries"):
        qsweep.fit_threshold(mixed | {"time": np.ma.masked_greater(time, 500)})


def test_theory_takes_numpy_values():
    assert thresholds.paper_samples(np.uint8(200), np.uint8(3)) == 794
    assert thresholds.statistical_dimension(np.array(8), 2) == thresholds.statistical_dimension(
        8, 2
    )
    assert thresholds.limit(np.array(2.3, F32)) == thresholds.limit(2.3)
    assert cones.expected_rays(np.int8(100), np.int8(60)) == cones.expected_rays(100, 60)
    assert LotkaVolterra(np.int8(120), np.array(9)).dip_time() == 111 / (2 * 11 * 113)
    errors = extensive.bayes_mse(pd.Series(F32([0.1, 0.3])), kappa_star=np.float16(0.3))
    assert errors.tolist() == [extensive.bayes_mse(a, 0.3) for a in (0.1, 0.3)]
    flow = population.eigenvalue_flow(F32([2.3, 0.1]), (k / 10 for k in range(3)))
    assert np.array_equal(flow, population.eigenvalue_flow([2.3, 0.1], [0, 0.1, 0.2]))
    with pytest.raises(QsweepError, match="teacher has masked entries"):
        population.matrix_flow(masked(np.eye(2)), [1])
    with pytest.raises(QsweepError, match="times may have at most 1,000,000 values"):
        population.late_loss(4, 1, range(1, 10**12))
