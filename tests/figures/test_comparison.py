"""`qsweep.plot.compare`, and figures that share axes."""

import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.legend import Legend
from studies import ROOT, sweep

import qsweep
from qsweep import QsweepError, plot
from qsweep.analysis.fit_settings import Fit
from qsweep.sweep import report_stages


def fitted(factory, name, sweeps, **sections):
    folder = factory.mktemp(name, numbered=False)
    sweep(folder, sweeps, **sections)
    report_stages.fit(folder, Fit(bootstrap=0))
    return qsweep.load(folder)


@pytest.fixture(scope="module")
def noisy(tmp_path_factory):
    grid = {"d": [3, 4], "alpha": [2.5, 10, 40], "weight_decay": [0.05, 0.5], "seeds": 3}
    grid |= {"m_star": 2}  # one unit has no Bayes curve
    return fitted(tmp_path_factory, "noisy", grid | {"sensing": "goe", "delta": 1, "engine": "erm"})


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    grid = {"d": 4, "n": [12, 20], "seeds": 3, "max_steps": 3000}
    adam = grid | {"engine": "adam", "learning_rate": [0.01, 0.02]}
    timed = {"record": "overlap", "record_times": [0.3, 3, 3000]}
    return {
        "gd": fitted(tmp_path_factory, "gd", grid | {"learning_rate": 0.003}, record="overlap"),
        "$adam": fitted(tmp_path_factory, "adam", adam, **timed),
    }


def entries(axes):
    return [text.get_text() for text in axes.get_legend().get_texts()]


def words(figure):
    return [text.get_text() for legend in figure.findobj(Legend) for text in legend.get_texts()]


def drawn(axes, style="-"):
    return [line for line in axes.lines if line.get_linestyle() == style]


def test_means_bands_and_theory_are_those_of_the_cells(noisy):
    axes = Figure().subplots()
    axes.set_yscale("log")  # on which the mean must stay arithmetic
    plot.compare(noisy, x="n", y="mse", hue="weight_decay", ax=axes, d=4)
    assert (entries(axes), axes.get_xscale()) == (["0.05", "0.5"], "log")
    parts = (
        drawn(axes),
        drawn(axes, ":"),
        axes.collections,
        noisy.cells.query("d == 4").groupby("weight_decay"),
    )
    for line, theory, band, (_, cells) in zip(*parts, strict=True):
        assert line.get_xydata() == pytest.approx(cells[["n", "mse_mean"]].to_numpy())
        assert theory.get_ydata() == pytest.approx(cells["mse_theory"].to_numpy())
        top = band.get_paths()[0].vertices[:, 1].max()
        assert top == pytest.approx((cells["mse_mean"] + cells["mse_error"]).max())
    assert {"theory", "Bayes-optimal"} <= set(words(axes.figure))


def test_what_else_varies_gets_panels_or_marks_and_is_never_averaged(noisy):
    figure = plot.compare(noisy, hue="weight_decay")
    assert [axes.get_title() for axes in figure.axes] == ["$d$\xa0=\xa03", "$d$\xa0=\xa04"]
    assert figure.get_suptitle() == "$m^*$\xa0=\xa02"
    axes = Figure().subplots()
    plot.compare(noisy, y="population_loss", hue="weight_decay", ax=axes, estimator="median")
    medians = sorted(np.concatenate([line.get_ydata() for line in axes.lines]))
    assert medians == pytest.approx(sorted(noisy.cells["loss_median"]))
    assert len(entries(axes)) == 4
    assert "theory" not in words(axes.figure)


@pytest.mark.parametrize(
    ("arguments", "table", "query"),
    [
        ({"x": "d", "alpha": np.float32(2.5), "seed": 1}, "runs", "n < 11 and seed == 1"),
        ({"x": "d", "y": "mse_mean", "n_over_d2": [40 / 3, 10]}, "cells", "n > 100"),
        (
            {"x": "mse_theory", "y": "best_loss", "d": 3, "n": 30, "seed": 0},
            "runs",
            "n == 30 and seed == 0",
        ),
        ({"x": "d", "y": "label_noise"}, "thresholds", "d > 0"),
    ],
)
def test_any_column_of_any_table_is_drawn_and_selects(noisy, arguments, table, query):
    (axes,) = plot.compare(noisy, weight_decay=0.5, **arguments).axes
    rows = getattr(noisy, table).query(f"weight_decay == 0.5 and {query}")
    points = axes.lines[0].get_xydata() if axes.lines else axes.collections[0].get_offsets()
    assert list(points[:, 1]) == pytest.approx(rows[arguments.get("y", "mse")].tolist())


def test_a_setting_that_follows_from_x_parts_nothing(tmp_path_factory):
    grid = {"d": 3, "n": 12, "seeds": 2, "engine": "erm"}
    grids = [grid | {"delta": delta, "weight_decay": delta / 2} for delta in (0, 0.01, 0.1, 1)]
    (axes,) = plot.compare(fitted(tmp_path_factory, "tuned", grids), x="delta").axes
    (line,) = axes.lines
    assert (list(line.get_xdata()), axes.get_xscale()) == ([0, 0.01, 0.1, 1], "symlog")


