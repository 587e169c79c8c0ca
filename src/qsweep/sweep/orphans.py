"""Stored work that a config does not ask for, as the sweep entries that would show it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from qsweep.store.arrow_conversion import to_integers
from qsweep.store.identity import RunSpec
from qsweep.store.run_grid import Block, Grid
from qsweep.store.shards import Store
from qsweep.store.study import Study, entry_of
from qsweep.sweep.plugin_versions import Versions


def _stored(store: Store, spec: RunSpec) -> Grid:
    tables = list(store.shard_set(spec).scan(0, 2**63, ["seed", "n"]))
    seeds, sizes = ([to_integers(table[name]) for table in tables] for name in ("seed", "n"))
    none = np.zeros(0, int)
    return Grid.of_pairs(np.concatenate([none, *seeds]), np.concatenate([none, *sizes]))


def _unwanted(stored: Grid, wanted: Grid | None) -> dict[tuple[int, ...], list[int]]:
    """The sample sizes that have each set of seeds."""
    seeds, sizes = (np.array(values, np.int64) for values in stored.pairs())
    blocks = defaultdict(list)
    extra = wanted.locate(seeds, sizes) < 0 if wanted else np.ones(len(seeds), bool)
    for n in np.unique(sizes[extra]).tolist():
        blocks[tuple(seeds[extra & (sizes == n)].tolist())].append(n)
    return blocks


def _is_outdated(spec: RunSpec, versions: Versions) -> bool:
    """Whether it was computed by other versions of its pieces than the plugins now hold."""
    uses = sorted(spec.uses, key=lambda use: use.kind != "sensing")  # others are probed with it
    return not all(versions.is_current(use, spec.ensemble) for use in uses)


def outdated(study: Study, store: Store, versions: Versions) -> int:
    """How many results no sweep entry could show, as the plugins stand."""
    wanted = {spec.key for spec, _ in study.work}
    others = (s for s in store.specs() if s.key not in wanted and _is_outdated(s, versions))
    return sum(_stored(store, spec).total for spec in others)


def orphans(
    study: Study, store: Store, shared: Iterable[str], versions: Versions
) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each entry, with how many results it adds. It states the settings that are `shared` too."""
    wanted = {spec.key: grid for spec, grid in study.certificates()}
    wanted |= {group.key: grid for group in study.groups if (grid := group.grid()).total}
    current = (s for s in store.specs() if s.key in wanted or not _is_outdated(s, versions))
    stored = {spec.key: (spec, _stored(store, spec)) for spec in current}
    shown: dict[str, set[int]] = defaultdict(set)
    for key, (spec, grid) in stored.items():  # runs come first
        certifier = spec.certifier().key
        certified = set(stored[certifier][1].seeds.tolist()) if certifier in stored else set()
        for seeds, sizes in _unwanted(grid, wanted.get(key)).items():
            if spec.training is None:
                seeds, sizes = tuple(seed for seed in seeds if seed not in shown[key]), []
            certify = certified.issuperset(seeds) and not spec.ensemble.why_no_certificate()
            shown[certifier].update(seeds if certify else ())
            if seeds:
                block = Block(sizes, seeds, certify=certify)
                yield len(seeds) * max(len(sizes), 1), entry_of(spec, block, always=shared)
