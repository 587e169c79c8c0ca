"""Which settings a study varies, and how to name its groups by them."""

import json

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from qsweep.engines.settings import Engine, Training, default_rate, paper_budget, traits_of
from qsweep.model.model_settings import MODEL_NAMES
from qsweep.plugins.plugin_registry import PluginUse

SETTINGS = [*MODEL_NAMES, *Training.model_fields]
CERTIFIED_BY = ["d", "m_star", "covariance_exponent"]  # with the seed, a row of `certificates`


def _pieces(groups: pd.DataFrame) -> list[dict[str, dict[str, object]]]:
    return [json.loads(cell) if isinstance(cell, str) else {} for cell in groups["pieces"]]


def settings_of(groups: pd.DataFrame) -> list[str]:
    """`SETTINGS`, and the keys of the users' pieces in these rows."""
    keys: set[str] = set()
    for pieces in _pieces(groups.drop_duplicates("pieces")):
        keys.update(pieces.pop("record", {}))
        uses = (PluginUse.from_dict(saved) for saved in pieces.values() if "code" in saved)
        keys.update(name for use in uses for name, _ in use.arguments)
    return SETTINGS + sorted(keys)


def engines_of(groups: pd.DataFrame) -> list[Engine]:
    """Each row's."""
    own = [pieces.get("engine") for pieces in _pieces(groups)]
    named = zip(groups["engine"], own, strict=True)
    return [traits_of(PluginUse.from_dict(saved) if saved else name) for name, saved in named]


def some(values: ArrayLike, most: int) -> list[int]:
    """Evenly spread, with both ends."""
    values = np.unique(values)
    places = np.linspace(0, len(values) - 1, min(most, len(values))).round().astype(int)
    return list(values[places].tolist())


def is_geometric(values: ArrayLike) -> bool:
    """Whether a grid is better seen on a logarithmic axis. Its zeros are ignored."""
    grid = np.unique(np.asarray(values, float))
    grid = grid[(grid > 0) & (grid < np.inf)]
    if len(grid) < 3:
        return False
    by_ratios, by_steps = (gaps.std() / gaps.mean() for gaps in np.diff([np.log(grid), grid]))
    span = grid[-1] / grid[0]
    return bool(by_ratios < by_steps and (span >= 30 or (span >= 4 and by_ratios < 0.35)))


def wants_logarithms(sizes: ArrayLike, groups: pd.DataFrame) -> bool:
    """Whether a power law is to be looked for along these sample sizes or widths."""
    exponents = groups.get("spectrum_exponent", 0)  # which a foreign table lacks
    decaying = np.all(exponents > 0) and len(np.unique(sizes)) > 2
    return bool(decaying) or is_geometric(sizes)


def show(value: object, digits: int = 6) -> str:
    """A value as text, with a number rounded to so many significant digits."""
    if pd.isna(value):
        return "none"
    rounded = isinstance(value, float) or (isinstance(value, int) and value > 1e5)
    return f"{value:.{digits}g}" if rounded else str(value)


def shown(groups: pd.DataFrame, name: str) -> pd.Series:
    """A setting's values as text, with as many digits as it takes to tell them apart.

    A group has no learning rate of its own if that is `auto`.
    """
    values, distinct = groups[name].tolist(), groups[name].dropna().drop_duplicates().tolist()
    enough = (k for k in range(6, 17) if len({show(one, k) for one in distinct}) == len(distinct))
    digits = next(enough, 17)
    texts = [show(value, digits) for value in values]
    if name == "learning_rate":
        texts = ["auto" if text == "none" else text for text in texts]
    return pd.Series(texts, groups.index, str, name)


def _is_simpler(relative: pd.Series, texts: pd.Series, d: pd.Series) -> bool:
    """Whether a setting has fewer values when written in terms of d, and none are merged."""
    merged = (texts.groupby([d, relative]).nunique() > 1).any()
    return bool(relative.nunique() < texts.nunique() and not merged)


def coordinates(groups: pd.DataFrame) -> pd.DataFrame:
    """Text columns that tell the groups apart: d, m_star and each axis.

    An axis is a setting with several values. Widths, noise and budgets that follow d are written in
    terms of it, so that m = d or `max_steps: paper` is one value. So is a learning rate that
    changes only with d, as it must for stability, or that is each engine's default.
    """
    settings = settings_of(groups)
    names = ["d", "m_star", *settings]
    table = pd.DataFrame({name: shown(groups, name) for name in names})
    for name in ("m", "m_star"):
        relative = (groups[name] / groups["d"]).map(lambda x: "d" if x == 1 else f"{x:g}d")
        if _is_simpler(relative, table[name], groups["d"]):
            table[name] = relative
    on_paper = groups["max_steps"] == groups["d"].map(paper_budget)
    table["max_steps"] = table["max_steps"].mask(on_paper, "paper")
    engines = engines_of(groups)
    usual = [engine.budget(d) for engine, d in zip(engines, groups["d"], strict=True)]
    if (groups["max_steps"].isna() | (groups["max_steps"] == usual)).all():
        table["max_steps"] = ""  # it follows from the engine
    deltas = (groups["label_noise"] ** 2 / groups["d"]).map("√({:g}d)".format)
    if _is_simpler(deltas, table["label_noise"], groups["d"]):
        table["label_noise"] = deltas.mask(groups["label_noise"] == 0, "0")
    fixed = {name for name in settings if len(set(table[name].tolist())) < 2}
    fixed |= {key for key in settings[len(SETTINGS) :] if groups[key].nunique() < 2}  # or unused
    by_default = table["learning_rate"] == [show(default_rate(engine)) for engine in engines]
    if by_default.all() or table.groupby("d")["learning_rate"].nunique().max() < 2:
        fixed.add("learning_rate")
    return table.drop(columns=list(fixed))
