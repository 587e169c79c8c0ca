import json

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from studies import ROOT, study_of

from qsweep import QsweepError
from qsweep.store.run_identity import SETTING_NAMES
from qsweep.store.study_definition import Study
from qsweep.sweep.config import Config, load_config, parse_overrides
from qsweep.sweep.grid import Sweep, resolve
from qsweep.sweep.jobs import checked_study
from qsweep.theory.thresholds import statistical_dimension

CLEAN = """\
sweeps:
  - d: [8]
    m_star: [2]
    alpha: [2, 3]
    seeds: 4
model:
  teacher: orthonormal
training:
  engine: gd-exact
  threshold: 0.00001
  max_steps: 10000000
"""


@pytest.fixture
def load(tmp_path):
    def described(content, *overrides):
        path = tmp_path / "study.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return checked_study(load_config([path], parse_overrides(overrides))).to_dict()

    return described


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("0.00001", "1e-5"),
        ("10000000", "1E7"),
        ("10000000", "10_000_000"),
        ("[8]", '"8"'),
        ("[8]", "8.0"),
        ("[8]", "08"),
        ("[8]", "[8, 8.0]"),
        ("[2]", "0.25d"),
        ("[2, 3]", "[3, 2, 2.0]"),
        ("[2, 3]", "{start: 2, stop: 3, step: 1}"),
        ("alpha: [2, 3]", "n: [16, 24]"),
        ("alpha: [2, 3]", "n_over_d2: [0.25, 0.375]"),
        ("  - d", "    d"),
        ("  engine: ", "\xa0\xa0engine:\xa0"),
        ("orthonormal", "OrthoNormal"),
        ("gd-exact", "GD_Exact"),
        ("model:", "fit:\nmodel:\n  m: d"),
        ("    seeds: 4", "    <<: {seeds: 4}"),
    ],
)
def test_other_spellings_give_the_same_study(load, old, new):
    def runs(text):
        return [
            (s.key, g.seeds.tolist(), g.sizes.tolist()) for s, g in Study.from_dict(load(text)).work
        ]

    assert old in CLEAN
    assert runs(CLEAN.replace(old, new)) == runs(CLEAN)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
def test_encodings_and_crlf(load, encoding):
    assert load(f"# étude\n{CLEAN}".replace("\n", "\r\n").encode(encoding)) == load(CLEAN)


@pytest.mark.parametrize("override", ["training={threshold: 1e-7}", "training.threshold=1e-7"])
def test_nested_overrides_keep_their_neighbours(load, override):
    assert load(CLEAN, override) == load(CLEAN.replace("0.00001", "1e-7"))


def test_alpha_is_floored_in_decimal_and_collisions_are_noted():
    study, notes = resolve(Config.parse({"sweeps": {"d": 100, "alpha": [2.3, 2.301, 4.35]}}))
    assert study.groups[0].grid().sizes.tolist() == [230, 435]
    assert notes == ["alpha = 2.3, 2.301 all give n = 230 at d = 100: one run for each seed"]


def test_overlapping_grids_share_runs_and_axes_make_groups():
    study = study_of(
        [{"d": 4, "n": [8, 9], "seeds": 3}, {"d": 4, "n": [9, 10], "seeds": [2, 7], "m": [4, 2]}]
    )
    assert [(group.ensemble.width, group.grid().total) for group in study.groups] == [
        (2, 4),
        (4, 9),
    ]
    spectra = study_of({"d": 4, "m_star": 2, "spectrum": [[1, 2], [2, 1], [3, 1]]}).groups
    assert [group.ensemble.spectrum for group in spectra] == [(2, 1), (3, 1)]


@pytest.mark.parametrize(("d", "m_star"), [(4, 1), (32, 1), (128, 1), (16, 4), (8, 12)])
def test_the_automatic_grid_brackets_the_threshold(d, m_star):
    sizes = study_of({"d": d, "m_star": m_star}).groups[0].grid().sizes / statistical_dimension(
        d, m_star
    )
    assert sizes[0] < 0.8
    assert sizes[-1] > 2.4
    assert ((sizes > 1) & (sizes <= 1.5)).sum() > ((sizes > 2) & (sizes <= 2.5)).sum()


def test_the_automatic_grid_never_moves():
    sizes = [22, 26, 29, 31, 32, 33, 34, 35, 37, 39, 42, 45, 51, 58, 67, 80]
    assert study_of({"d": 16}).groups[0].grid().sizes.tolist() == sizes