def test_optimisers_overlay_against_time(pair):
    (axes,) = plot.compare(pair, x="time", y="overlap", n=20).axes
    labels = [text.replace("\xa0", " ") for text in entries(axes)]
    assert labels == [
        "gd, learning_rate = 0.003",
        *(rf"\$adam, learning_rate = {x}" for x in (0.01, 0.02)),
    ]
    assert len({line.get_color() for line in axes.lines}) == 3
    ends = pair["gd"].runs.query("n == 20")["overlap"]
    assert axes.lines[0].get_ydata()[-1] == pytest.approx(ends.median())
    rows = pair["$adam"].trajectories.query("n == 20 and learning_rate == 0.01 and time == 0.3")
    assert axes.lines[1].get_xydata()[0] == pytest.approx([0.3, rows["overlap"].median()])
    (axes,) = plot.compare(
        list(pair.values()), "n", "overlap", time=1e6, learning_rate=[0.003, 0.01]
    ).axes
    assert entries(axes) == ["gd", "adam"]
    assert axes.lines[0].get_ydata()[-1] == pytest.approx(ends.median())


def test_certificates_and_the_first_releases_tables(pair):
    (axes,) = plot.compare(pair["gd"], "seed", "n_unique").axes
    assert list(axes.lines[0].get_ydata()) == pair["gd"].certificates["n_unique"].tolist()
    old = qsweep.load(ROOT / "tests/data/tables-1")
    assert plot.compare(old, "alpha", "best_loss").axes[0].has_data()
    with pytest.raises(QsweepError, match="no row has both n and mse"):
        plot.compare(old)


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"y": "msee"}, "did you mean 'mse'"),
        ({"colour": "red"}, "no table has a column 'colour'"),
        ({"n": 13}, "no cell has n = 13; the choices are 12, 20"),
        ({"outcome": "lost"}, "no row has outcome = lost"),
        ({"engine": "gd"}, r"leaves no run of \$adam"),
        ({"x": "time"}, "mse was not recorded against time; add it to `record` in gd"),
        ({"x": "time", "y": "cpu_seconds"}, "cpu_seconds was not recorded against time$"),
        ({"y": "final_spectrum"}, "holds lists"),
        ({"y": "recovered", "hue": "seed"}, "seed is not a column of the cells"),
        ({"x": "time", "y": "train_loss", "hue": "n_unique"}, "not a column of the curves"),
        ({"hue": ["d", "n"]}, "hue must be the name of one column"),
        ({"estimator": "mode"}, "estimator must be"),
        ({"results": pd.DataFrame()}, "got DataFrame"),
        ({"results": {}}, "no study"),
    ],
)
def test_a_mistake_is_named(pair, arguments, reason):
    with pytest.raises(QsweepError, match=reason):
        plot.compare(**{"results": pair} | arguments)


@pytest.mark.parametrize("own_axes", [False, True])
def test_a_second_call_takes_new_colours_and_keeps_both_legends(pair, own_axes):
    figure = plot.losses(pair["gd"], ax=Figure().subplots() if own_axes else None)
    (axes,) = figure.axes
    first, before, view = (
        {to_hex(line.get_color()) for line in drawn(axes)},
        words(figure),
        axes.get_ylim(),
    )
    plot.losses(pair["$adam"], ax=axes, learning_rate=0.01)
    assert len({to_hex(line.get_color()) for line in drawn(axes)}) == 2 * len(first) == 4
    names = [text.replace("\xa0", " ").split(",")[0] for text in entries(axes)]
    assert names == ["engine = gd", "3", "5", "engine = adam", "3", "5"]
    assert set(before) <= set(words(figure))
    assert len(figure.findobj(Legend)) == 2
    assert axes.get_title().replace("\xa0", " ") == "$d$ = 4, $m^*$ = 1"
    assert axes.get_ylim()[0] <= view[0] < view[1] <= axes.get_ylim()[1]
    axes.clear()
    plot.losses(pair["gd"], ax=axes)
    assert entries(axes) == ["3", "5"]


def test_a_users_cycle_and_title_are_respected(pair):
    with matplotlib.rc_context({"axes.prop_cycle": matplotlib.cycler(color="rgbc")}):
        (axes,) = plot.losses(pair["gd"]).axes
    assert [line.get_color() for line in drawn(axes)] == ["r", "g"]
    axes = Figure().subplots()
    axes.set(title="mine", prop_cycle=matplotlib.cycler(color=["tab:red", "tab:cyan"]))
    for n in (12, 20):
        plot.compare(pair["gd"], "time", "train_loss", ax=axes, n=n)
    assert [to_hex(line.get_color()) for line in axes.lines] == ["#d62728", "#17becf"]
    assert (axes.get_title(), entries(axes)) == ("mine", ["$n$\xa0=\xa012", "$n$\xa0=\xa020"])


def test_no_legend_names_what_is_not_drawn(tmp_path_factory):
    grid = {"d": 3, "n": [9, 12], "seeds": 1, "learning_rate": [0.003, 100], "label_noise": 1}
    results = fitted(tmp_path_factory, "lone", grid)
    figure = plot.final_loss(results)
    assert entries(figure.axes[0]) == ["0.003"]
    assert not any("middle half" in text for text in words(figure) + words(plot.losses(results)))
