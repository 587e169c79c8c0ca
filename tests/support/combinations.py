"""Seeded cases that cross every choice of the settings. The choices are read from their tables."""

import importlib.util
import itertools
from typing import get_args

import numpy as np

from qsweep.engines.settings import ENGINES, LOSSES, Training
from qsweep.model.model_settings import DISTRIBUTIONS, INITS, TEACHERS
from qsweep.model.sensing import OPERATORS

OWN_OPTIMISERS, OWN_ESTIMATORS = ["heavy_ball", "fixed_step"], ["half_of_the_start"]
CHOICES = {
    "engine": [*ENGINES, *OWN_OPTIMISERS, *OWN_ESTIMATORS],
    "loss": [*LOSSES, "huber", "absolute"],
    "constraint": list(get_args(Training.model_fields["constraint"].annotation)),
    "sensing": [*OPERATORS, "masked", "attention"],
    "field": ["real", "complex"],
    "width": ["one", "narrow", "full", "wide", "few of many"],
    "init": [*INITS, "near"],
    "inputs": [*DISTRIBUTIONS, "student_t"],
    "teacher": [*TEACHERS, "spiked"],
    "device": ["cpu", "tensors"] if importlib.util.find_spec("torch") else ["cpu"],
    "covariance": [0, 2],
    "extra": ["none", "noise", "decay", "starts", "small teacher", "large teacher"],
    "batches": ["all", "some", "online", "momentum", "temperature"],
    "budget": ["none", "short", "long"],
}
# Random draws favour these, or most would test little.
USUAL = {"batches": "all", "budget": "long", "extra": "none", "covariance": 0}


def _takes(engine):
    if engine in ENGINES:
        return ENGINES[engine].takes
    return {"heavy_ball": ("batch_size", "online", "momentum"), "half_of_the_start": ()}.get(
        engine, ("batch_size", "online")
    )


def meaningless(case):
    """Whether some of these choices exclude each other. A choice that is left out excludes none."""

    def among(key, *values):
        return key in case and case[key] in values

    def other_than(key, *values):
        return key in case and case[key] not in values

    batch_key = {"some": "batch_size"}.get(case.get("batches"), case.get("batches", "all"))
    needs_positive_labels = among("loss", "amplitude") or among("init", "optimal-spectral")
    shaped_inputs = other_than("inputs", "gaussian") or other_than("covariance", 0)
    without_prior = (
        shaped_inputs
        or other_than("teacher", "gaussian")
        or among("sensing", "masked", "attention")
    )
    real_only = other_than("sensing", "rank-one") or other_than("inputs", "gaussian", "sphere")
    real_only = real_only or among("teacher", "spiked") or among("engine", "amp")
    minimises = other_than("loss", "square") or among("extra", "decay", "starts")
    return bool(
        (needs_positive_labels and other_than("sensing", "rank-one"))
        or (shaped_inputs and among("sensing", "goe", "masked", "attention"))
        or (among("sensing", "attention") and among("init", "spectral"))
        or (among("field", "complex") and real_only)
        or (among("constraint", "sphere") and among("engine", "erm", "amp", *OWN_ESTIMATORS))
        or (among("engine", "amp") and (without_prior or minimises))
        or ("engine" in case and batch_key not in ("all", *_takes(case["engine"])))
        or (among("extra", "starts") and other_than("init", "gaussian", "warm", "near"))
    )


def _completed(rng, case, favour=0.0):
    """With random choices for the rest that keep it meaningful, or None if there are none."""
    case = dict(case)
    for key in ["engine", *rng.permutation(list(CHOICES)).tolist()]:
        allowed = [value for value in CHOICES[key] if not meaningless({key: value} | case)]
        if not allowed:
            return None
        usual = key in USUAL and rng.random() < favour
        case.setdefault(key, USUAL[key] if usual else allowed[rng.integers(len(allowed))])
    return case


