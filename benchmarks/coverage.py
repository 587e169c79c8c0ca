"""How often the interval on α_c covers the certified threshold, over independent studies.

The section goes on with `searches` and `limits`, which can also be run alone.
"""

import itertools
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pandas as pd

import qsweep
from benchmarks import limits, searches
from benchmarks.timing import report
from qsweep.engines.settings import paper_budget
from qsweep.sweep.config import Config
from qsweep.sweep.grid import resolve

SIZES = [(4, 1), (8, 1), (8, 4), (16, 1), (16, 4)]
FULL_RANK = (8, 8)
STUDIES, SEEDS = 24, 100
FIRST_SEED = 1_000_000  # the estimate was designed on seeds below 3,000


def simulate(d, m_star, seeds):
    """The runs of these seeds as in the default study, with each seed's smallest unique n."""
    (group,) = resolve(Config.parse({"sweeps": {"d": d, "m_star": m_star}}))[0].groups
    rows, sizes = [], group.grid().sizes.tolist()
    for seed in seeds:
        n_unique = qsweep.unique_threshold(qsweep.Instance.draw(d, m_star, d * (d + 1), seed))
        for n in sizes:
            run = qsweep.train(qsweep.Instance.draw(d, m_star, n, seed), learning_rate="auto")
            rows.append((n / d, seed, run.time or np.inf, n_unique))
    return pd.DataFrame(rows, columns=["alpha", "seed", "time", "n_unique"])


def truth(n_unique, d):
    """Where the share of unique seeds, interpolated linearly in n, crosses one half."""
    sizes = np.arange(n_unique.min() - 1, n_unique.max() + 1)
    shares = (n_unique[:, None] <= sizes).mean(axis=0)
    k = np.argmax(shares >= 0.5)
    return np.interp(0.5, shares[k - 1 : k + 1], sizes[k - 1 : k + 1]) / d


def fit(runs):
    return qsweep.fit_threshold(runs, bootstrap=0).record()


def score(pool, runs, d, seeds):
    """A row for each study of this many seeds: its errors, and whether its intervals cover."""
    target = truth(runs.groupby("seed")["n_unique"].first().to_numpy(), d)
    studies = [rows for _, rows in runs.groupby((runs["seed"] - FIRST_SEED) // seeds)]
    fits = pd.DataFrame(pool.map(fit, studies)).drop(columns=["status", "warning"]).astype(float)
    return fits.assign(
        truth=target,
        covers=(fits["ci_low"] <= target) & (target <= fits["ci_high"]),
        plain_covers=(fits["ci_plain_low"] <= target) & (target <= fits["ci_plain_high"]),
    )


def row(name, fits, pooled=False):
    """A study that gives no estimate counts as a miss."""
    figures = [
        f"{fits['truth'].iloc[0]:.3f}",
        f"{(fits['alpha_c'] - fits['truth']).mean():+.3f}",
        f"{(fits['ci_high'] - fits['alpha_c']).median():.3f}",
    ]
    return [
        name,
        *([""] * 3 if pooled else figures),
        f"{fits['covers'].mean():.0%} of {len(fits)}",
        fits["alpha_c"].isna().sum(),
        f"{(fits['alpha_c_plain'] - fits['truth']).mean():+.3f}",
        f"{fits['plain_covers'].mean():.0%}",
    ]


def trendless(seed):
    rng = np.random.default_rng([FIRST_SEED, seed])
    points, seeds = rng.integers(4, 17), rng.choice([1, 1, 5, 20])
    alpha, labels = np.meshgrid(np.linspace(2.5, 6, points), np.arange(seeds))
    time = 130 * np.exp(rng.choice([0.3, 1, 2]) * rng.normal(size=alpha.size))
    return fit({"alpha": alpha.ravel(), "time": time, "seed": labels.ravel()})["status"] == "ok"


def main(pool):
    chunks = np.arange(FIRST_SEED, FIRST_SEED + STUDIES * SEEDS).reshape(-1, SEEDS).tolist()
    data = {
        size: pd.concat(pool.map(simulate, *map(itertools.repeat, size), chunks))
        for size in [*SIZES, FULL_RANK]
    }
    header = ["d, m*", "truth", "bias", "half-width", "covers", "no estimate"]
    for title, seeds, budget in [
        ("100 seeds", SEEDS, False),
        ("20 seeds", 20, False),
        ("100 seeds, within the paper's steps at η = 0.003", SEEDS, True),
    ]:
        scores = {}
        for (d, m_star), runs in data.items():
            horizon = 0.003 * paper_budget(d) if budget else np.inf
            cut = runs.assign(time=runs["time"].where(runs["time"] <= horizon))
            scores[d, m_star] = score(pool, cut, d, seeds)
        rows = [row(f"{d}, {m_star}", fits) for (d, m_star), fits in scores.items()]
        rows.insert(-1, row("those five", pd.concat(scores[size] for size in SIZES), pooled=True))
        report(f"Coverage with {title}", [*header, "paper's recipe: bias", "covers"], rows)
    found = list(pool.map(trendless, range(2000), chunksize=50))
    counts = [[f"{count:,}", sum(found[:count])] for count in (200, 2000)]
    report("Trendless noise", ["tables", "with an estimate"], counts)


if __name__ == "__main__":
    with ProcessPoolExecutor() as executor:
        main(executor)
        searches.main(executor)
    limits.main()
