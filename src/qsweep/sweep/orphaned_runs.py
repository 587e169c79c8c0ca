"""Finding orphans, which are stored results that the current config does not ask for."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from qsweep.model.model_settings import UNIQUE
from qsweep.store.arrow_conversion import to_integers
from qsweep.store.run_identity import RunSpec
from qsweep.store.seed_and_size_sets import Block, Grid
from qsweep.store.shards import Store
from qsweep.store.study_definition import Study, entry_of
from qsweep.sweep.plugin_versions import Versions


def _stored_grid(store: Store, spec: RunSpec) -> Grid:
    """Return the grid of all (seed, n) pairs for which the store has a result under a run spec."""
    tables = list(store.shard_set(spec).scan(0, 2**63, ["seed", "n"]))
    seeds, sizes = ([to_integers(table[name]) for table in tables] for name in ("seed", "n"))
    empty = np.zeros(0, int)
    return Grid.of_pairs(np.concatenate([empty, *seeds]), np.concatenate([empty, *sizes]))


def _unwanted_blocks(stored: Grid, wanted: Grid | None) -> dict[tuple[int, ...], list[int]]:
    """Return the pairs that are stored but not wanted, grouped into rectangular blocks.

    The result maps each tuple of seeds to the sample sizes at which exactly those seeds are extra.
    """
    seeds, sizes = (np.array(values, np.int64) for values in stored.pairs())
    blocks = defaultdict(list)
    extra = wanted.locate(seeds, sizes) < 0 if wanted else np.ones(len(seeds), bool)
    for n in np.unique(sizes[extra]).tolist():
        blocks[tuple(seeds[extra & (sizes == n)].tolist())].append(n)
    return blocks


def _is_outdated(spec: RunSpec, versions: Versions) -> bool:
    """Return whether a stored run spec uses a plugin that has since changed or is not loaded."""
    # The sensing comes first, because other plugins are probed with it.
    uses = sorted(spec.uses, key=lambda use: use.kind != "sensing")
    return not all(versions.is_current(use, spec.ensemble) for use in uses)


def count_outdated(study: Study, store: Store, versions: Versions) -> int:
    """Count the stored results that were made by other versions of the plugins.

    No sweep entry can ask for these results until the plugins are changed back.
    """
    wanted = {spec.key for spec, _ in study.work}
    others = (
        spec for spec in store.specs() if spec.key not in wanted and _is_outdated(spec, versions)
    )
    return sum(_stored_grid(store, spec).total for spec in others)


def orphans(
    study: Study, store: Store, shared: Iterable[str], versions: Versions
) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield (number of results, sweep entry) for stored results that the study does not ask for.

    Adding an entry to the config would bring its results into the study. Results of other versions
    of the plugins are left out.

    Args:
        study: The study that the config describes.
        store: The study's store.
        shared: The keys that the config sets under `model` and `training`. Each entry states these
            explicitly, so that it does not inherit the config's values.
        versions: The source of the labels of the plugins' current versions.
    """
    wanted = {spec.key: grid for spec, grid in study.certificates()}
    wanted |= {group.key: grid for group in study.groups if (grid := group.grid()).total}
    current = (
        spec for spec in store.specs() if spec.key in wanted or not _is_outdated(spec, versions)
    )
    stored = {spec.key: (spec, _stored_grid(store, spec)) for spec in current}
    covered_seeds: dict[str, set[int]] = defaultdict(set)
    # Runs come before certificates, so a certificate that an entry for runs already covers gets no
    # entry of its own.
    for key, (spec, grid) in stored.items():
        certificate_spec = spec.certificate_spec().key
        certified = (
            set(stored[certificate_spec][1].seeds.tolist()) if certificate_spec in stored else set()
        )
        for seeds, sizes in _unwanted_blocks(grid, wanted.get(key)).items():
            if spec.training is None:
                seeds, sizes = tuple(seed for seed in seeds if seed not in covered_seeds[key]), []
            certify = certified.issuperset(seeds) and not spec.ensemble.why_no_certificate()
            covered_seeds[certificate_spec].update(
                seeds if certify and spec.criterion == UNIQUE else ()
            )
            if seeds:
                block = Block(sizes, seeds, certify=certify)
                yield len(seeds) * max(len(sizes), 1), entry_of(spec, block, always=shared)
