"""Sets of (seed, n) pairs, and the limits on a study's size."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from studies import study_of

from qsweep import QsweepError
from qsweep.engines.recording_settings import NOTHING
from qsweep.store.seed_and_size_sets import Block, Grid, count

SOME = st.sets(st.integers(0, 12), min_size=1).map(sorted)
BLOCKS = st.builds(
    Block, SOME, st.integers(1, 9).map(range) | SOME, st.just(True), recording=st.just(NOTHING)
)


@given(st.lists(BLOCKS, min_size=1, max_size=4))
def test_a_union_equals_a_set_of_pairs(blocks):
    pairs = sorted({(seed, n) for block in blocks for seed in block.seeds for n in block.sizes})
    grid = Grid.union(blocks)
    assert list(zip(*grid.pairs(), strict=True)) == pairs
    assert count(blocks, most=len(pairs)) == grid.counts().sum() == len(pairs)
    everything = list(itertools.product(range(14), repeat=2))
    expected = [pairs.index(pair) if pair in pairs else -1 for pair in everything]
    assert grid.locate(*np.transpose(everything)).tolist() == expected


def test_the_limit_counts_runs_exactly():
    fine = {"d": 8, "alpha": {"start": 1, "stop": 6, "step": 0.25}, "seeds": 100}
    (group,) = study_of([{"d": 8, "n": 20, "seeds": 10**6}, fine]).groups
    assert group.grid().total == 1_002_000
    full = [{"d": 8, "n": [1, 2], "seeds": 10**7}, {"d": 8, "n": 2, "seeds": [5, 10**7 - 1]}]
    study_of(full)
    with pytest.raises(QsweepError, match="20,000,000 runs"):
        study_of([*full, {"d": 8, "n": 2, "seeds": [10**7]}])


@pytest.mark.slow
def test_a_fine_step_gives_each_size_once():
    sweep = {"d": {"start": 8, "stop": 1007}, "alpha": {"start": 1, "stop": 6, "step": 0.0001}}
    for group in study_of(sweep | {"seeds": 1}).groups[::111]:
        assert group.blocks[0].sizes == list(range(group.ensemble.d, 6 * group.ensemble.d + 1))
    with pytest.raises(QsweepError, match="20,000,000 runs"):
        study_of(sweep)
