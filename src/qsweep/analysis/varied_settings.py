"""Finding the settings that vary within a study, and labelling its groups by them.

It also has the helpers that tables and figures share to format values and to thin out a grid.
"""

import json

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from qsweep.engines.settings import Engine, Training, default_rate, paper_budget, traits_of
from qsweep.model.complex_field import COMPLEX, REAL
from qsweep.model.model_settings import MODEL_NAMES
from qsweep.plugins.plugin_registry import PluginUse

# The names of the built-in settings of the model and of training, other than d and m_star.
SETTINGS = [*MODEL_NAMES, *Training.model_fields]
_OVER_N = "weight_decay_times_n"
# The settings that, together with the seed, identify a row of the table `certificates`.
CERTIFIED_BY = ["d", "m_star", "covariance_exponent", "field"]


def _plugins_of(groups: pd.DataFrame) -> list[dict[str, dict[str, object]]]:
    """Return each row's plugins, parsed from the JSON in the column `pieces`; {} if it has none."""
    return [json.loads(cell) if isinstance(cell, str) else {} for cell in groups["pieces"]]


def settings_of(groups: pd.DataFrame) -> list[str]:
    """Return the names of the built-in settings, then those that these groups' plugins add."""
    keys: set[str] = set()
    for plugins in _plugins_of(groups.drop_duplicates("pieces")):
        keys.update(plugins.pop("record", {}))
        uses = (PluginUse.from_dict(saved) for saved in plugins.values() if "code" in saved)
        keys.update(name for use in uses for name, _ in use.arguments)
    return SETTINGS + sorted(keys.difference(SETTINGS))


def certified_by(groups: pd.DataFrame) -> pd.DataFrame:
    """Return the columns `CERTIFIED_BY` of these groups, on which their certificates can be joined.

    A plugin's key may have replaced the column `field`, and the groups are then real.
    """
    return groups[CERTIFIED_BY].assign(field=np.where(groups["field"] == COMPLEX, COMPLEX, REAL))


def engines_of(groups: pd.DataFrame) -> list[Engine]:
    """Return the traits of each row's training engine, whether it is built in or a plugin."""
    engine_plugins = [plugins.get("engine") for plugins in _plugins_of(groups)]
    named = zip(groups["engine"], engine_plugins, strict=True)
    return [traits_of(PluginUse.from_dict(saved) if saved else name) for name, saved in named]


def some(values: ArrayLike, most: int) -> list[int]:
    """Return at most `most` of the distinct `values`, sorted and evenly spaced by rank.

    The smallest and the largest are included if `most` is at least 2.
    """
    values = np.unique(values)
    indices = np.linspace(0, len(values) - 1, min(most, len(values))).round().astype(int)
    return list(values[indices].tolist())


def is_geometric(values: ArrayLike) -> bool:
    """Return whether a grid of values is better shown on a logarithmic axis than on a linear one.

    Its three or more positive values must be more evenly spaced in their logarithms than in
    themselves. They must also span a factor of 30, or a factor of 4 with nearly constant ratios.
    Those limits are heuristics. Zeros and infinities are ignored.
    """
    grid = np.unique(np.asarray(values, float))
    grid = grid[(grid > 0) & (grid < np.inf)]
    if len(grid) < 3:
        return False
    by_ratios, by_steps = (gaps.std() / gaps.mean() for gaps in np.diff([np.log(grid), grid]))
    span = grid[-1] / grid[0]
    return bool(by_ratios < by_steps and (span >= 30 or (span >= 4 and by_ratios < 0.35)))


def wants_logarithms(sizes: ArrayLike, groups: pd.DataFrame) -> bool:
    """Return whether to look for a power law, on logarithmic axes, along these `sizes`.

    `sizes` are sample sizes or widths. The answer is yes if their grid is geometric, or if there
    are at least three and the teachers of all `groups` have a power-law spectrum.
    """
    exponents = groups.get("spectrum_exponent", 0)  # an imported table lacks this column
    decaying = np.all(exponents > 0) and len(np.unique(sizes)) > 2
    return bool(decaying) or is_geometric(sizes)


def show(value: object, digits: int = 6) -> str:
    """Return a value as text, or "none" if it is missing.

    Floats, and integers above 10⁵, are rounded to `digits` significant digits.
    """
    if pd.isna(value):
        return "none"
    rounded = isinstance(value, float) or (isinstance(value, int) and value > 1e5)
    return f"{value:.{digits}g}" if rounded else str(value)


