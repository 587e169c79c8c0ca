"""`RunSpec`: the settings that identify stored results, and the hash that names their folder."""

import functools
import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from qsweep.engines.settings import AUTO, Observed, Training
from qsweep.model.array_files import ArrayFile
from qsweep.model.model_settings import FILE_KEYS, MODEL_NAMES, UNIQUE, Ensemble
from qsweep.plugins.config_keys import Value
from qsweep.plugins.plugin_registry import PluginUse, arguments_of

SETTING_NAMES = ["d", "m_star", *MODEL_NAMES, *Training.model_fields]
# The pydantic field that declares each setting, by the setting's name.
DECLARED = Ensemble.model_fields | Training.model_fields
# A run spec's key leaves out each setting that has the value given here. These values are part of
# the store's format, and must never change, even if the defaults do. Enter a new setting with the
# value that reproduces older runs: a file that lacks the setting is read as having that value.
IMPLIED: dict[str, Any] = {
    "teacher": "gaussian",
    "teacher_scale": 1.0,
    "spectrum": None,
    "spectrum_exponent": None,
    "inputs": "gaussian",
    "label_noise": 0.0,
    "m": None,
    "init": "identity",
    "init_scale": 1.0,
    "sensing": "rank-one",
    "starts": 1,
    "covariance_exponent": 0.0,
    "teacher_norm": "trace",
    "teacher_file": None,
    "inputs_file": None,
    "init_overlap": None,
    "field": "real",
    "engine": "gd",
    "learning_rate": 0.003,
    "threshold": 1e-5,
    "max_steps": None,
    "weight_decay": 0.0,
    "max_time": None,
    "batch_size": None,
    "online": False,
    "momentum": 0.0,
    "loss": "square",
    "loss_offset": 0.1,
    "constraint": "none",
    "temperature": 0.0,
    "weight_decay_times_n": 0.0,
}
# The settings that cannot change a certificate's verdict, so that runs which differ only in them
# share certificates. Whether the teacher is the unique fit depends only on the teacher's range and
# on what the samples measure, up to scale. Wherever certificates apply, these settings change
# neither. Every other model setting is part of a certificate's identity.
_SAME_VERDICTS = {
    *["teacher", "teacher_scale", "spectrum", "spectrum_exponent", "inputs", "label_noise"],
    *["m", "init", "init_scale", "starts", "teacher_norm", "init_overlap", *FILE_KEYS],
}


