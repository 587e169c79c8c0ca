"""The derived columns, and the verdicts on the paper's claims, from runs with known answers."""

import numpy as np
import pandas as pd
import pytest
from studies import study_of, sweep, table

from qsweep.analysis import paper_claims
from qsweep.analysis.fit_settings import Fit
from qsweep.analysis.thresholds_table import analyse_group
from qsweep.sweep import report_stages
from qsweep.sweep.worker import late_slope


def test_the_late_slope_is_that_of_the_last_half_decade():
    time = 10 ** np.arange(0, 4.01, 1 / 8)
    loss = np.where(time < 2000, 1 / time, 2000**2 / time**3)
    assert late_slope(np.column_stack([time, 1 / time**5, loss])) == pytest.approx(-3, abs=1e-9)
    assert late_slope(np.column_stack([time, time, 0 * time])) is None
    assert late_slope(np.ones((3, 3))) is None


def test_a_cells_shares_and_quartiles():
    (group,) = study_of({"d": 4}).groups
    rows = [
        (8, "recovered", 1e-20, 1e-6, True),
        (8, "unfinished", 1e-9, 3.9, True),  # E/E_n is just below 10⁹·d
        (8, "unfinished", 1e-9, 4.1, False),
        (8, "overfit", 1e-25, 2.0, False),
        (8, "stalled", 0.5, 8.0, None),
        (12, "recovered", 1e-9, 1e-5, True),
    ]
    runs = pd.DataFrame(rows, columns=["n", "outcome", "train_loss", "population_loss", "unique"])
    time = np.where(runs["outcome"] == "recovered", 5.0, np.nan)
    runs = runs.assign(alpha=runs["n"] / 4, seed=runs.index, time=time, mse=0.0, least_trace=None)
    record, cells = analyse_group(
        group.ensemble, group.training, runs, {"unique": np.array([7, 9, 8])}, Fit()
    )
    names = ["runs", "recovered", "not_overfit", "unique", "loss_q1", "loss_median", "loss_q3"]
    assert cells[names].iloc[0].tolist() == pytest.approx([5, 0.2, 0.4, 0.5, 2.0, 3.9, 4.1])
    assert record["alpha_half"] == pytest.approx(2 + 0.3 / 0.8)
    assert record["alpha_unique"] == 2
    fewer = analyse_group(
        group.ensemble, group.training, runs.drop(2), {"unique": np.array([7])}, Fit()
    )[1]
    assert fewer["not_overfit"][0] == 0.5


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder = tmp_path_factory.mktemp("claims")
    sweep(folder, {"d": 4, "m_star": [1, 8], "seeds": 30})
    report_stages.fit(folder, Fit())
    return table(folder, "thresholds"), table(folder)


def refuted(thresholds, runs):
    found = paper_claims.tested_claims(thresholds, runs)
    assert len(found) == 6
    return [claim.claim for claim in found if not claim.agrees]


def test_a_real_study_bears_the_paper_out(study):
    assert refuted(*study) == []
    recovered = study[1].query("m_star == 1 and outcome == 'recovered'")
    assert recovered["late_slope"].median() == pytest.approx(-2, abs=0.05)


@pytest.mark.parametrize(
    ("words", "thresholds", "runs"),
    [
        ("intervals overlap", {"ci_plain_low": 1.91}, {}),
        ("intervals overlap", {"ci_plain_high": 1.29}, {}),
        ("(A.16)", {"alpha_paper": lambda t: t["alpha_unique_high"] + 0.26}, {}),
        ("1/t²", {}, {"late_slope": -2.5}),
        ("falls faster", {}, {"late_slope": -2.0}),
        ("never trapped", {}, {"outcome": lambda r: r["outcome"].mask(r.index == 0, "stalled")}),
        ("tells failure", {}, {"train_loss": 1.0}),
    ],
)
def test_each_claim_is_refuted_by_data_against_it(study, words, thresholds, runs):
    (claim,) = refuted(study[0].assign(**thresholds), study[1].assign(**runs))
    assert words in claim