def shown(groups: pd.DataFrame, name: str) -> pd.Series:
    """Return the setting `name` of each group as text, with enough digits to tell values apart.

    A missing learning rate is shown as "auto", since each run of such a group chooses its own. A
    weight decay that falls with n is shown like "0.5/n".
    """
    values, distinct = groups[name].tolist(), groups[name].dropna().drop_duplicates().tolist()
    enough = (k for k in range(6, 17) if len({show(one, k) for one in distinct}) == len(distinct))
    digits = next(enough, 17)
    texts = [show(value, digits) for value in values]
    if name == "learning_rate":
        texts = ["auto" if text == "none" else text for text in texts]
    if name == "weight_decay" and _OVER_N in groups and groups[_OVER_N].any():
        over_n = shown(groups, _OVER_N) + "/n"
        return over_n.where(groups[_OVER_N] > 0, texts).rename(name)
    return pd.Series(texts, groups.index, str, name)


def _is_simpler(relative: pd.Series, texts: pd.Series, d: pd.Series) -> bool:
    """Return whether a setting has fewer distinct values when it is written in terms of d.

    `texts` are its plain values and `relative` the same in terms of d, such as "0.5d". The answer
    is False if the relative form would merge values that differ at the same d.
    """
    merged = (texts.groupby([d, relative]).nunique() > 1).any()
    return bool(relative.nunique() < texts.nunique() and not merged)


def differing_settings(groups: pd.DataFrame) -> pd.DataFrame:
    """Return the settings that tell `groups` apart, as a table of text with the same index.

    Its columns are d, m_star and each setting that takes several values. Widths, label noise and
    step budgets that are determined by d are written in terms of d, so that m = d or
    `max_steps: paper` counts as one value. The learning rate gets no column if it changes only with
    d, as it must for stability, or if it is each engine's default.
    """
    settings = settings_of(groups)
    names = ["d", "m_star", *settings]
    table = pd.DataFrame({name: shown(groups, name) for name in names})
    plugin_keys = groups[settings[len(SETTINGS) :]].select_dtypes("number").dropna(axis=1)
    for name in ("m", "m_star", *plugin_keys):
        relative = (groups[name] / groups["d"]).map(lambda x: "d" if x == 1 else f"{x:g}d")
        if _is_simpler(relative, table[name], groups["d"]):
            table[name] = relative
    on_paper = groups["max_steps"] == groups["d"].map(paper_budget)
    table["max_steps"] = table["max_steps"].mask(on_paper, "paper")
    engines = engines_of(groups)
    default_budgets = [engine.budget(d) for engine, d in zip(engines, groups["d"], strict=True)]
    if (groups["max_steps"].isna() | (groups["max_steps"] == default_budgets)).all():
        table["max_steps"] = ""  # every group has its engine's default, so this is no label
    deltas = (groups["label_noise"] ** 2 / groups["d"]).map("√({:g}d)".format)
    if _is_simpler(deltas, table["label_noise"], groups["d"]):
        table["label_noise"] = deltas.mask(groups["label_noise"] == 0, "0")
    fixed = {name for name in settings if len(set(table[name].tolist())) < 2}
    fixed.add(_OVER_N)  # the column `weight_decay` shows it
    # A plugin's setting is missing in the groups that lack the plugin, which is no second value.
    fixed |= {key for key in settings[len(SETTINGS) :] if groups[key].nunique() < 2}
    by_default = table["learning_rate"] == [show(default_rate(engine)) for engine in engines]
    if by_default.all() or table.groupby("d")["learning_rate"].nunique().max() < 2:
        fixed.add("learning_rate")
    return table.drop(columns=list(fixed))


def entry_names(groups: pd.DataFrame) -> pd.Series:
    """Return the name that the config gives each group, or "" if it gives none.

    The column `name` holds no such names if a plugin has a key that is called so.
    """
    if "name" not in groups or "name" in settings_of(groups):
        return pd.Series("", groups.index, str)
    return groups["name"].astype(object).fillna("").astype(str)


def is_determined(values: pd.Series, by: list[pd.Series]) -> bool:
    """Return whether rows that agree in all the columns `by` also agree in `values`."""
    return bool(values.groupby(by).nunique().max() < 2)


def coordinates(groups: pd.DataFrame) -> pd.DataFrame:
    """Return the labels that tell `groups` apart, as a table of text with the same index.

    Without names, they are the `differing_settings`. Otherwise the first column is `name`, which
    stands for all settings in which the named entries differ. Besides d and m_star, a setting keeps
    its column only if every entry sweeps it over the same values. A setting that only some entries
    sweep is added to their names, as in "Adam, batch_size = 8".
    """
    table, names = differing_settings(groups), entry_names(groups)
    if not names.any():
        return table
    shared = [
        key
        for key in table
        if key in ("d", "m_star") or table[key].groupby(names).agg(frozenset).nunique() == 1
    ]
    labels = names.replace("", "unnamed")
    for key in table.columns.drop(shared):
        alike = table[key].groupby([labels, *(table[other] for other in shared)])
        swept = (alike.transform("nunique") > 1).groupby(labels).transform("any")
        labels = labels.mask(swept, labels + f", {key} = " + table[key])
    return pd.concat([labels.rename("name"), table[shared]], axis=1)
