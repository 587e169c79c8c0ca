"""A study's page, in a real browser."""

import csv
import shlex
from pathlib import Path

import numpy as np
import pytest
from browser import chromium, click_cell, opened, view_of
from playwright.sync_api import expect
from studies import sweep

import qsweep
from qsweep.analysis.fit_settings import Fit
from qsweep.page import listed_runs
from qsweep.store import exported_tables
from qsweep.sweep import report_stages

ODD = "</script><b>a_b</b> & $x$ 5%"
GRID = {"d": 4, "n": [5, 6, 7, 8, 10, 12], "seeds": [*range(11), 2**62 + 1]}


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


def finished(folder, sweeps, fit=None, **sections):
    sweep(folder, sweeps, **sections)
    report_stages.fit(folder, Fit.parse({"bootstrap": 0} | (fit or {})))
    return report_stages.page(folder)


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder = tmp_path_factory.mktemp("study") / "it's here"
    entries = [GRID | {"name": ODD, "m_star": [1, 2]}, GRID | {"name": "flow", "engine": "flow"}]
    return finished(folder, entries, record=["overlap", "eigenvalues"])


def highlighted(page, panel):
    """The times and values of the chosen run, whose trace is the last of each panel."""
    traces = page.evaluate("document.getElementById('curves').data")
    chosen = [trace for trace in traces if trace["line"]["color"] == "black"][panel]
    return np.array([chosen["x"], chosen["y"]], float).T


def test_from_the_diagram_to_a_run_and_its_command(browser, study, command):
    results = qsweep.load(study.parent)
    row = results.runs.query("name == 'flow' and n == 7").iloc[-1]
    with opened(browser, study) as page:
        assert page.inner_text("#answer") in report_stages.summary(study.parent).replace("\\", "")
        assert page.locator("#diagram g.xtick").all_text_contents() == [ODD, "flow"]
        click_cell(page, 1, 7 / 4)
        expect(page.locator("#cell-title")).to_contain_text("flow, d = 4, m_star = 1, n = 7")
        counts = results.runs.query("name == 'flow' and n == 7")["outcome"].value_counts()
        listed = page.locator("#seeds b").all_inner_texts()
        assert sorted(map(str.strip, listed)) == sorted(
            f"{count} {name}." for name, count in counts.items()
        )
        page.click(f"#seed-{row.seed}")
        expect(page.locator("#run-title")).to_have_text(f"Seed {row.seed} at n = 7: {row.outcome}")
        shown = dict(zip(*(page.locator(x).all_inner_texts() for x in ("dt", "dd")), strict=True))
        for name in ("final_time", "train_loss", "population_loss", "mse", "overlap"):
            assert float(shown[name]) == pytest.approx(row[name], rel=1e-5, abs=0)
        assert f"teacher {'is' if row['unique'] else 'is not'} the" in page.inner_text(
            "#certificate"
        )

        is_run = "group == @row.group and n == 7 and seed == @row.seed"
        curve, recorded = results.curves.query(is_run), results.trajectories.query(is_run)
        for panel, name in enumerate(["population_loss", "train_loss"]):
            np.testing.assert_allclose(highlighted(page, panel)[:-1], curve[["time", name]], 4e-3)
        np.testing.assert_allclose(highlighted(page, 2)[:-1, 1], recorded["overlap"], 4e-3)
        top = [values[0] for values in recorded["eigenvalues"]]
        np.testing.assert_allclose(highlighted(page, 3)[: len(top), 1], top, 4e-3)
        typed, address = shlex.split(page.inner_text("#command")), page.url.partition("#")[2]
    assert Path(typed[-1]).name == "it's here"
    assert f"{row.final_time:.6g}" in command(*typed[1:-1], study.parent)
    with opened(browser, study, address) as page:
        expect(page.locator("#run-title")).to_contain_text(f"Seed {row.seed} at n = 7")


def test_the_keyboard_the_menus_and_the_table(browser, study):
    results = qsweep.load(study.parent)
    keys = results.thresholds["group"].tolist()
    with opened(browser, study, f"group={keys[0]}&n=6&across=nonsense&seed=x&sort=zz") as page:
        assert page.evaluate("document.documentElement.scrollWidth") <= 1366
        page.focus("#diagram")
        page.keyboard.press("ArrowUp")
        page.keyboard.press("ArrowRight")
        expect(page.locator("#cell-title")).to_contain_text("flow, d = 4, m_star = 1, n = 7")
        page.keyboard.press("Tab")
        page.keyboard.press("Enter")
        expect(page.locator("button:focus")).to_have_attribute("aria-pressed", "true")
        page.select_option("#menu-m_star", "2")  # which only the other entry has
        expect(page.locator("#cell-title")).to_contain_text(f"{ODD}, d = 4, m_star = 2, n = 7")
        assert view_of(page)["group"] == keys[1]
        page.go_back()
        expect(page.locator("#run")).to_be_visible()

        for order in ("ascending", "descending"):
            page.click("#sort-alpha_half")
            expect(page.locator(f"th[aria-sort={order}]")).to_have_text("alpha_half")
        wanted = results.thresholds.sort_values("alpha_half", ascending=False, kind="stable")
        assert page.locator("td:first-child").all_inner_texts() == wanted["name"].tolist()
        saved = {}
        for kind in ("csv", "latex"):
            with page.expect_download() as download:
                page.click(f"#save-{kind}")
            saved[kind] = Path(download.value.path()).read_text(encoding="utf-8")
    rows = csv.DictReader(saved["csv"].splitlines())
    assert [float(row["alpha_half"]) for row in rows] == wanted["alpha_half"].tolist()
    latex = exported_tables.FORMATS["latex"](exported_tables.for_people(results, "thresholds"))
    assert sorted(saved["latex"].split("\n")) == sorted(str(latex).split("\n"))


def test_a_page_without_room_keeps_every_outcome_and_says_so(browser, tmp_path, monkeypatch):
    monkeypatch.setattr(listed_runs, "MOST_RUNS", 4)
    path = finished(tmp_path, {"d": 4, "n": 7, "seeds": 20})
    runs = qsweep.load(tmp_path).runs
    with opened(browser, path) as page:
        assert "leaves out the curves and numbers of 16 of the 20 runs" in page.inner_text("header")
        seeds = sorted(map(int, page.locator("#seeds button").all_inner_texts()))
        assert seeds == runs.groupby("outcome").head(2)["seed"].tolist()
        assert f"{(runs['outcome'] == 'overfit').sum()} overfit" in page.inner_text("#seeds")


def test_errors_stand_in_where_nothing_recovers(browser, tmp_path):
    noisy = {"d": 3, "n": [6, 20], "seeds": 2, "label_noise": 0.3, "learning_rate": [0.01, 9]}
    path = finished(tmp_path, [noisy, {"d": 5, "train": False, "seeds": 3}])
    with opened(browser, path) as page:
        assert page.input_value("[id='menu-colour by']") == "loss_median"
        page.select_option("#menu-learning_rate", "9")
        expect(page.locator("#seeds")).to_contain_text("2 diverged")
        page.select_option("#menu-d", "5")
        expect(page.locator("#cell")).to_be_hidden()
