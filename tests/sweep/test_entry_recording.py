"""`record` and `record_times` in a sweep entry."""

import pytest
from studies import PLUGIN, pending_jobs, stored_keys, study_of, sweep, table

import qsweep
from qsweep import Instance, QsweepError, plot, train
from qsweep.analysis.fit_settings import Fit
from qsweep.store.shards import Store
from qsweep.store.study_definition import Study
from qsweep.sweep import jobs, report_stages
from qsweep.sweep.config import Config, config_of
from qsweep.sweep.grid import resolve
from qsweep.sweep.orphaned_runs import orphans

SHORT = {"d": 3, "engine": "gd-exact", "max_steps": 100}
MANY = SHORT | {"n": [6, 9], "seeds": 3, "certify": False}
FEW = MANY | {"n": [9, 12], "seeds": [1], "record": "overlap"}
OTHER = MANY | {"d": 4, "n": 8, "seeds": 1, "record": "eigenvalues", "record_times": [0.03, 0.3]}


def recorded(output, column):
    rows = table(output, "trajectories").dropna(subset=column)
    return set(rows[["d", "n", "seed"]].itertuples(index=False, name=None))


def test_only_the_runs_of_an_entry_record_and_each_is_computed_once(tmp_path):
    assert sweep(tmp_path, MANY) == 6
    assert sweep(tmp_path, [MANY, FEW, OTHER]) == 3
    assert recorded(tmp_path, "overlap") == {(3, 9, 1), (3, 12, 1)}
    assert recorded(tmp_path, "eigenvalues") == {(4, 8, 0)}
    along = table(tmp_path, "trajectories")
    assert along.query("d == 4")["time"].tolist() == [0.03, 0.3]
    expected = train(Instance.draw(3, 1, 9, 1), "gd-exact", max_steps=100, record="overlap")
    assert along.query("n == 9")["overlap"].tolist() == expected.trajectory["overlap"].tolist()
    study = study_of([MANY, FEW, OTHER])
    unasked = orphans(study, Store(tmp_path), [], Config(output=tmp_path).versions)
    assert (len(table(tmp_path)), list(unasked)) == (8, [])
    assert sweep(tmp_path / "fresh", [MANY, FEW]) == stored_keys(tmp_path / "fresh").total() == 7

    report_stages.fit(tmp_path, Fit(bootstrap=0))
    results = qsweep.load(tmp_path)
    assert resolve(config_of(results.config))[0].to_dict() == study.to_dict()
    overlaps, spectra = plot.trajectories(results).axes
    assert [text.get_text() for text in overlaps.get_legend().get_texts()] == ["3", "4"]
    assert spectra.lines[0].get_xdata().tolist() == [0.03, 0.3]
    (axes,) = plot.compare(results, x="n", y="overlap", time=0).axes
    assert axes.lines[0].get_xdata().tolist() == [9, 12]
    assert axes.lines[0].get_ydata()[0] == pytest.approx(expected.trajectory["overlap"][0])


@pytest.mark.parametrize(
    ("own", "names", "times"),
    [
        ({}, ("mse",), (1.0,)),
        ({"record": "overlap"}, ("overlap",), (1.0,)),
        ({"record_times": None}, ("mse",), None),
        ({"record": []}, (), None),
    ],
)
def test_an_entry_replaces_the_top_level_key_by_key(own, names, times, tmp_path):
    top = {"record": "mse", "record_times": [1]}
    saved = study_of(MANY | own, **top).to_dict()
    jobs.write_plan(tmp_path / "plan.zip", pending_jobs(tmp_path, MANY | own, **top))
    for _, grid in [
        *Study.from_dict(saved).work,
        *jobs.read_job(tmp_path / "plan.zip", 1)[0].parts,
    ]:
        assert (grid.recording.record, grid.recording.record_times) == (names, times)


def test_a_search_and_a_recording_share_a_group(tmp_path):
    search = {"d": 2, "precision": 5, "seeds": 4, "certify": False}
    sweep(tmp_path, [search, {"d": 2, "n": 3, "seeds": 1, "certify": False, "record": "mse"}])
    assert (recorded(tmp_path, "mse"), set(stored_keys(tmp_path).values())) == ({(2, 3, 0)}, {1})


def test_an_entry_records_a_users_observable(tmp_path):
    sweep(tmp_path, [OTHER, FEW | {"record": "diagonal"}], plugins=PLUGIN)
    assert set(table(tmp_path, "trajectories")["diagonal"].dropna().map(len)) == {3}


@pytest.mark.parametrize(
    ("sweeps", "message"),
    [
        ([FEW, MANY | {"record": "mse"}], "sweep 2: it shares settings with sweep 1"),
        ([MANY | {"record": "loss"}], "sweep 1: record.*must be 'overlap'"),
        ([MANY | {"record_times": [1]}], "sweep 1: .*record names nothing"),
        ([FEW, {"d": 3, "engine": "amp", "record": "hessian"}], "sweep 2: amp has no weights"),
    ],
)
def test_mistakes_name_their_entry(sweeps, message):
    with pytest.raises(QsweepError, match=message):
        study_of(sweeps)


def test_a_plan_counts_the_hessian(tmp_path):
    entry = {"d": 512, "m": 1, "n": 2000, "max_steps": 0, "certify": False}
    plain, curved = (
        pending_jobs(tmp_path, entry | {"record": name}) for name in ("mse", "hessian")
    )
    assert sum(job.seconds for job in curved) > 100 + sum(job.seconds for job in plain)
