"""How often the interval at which a search stops covers the truth, over independent searches."""

import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd

import qsweep
from benchmarks.timing import report
from qsweep.analysis.half_recovery_point import Shares
from qsweep.analysis.precision_search import follow
from qsweep.analysis.times_by_alpha import Cells
from qsweep.store.shards import Store
from qsweep.sweep.config import Config
from qsweep.sweep.grid import SEARCH_SEEDS, resolve
from qsweep.sweep.search_forecast import forecast

# d, m*, the precision, the model's other settings, and the engine, or None for certificates
SETTINGS = {
    "m* = 1": (6, 1, 0.05, {}, "gd"),
    "m* = 3": (8, 3, 0.06, {}, "gd"),
    "m = m* = 1, Gaussian start": (8, 1, 0.2, {"m": 1, "init": "gaussian"}, "gd"),
    "m* = 1, centred": (5, 1, 0.12, {"sensing": "centred"}, "flow"),
    "full rank": (4, 4, 0.01, {}, "gd"),
    "m* = 1, certificates alone": (8, 1, 0.05, {}, None),
}
SEARCHES = 35
FIRST_SEED = 5_000_000  # the search was designed on synthetic data, and on seeds below 10,000


def study_of(name):
    d, m_star, precision, model, engine = SETTINGS[name]
    entry = {"d": d, "m_star": m_star, "precision": precision, **model}
    entry |= {"engine": engine} if engine else {"train": False}
    return resolve(Config.parse({"sweeps": entry}))[0]


def search(name, number):
    """One search, on seeds that no other has. Returns its figures, and who recovered at each n."""
    d, m_star, _, model, engine = SETTINGS[name]
    first = FIRST_SEED + SEARCH_SEEDS * (number + SEARCHES * list(SETTINGS).index(name))
    ((_, wish),), rows, n_unique = study_of(name).searches, {}, []

    def runs(counts):
        for n, count in counts.items():
            for seed in range(first, first + count):
                if (n, seed) not in rows:
                    instance = qsweep.Instance.draw(d, m_star, n, seed, **model)
                    run = qsweep.train(instance, engine=engine, learning_rate="auto")
                    rows[n, seed] = (d, n, n / d, seed, run.time or np.inf, run.outcome)
        return Cells(table()).recovery(0.95)

    def table():
        return pd.DataFrame(rows.values(), columns=["d", "n", "alpha", "seed", "time", "outcome"])

    def certificates(counts):
        for seed in range(first + len(n_unique), first + counts[0]):
            n_unique.append(qsweep.unique_threshold(qsweep.Instance.draw(d, m_star, d * d, seed)))
        return Shares.of_thresholds(np.array(n_unique, float), d, 0.95)

    counts = follow(wish.goal, runs if engine else certificates).counts
    if engine:
        record = qsweep.fit_threshold(table(), bootstrap=0).record()
        won = table().assign(won=lambda runs: runs["time"] < np.inf)[["n", "won"]]
    else:
        record, sizes = certificates(counts).record(), np.arange(d * d)
        won = pd.concat(pd.DataFrame({"n": n, "won": np.array(n_unique) <= n}) for n in sizes)
    return record | {"runs": sum(counts.values())}, won.groupby("n")["won"].agg(["sum", "count"])


def truth(tallies):
    """The n at which the share crosses one half, over all the runs of these searches."""
    pooled = pd.concat(tallies).groupby(level=0).sum()
    pooled = pooled[pooled["count"] >= pooled["count"].max() / 5]
    shares = (pooled["sum"] / pooled["count"]).to_numpy()
    k = np.argmax(shares >= 0.5)
    return np.interp(0.5, shares[k - 1 : k + 1], pooled.index[k - 1 : k + 1])


def planned(name):
    """The range of runs that `qsweep plan` gives."""
    with tempfile.TemporaryDirectory() as empty:
        ends = [forecast(study_of(name), Store(Path(empty)), most) for most in (False, True)]
    return [sum(end.searches[0][1].progress.counts.values()) for end in ends]


def score(pool, name):
    """A row for each search. Its truth comes from all the others, and so has noise of its own."""
    d, _, precision, *_ = SETTINGS[name]
    records, tallies = zip(*pool.map(search, [name] * SEARCHES, range(SEARCHES)), strict=True)
    found = pd.DataFrame(records)
    target = np.array([truth(tallies[:k] + tallies[k + 1 :]) for k in range(SEARCHES)]) / d
    low, high = found[["alpha_half_low", "alpha_half_high"]].to_numpy(float).T
    law = found.reindex(columns=["ci_low", "ci_high"]).to_numpy(float).T
    return found.assign(
        truth=target,
        reached=(high - low) / 2 <= precision,
        covers=(low <= target) & (target <= high),
        law_covers=(law[0] <= target) & (target <= law[1]),
        foreseen=found["runs"].between(*planned(name)),
    )


def main(pool):
    scores, rows = {name: score(pool, name) for name in SETTINGS}, []
    for name, found in scores.items():
        d, _, precision, model, engine = SETTINGS[name]
        figures = [f"{found['truth'].mean():.3f}", f"{found['runs'].median():,.0f}"]
        law = f"{found['law_covers'].sum()}" if engine and "m" not in model else ""
        counts = found[["reached", "foreseen", "covers"]].sum()
        rows.append([name, d, precision, *figures, *counts, law])
    counts = pd.concat(scores.values())[["reached", "foreseen", "covers"]].agg(["sum", "mean"])
    totals = [f"{total:.0f} ({share:.0%})" for total, share in counts.to_numpy().T]
    rows.append([f"all {SEARCHES * len(SETTINGS)}", "", "", "", "", *totals, ""])
    header = ["setting", "d", "precision", "truth", "median runs", "reached", "in plan's range"]
    report(f"{SEARCHES} searches each", [*header, "covers", "α_c covers"], rows)


if __name__ == "__main__":
    with ProcessPoolExecutor() as executor:
        main(executor)