def draws(count, first=0):
    """Random meaningful cases, each with the seed that decides its sizes and its data."""
    for seed in range(first, first + count):
        rng, case = np.random.default_rng([seed, 0]), None
        solver = {"engine": ["gd", "flow", "erm"][seed // 2 % 3]}  # where most can go wrong
        while case is None:
            case = _completed(rng, solver if seed % 2 else {}, favour=0.5)
        yield case | {"seed": seed}


def pairs_of(case):
    return set(itertools.combinations(((key, case[key]) for key in CHOICES), 2))


def all_pairs():
    keys = itertools.combinations(CHOICES, 2)
    return [((a, x), (b, y)) for a, b in keys for x in CHOICES[a] for y in CHOICES[b]]


def covering():
    """Few meaningful cases that together have every meaningful pair of choices."""
    rng, cases, covered = np.random.default_rng(0), [], set()
    for pair in all_pairs():
        if pair not in covered and not meaningless(dict(pair)):
            tried = filter(None, (_completed(rng, pair) for _ in range(12)))
            cases.append(max(tried, key=lambda case: len(pairs_of(case) - covered)))
            covered |= pairs_of(cases[-1])
    return [case | {"seed": seed} for seed, case in enumerate(cases)]


def settings(case):
    """The keys of `Instance.draw`, and those of `train`."""
    rng, engine = np.random.default_rng([case["seed"], 1]), case["engine"]
    few, vectors = case["width"] == "few of many", case["sensing"] in ("rank-one", "centred")
    d = (
        ((32 if case["field"] == "complex" else 64) if vectors else 8)
        if few
        else int(rng.integers(3, 7))
    )
    m_star = 1 if few else int(rng.integers(1, 3))
    m = {"one": 1, "narrow": 2, "full": d, "wide": d + 2}.get(case["width"], rng.integers(1, 3))
    n = round(d * m_star * rng.choice([4, 6] if few else [1, 1.6, 2.5, 4, 8]))
    model = {"d": d, "m_star": m_star, "n": n, "seed": case["seed"], "m": int(m)}
    model |= {key: case[key] for key in ("sensing", "init", "inputs", "teacher", "field")}
    model |= {"covariance_exponent": case["covariance"] / (2 if few else 1)}
    model |= {"init_overlap": 0.5} if case["init"] == "warm" else {}
    training = {key: case[key] for key in ("engine", "loss", "constraint")}
    model |= {
        "noise": {"label_noise": 0.3},
        "starts": {"starts": 2},
        "small teacher": {"teacher_scale": 1e-4, "init_scale": 1e-4},
        "large teacher": {"teacher_scale": 1e4, "init_scale": 1e4},
    }.get(case["extra"], {})
    if case["sensing"] == "attention":  # whose softmax would be saturated, or flat
        model["beta"] = 1 / model.get("teacher_scale", 1)
    if "spectral" in case["init"]:  # it has the teacher's size already
        model.pop("init_scale", None)
    if case["loss"] == "huber":
        training["knee"] = 0.2 * d * model.get("teacher_scale", 1) if "beta" not in model else 0.05
    training |= {"weight_decay": 0.05} if case["extra"] == "decay" else {}
    training |= {
        "some": {"batch_size": 3},
        "online": {"online": True, "batch_size": 5},
        "momentum": {"momentum": 0.5},
        "temperature": {"temperature": 1e-4},
    }.get(case["batches"], {})
    # An engine that takes every step, of a budget of 10⁷ or more, is followed for a few hundred.
    every_step = engine not in ("gd", "flow", "erm", "amp", *OWN_ESTIMATORS)
    steps = {"none": 0, "short": 40, "long": 300 if every_step else None}[case["budget"]]
    if (engine, case["loss"], steps) == ("gd", "absolute", None):
        steps = 2000  # the slope jumps, so no step can be leapt
    return model, training | {"max_steps": steps}