@dataclass(frozen=True)
class RunSpec:
    """All the settings of a set of runs or certificates, except the sample size n and the seed.

    Attributes:
        ensemble: The settings of the model: the teacher, the data, and the student's width and
            start.
        training: The settings of training. None means that the spec describes certificates, which
            decide without training whether the teacher is the only fit of the data.
        criterion: For certificates, "unique", or "least-trace" for the only fit of least trace.
    """

    ensemble: Ensemble
    training: Training | None
    criterion: str = UNIQUE

    @property
    def kind(self) -> str:
        """Either "runs" or "certificates": what the spec describes, and its folder in the store."""
        return "certificates" if self.training is None else "runs"

    def certificate_spec(self, criterion: str = UNIQUE) -> "RunSpec":
        """Return the spec of the certificates, by this `criterion`, that apply to these runs.

        Settings that cannot change a verdict are reset, so runs that differ only in those settings
        share their certificates.
        """
        kept = {name: value for name, value in self.ensemble if name not in _SAME_VERDICTS}
        return RunSpec(Ensemble.parse(kept), None, criterion)

    @functools.cached_property
    def custom_settings(self) -> dict[str, PluginUse | ArrayFile]:
        """The settings whose value is a user's plugin or array file, by the setting's name."""
        values = [*self.ensemble, *(self.training or ())]
        return {name: value for name, value in values if isinstance(value, PluginUse | ArrayFile)}

    @property
    def uses(self) -> list[PluginUse]:
        """The users' plugins that these settings name, each with its arguments."""
        return [value for value in self.custom_settings.values() if isinstance(value, PluginUse)]

    @property
    def _observing(self) -> dict[str, Value]:
        """The arguments of the user's observable plugins that the runs record, by name."""
        return self.training.observable_arguments if self.training else {}

    def arguments(self) -> dict[str, Value]:
        """Return the arguments of all the plugins that the runs use, by their config keys."""
        observables = PluginUse("observable", "an observable", "", tuple(self._observing.items()))
        return arguments_of([*self.uses, observables])

    def settings(self) -> dict[str, Any]:
        """Return every setting by name, with the width and the step budget resolved for this d.

        A plugin or an array file appears as its name. The extra entry `pieces` then holds its full
        description, from which `from_settings` can rebuild the spec.
        """
        values = dict(self.ensemble) | {"m": self.ensemble.width}
        if self.training is not None:
            values |= dict(self.training)
            values["max_steps"] = self.training.budget(self.ensemble.d)
        values |= {name: str(value) for name, value in self.custom_settings.items()}
        plugins: dict[str, object] = {
            name: value.to_dict() for name, value in self.custom_settings.items()
        }
        plugins |= {"record": self._observing} if self._observing else {}
        named = {name: values[name] for name in SETTING_NAMES if name in values}
        named |= {"criterion": self.criterion} if self.criterion != UNIQUE else {}
        return named | {"pieces": plugins} if plugins else named

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> Self:
        """Rebuild a spec from the dict that `settings()` returns, without loading any plugin.

        A missing setting takes its value in `IMPLIED`. The entry `pieces` may be a dict, or the
        JSON text of a table's cell.
        """
        trained = not Training.model_fields.keys().isdisjoint(settings)
        values = {k: v for k, v in IMPLIED.items() if trained or k in Ensemble.model_fields}
        values |= settings
        criterion = values.pop("criterion", UNIQUE)
        plugins = values.pop("pieces", None) or {}
        plugins = dict(json.loads(plugins) if isinstance(plugins, str) else plugins)
        observing = (
            {"observing": list(plugins.pop("record").items())} if "record" in plugins else {}
        )
        for name, saved in plugins.items():
            values[name] = (ArrayFile if name in FILE_KEYS else PluginUse).from_dict(saved)
        training = {k: v for k, v in values.items() if k in Training.model_fields}
        ensemble = Ensemble.parse({k: v for k, v in values.items() if k not in training})
        training_class = Observed if observing else Training
        return cls(
            ensemble, training_class.parse(training | observing) if training else None, criterion
        )

    def columns(self) -> dict[str, Any]:
        """Return the settings and the plugins' arguments as table cells, by column name."""
        values = self.settings() | self.arguments()
        values |= {k: " ".join(map(str, v)) for k, v in values.items() if isinstance(v, tuple)}
        if values.get("learning_rate") == AUTO:  # each run then has a rate of its own
            values["learning_rate"] = None
        if values.get("weight_decay_times_n"):  # and likewise a weight decay
            values["weight_decay"] = None
        values["pieces"] = json.dumps(values["pieces"]) if "pieces" in values else None
        return values | {"estimated_on": self.ensemble.estimated_on()}

    @functools.cached_property
    def key(self) -> str:
        """The unique name of this spec, used for its folder in the store: d, m_star and a hash.

        The hash covers only the settings that differ from `IMPLIED`, so adding a setting to qsweep
        leaves existing keys unchanged.
        """
        settings = {k: v for k, v in self.settings().items() if k in DECLARED}
        named = {k: v for k, v in settings.items() if k not in IMPLIED or v != IMPLIED[k]}
        named |= {name: value.identity() for name, value in self.custom_settings.items()}
        named |= {"record": self._observing} if self._observing else {}
        named |= {"criterion": self.criterion} if self.criterion != UNIQUE else {}
        # The 1 is part of the hash of every stored folder, and so must stay.
        text = json.dumps([1, named], sort_keys=True)
        digest = hashlib.sha256(text.encode()).hexdigest()[:16]
        return f"d{self.ensemble.d}-m{self.ensemble.m_star}-{digest}"