BOMB = "a0: &a0 [x, x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"a{k}: &a{k} [{', '.join([f'*a{k - 1}'] * 10)}]\n" for k in range(1, 12)
)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("trainig: {}", "did you mean 'training'"),
        ("training: {learning_rte: 1}", "did you mean 'learning_rate'"),
        ("sweeps: [{d: 4, seed: 3}]", "sweep 1: unknown key 'seed'; did you mean 'seeds'"),
        ("fit: {confidance: 0.9}", "did you mean 'confidence'"),
        ("engine: flow", "belongs under 'training:'"),
        ("model:\n  m: 1\n  m: 2", "line 3: duplicate key 'm'"),
        ("sweeps: [{d: 4.5}]", r"d: must be a whole number \(got '4.5'\)"),
        ("sweeps: [{m_star: 1}]", "d: is required"),
        ("sweeps: []", "empty"),
        ("training: {learning_rate: -0.1}", "learning_rate: must be greater than 0"),
        ("training: {learning_rate: '0,003'}", "decimal point"),
        ("training: {threshold: .nan}", "threshold: must be a"),
        ("training: flow", "key: value"),
        ("sweeps: [{d: 4, alpha: {start: 1, stop: 2, step: 0}}]", "step > 0"),
        ("sweeps: [{d: 4, alpha: {start: 1, stop: 2, step: 1e-12}}]", "at most"),
        ("sweeps: [{d: 4, n: 0}]", "n = 0"),
        ("sweeps: [{d: 4, alpha: 0.1}]", "alpha = 0.1 gives n = 0 at d = 4"),
        ("sweeps: [{d: 4, alpha: 2, n: 8}]", "only one of"),
        ("sweeps: [{d: 4, m: 0.1d}]", "no hidden unit"),
        ("sweeps: [{d: 4, m_star: 2, spectrum: [1, -1]}]", "not positive semidefinite"),
        ("sweeps: [{d: 4, m_star: 2, spectrum: [1]}]", "has 1 eigenvalues"),
        ("sweeps: [{d: 4, label_noise: 1, train: false}]", "no certificates"),
        ("sweeps: [{d: 4, seeds: 1e13}]", "seeds: must be a count"),
        ("sweeps: [{d: [4, 8, 16], seeds: 1e7}]", "exceeds"),
        ("{sweeps: [{d: 2000, n: 2e6}], jobs: {max_memory_gb: 64}}", "GB of memory"),
        ("output: a{b}", "braces"),
        ("sweeps:\n\t- d: 4", "line 2.*tabs"),
        ("- 1", "key: value"),
        ("sweeps: &a [*a]", "aliases"),
        pytest.param(BOMB, "aliases", id="alias bomb"),
        pytest.param("[" * 5000, "not valid YAML", id="deep nesting"),
    ],
)
def test_mistakes_are_named(load, text, words):
    with pytest.raises(QsweepError, match=words):
        load(text)


SCALARS = st.one_of(
    st.integers(-1, 9),
    st.floats(),
    st.booleans(),
    st.none(),
    st.text(max_size=3),
    st.sampled_from("auto paper flow gaussian sphere 0.5d d 1e-5 1e13 1e299 2.5 nan".split()),  # noqa: SIM905
)
VALUES = st.one_of(
    st.integers(1, 6),
    SCALARS,
    st.lists(SCALARS | st.lists(SCALARS, max_size=2), max_size=3),
    st.dictionaries(st.sampled_from(["start", "stop", "step"]), SCALARS),
)
KEYS = st.sampled_from([*SETTING_NAMES, *Sweep.model_fields, "confidence", "minutes"])
SECTION = st.dictionaries(KEYS, VALUES, max_size=2)


@pytest.mark.slow
@settings(max_examples=1500)
@given(
    SECTION,
    st.dictionaries(st.sampled_from(list(Config.model_fields)), SECTION | VALUES, max_size=1),
)
def test_any_config_resolves_or_gives_a_clear_error(tmp_path_factory, entry, rest):
    path = tmp_path_factory.getbasetemp() / "any.yaml"
    path.write_text(yaml.safe_dump({"sweeps": [{"d": 4, **entry}], **rest}))
    try:
        study = checked_study(load_config([path]))
    except QsweepError as error:
        assert 5 < len(str(error)) < 550  # the longest lists every key
        assert "\n" not in str(error)
    else:
        again = Study.from_dict(json.loads(json.dumps(study.to_dict(), allow_nan=False)))
        assert [group.key for group in again.groups] == [group.key for group in study.groups]


def test_the_shipped_configs_resolve_and_the_default_one_changes_only_the_rate():
    studies = {
        path.stem: resolve(load_config([path]))[0] for path in (ROOT / "config").glob("*.yaml")
    }
    assert len(studies) >= 4
    assert (
        studies["config"].to_dict()
        == resolve(Config(training={"learning_rate": "auto"}))[0].to_dict()
    )
