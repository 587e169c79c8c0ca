"""Seeded random runs, over all model settings and budgets, on which engines are compared."""

import warnings

import numpy as np

from qsweep import Instance, LearningRateWarning, train


def case(seed):
    """The keys of a draw, and those of its training. In every third, E ends near the threshold."""
    rng = np.random.default_rng(seed)

    def sometimes(chance, **options):
        return options if rng.random() < chance else {}

    def spread(low, high):
        return float(f"{np.exp(rng.uniform(np.log(low), np.log(high))):.3g}")

    d = int(rng.integers(1, 9))
    entries = d * (d + 1) // 2
    model = {
        "d": d,
        "m_star": int(rng.integers(1, d + 3)),
        "n": max(1, round(entries * spread(0.3, 4))),
        "seed": seed,
        "inputs": rng.choice(["gaussian", "gaussian", "sphere", "rademacher"]).item(),
        **sometimes(0.3, teacher="orthonormal"),
        **sometimes(0.2, teacher_scale=spread(0.1, 3)),
        **sometimes(0.2, spectrum_exponent=spread(0.3, 3)),
        **sometimes(0.3, m=int(rng.integers(1, 2 * d + 1))),
        **sometimes(0.4, init="gaussian"),
        **sometimes(0.3, init_scale=spread(1e-4, 3)),
    }
    if seed >= 10_000:  # lower seeds are cases that tests name
        sensing = np.random.default_rng([seed, 1]).choice(["rank-one"] * 3 + ["centred", "goe"])
        model |= {"sensing": sensing.item(), **({"inputs": "gaussian"} if sensing == "goe" else {})}
    training = {
        "learning_rate": spread(1e-3, 0.05),
        "max_steps": round(spread(1e3, 3e6)),
        "threshold": spread(1e-8, 1e-2) if rng.random() < 0.3 else 1e-5,
    }
    if seed % 3:
        model |= sometimes(0.25, label_noise=spread(1e-4, 1))
        return model, training | sometimes(0.25, weight_decay=spread(1e-4, 1))
    floor = training["threshold"] ** 0.5 * spread(0.2, 5)
    model["n"] = max(model["n"], round(entries * spread(0.8, 3)))
    kind = rng.integers(3)
    model |= {"label_noise": floor} if kind else {}
    return model, training | ({"weight_decay": floor} if kind < 2 else {})


def run(seed, engine, **changes):
    model, training = case(seed)
    with warnings.catch_warnings(action="ignore", category=LearningRateWarning):
        return train(Instance.draw(**model), engine, **(training | changes))
