"""What a stored result is a result of."""

import functools
import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from qsweep.engines.settings import AUTO, Observed, Training
from qsweep.model.array_files import ArrayFile
from qsweep.model.model_settings import FILE_KEYS, MODEL_NAMES, Ensemble
from qsweep.plugins.config_keys import Value
from qsweep.plugins.plugin_registry import PluginUse, arguments_of

SETTING_NAMES = ["d", "m_star", *MODEL_NAMES, *Training.model_fields]
DECLARED = Ensemble.model_fields | Training.model_fields
# A run's key leaves out each setting that has the value given here. These values are part of the
# store's format, and never change, whatever the defaults become. A new setting is entered with
# the value that leaves older runs as they were, which older files are then read as having.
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
}
# Uniqueness depends only on the teacher's range and on what the samples measure, up to scale.
# These settings change neither, wherever there are certificates. Any other is in their identity.
_SAME_VERDICTS = {
    *["teacher", "teacher_scale", "spectrum", "spectrum_exponent", "inputs", "label_noise"],
    *["m", "init", "init_scale", "starts", "teacher_norm", "init_overlap", *FILE_KEYS],
}


@dataclass(frozen=True)
class RunSpec:
    """The settings of some runs or, without `training`, of some certificates."""

    ensemble: Ensemble
    training: Training | None

    @property
    def kind(self) -> str:
        return "certificates" if self.training is None else "runs"

    def certifier(self) -> "RunSpec":
        """The certificates of these runs. Models that must have the same verdicts share them."""
        kept = {name: value for name, value in self.ensemble if name not in _SAME_VERDICTS}
        return RunSpec(Ensemble.parse(kept), None)

    @functools.cached_property
    def own(self) -> dict[str, PluginUse | ArrayFile]:
        """The settings that are a user's pieces or files."""
        values = [*self.ensemble, *(self.training or ())]
        return {name: value for name, value in values if isinstance(value, PluginUse | ArrayFile)}

    @property
    def uses(self) -> list[PluginUse]:
        return [value for value in self.own.values() if isinstance(value, PluginUse)]

    @property
    def _observing(self) -> dict[str, Value]:
        return self.training.observable_arguments if self.training else {}

    def arguments(self) -> dict[str, Value]:
        """The keys of its pieces."""
        observables = PluginUse("observable", "an observable", "", tuple(self._observing.items()))
        return arguments_of([*self.uses, observables])

    def settings(self) -> dict[str, Any]:
        """Every setting, with those that depend on d worked out.

        A user's are given by name, and `pieces` then holds all that is known of them.
        """
        values = dict(self.ensemble) | {"m": self.ensemble.width}
        if self.training is not None:
            values |= dict(self.training)
            values["max_steps"] = self.training.budget(self.ensemble.d)
        values |= {name: str(value) for name, value in self.own.items()}
        pieces: dict[str, object] = {name: value.to_dict() for name, value in self.own.items()}
        pieces |= {"record": self._observing} if self._observing else {}
        named = {name: values[name] for name in SETTING_NAMES if name in values}
        return named | {"pieces": pieces} if pieces else named

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> Self:
        """It needs no plugin. `pieces` may be a table's cell."""
        trained = not Training.model_fields.keys().isdisjoint(settings)
        values = {k: v for k, v in IMPLIED.items() if trained or k in Ensemble.model_fields}
        values |= settings
        pieces = values.pop("pieces", None) or {}
        pieces = dict(json.loads(pieces) if isinstance(pieces, str) else pieces)
        observing = {"observing": list(pieces.pop("record").items())} if "record" in pieces else {}
        for name, saved in pieces.items():
            values[name] = (ArrayFile if name in FILE_KEYS else PluginUse).from_dict(saved)
        training = {k: v for k, v in values.items() if k in Training.model_fields}
        ensemble = Ensemble.parse({k: v for k, v in values.items() if k not in training})
        kind = Observed if observing else Training
        return cls(ensemble, kind.parse(training | observing) if training else None)

    def columns(self) -> dict[str, Any]:
        """`settings` and `arguments` as table cells."""
        values = self.settings() | self.arguments()
        values |= {k: " ".join(map(str, v)) for k, v in values.items() if isinstance(v, tuple)}
        if values.get("learning_rate") == AUTO:  # each run has its own
            values["learning_rate"] = None
        values["pieces"] = json.dumps(values["pieces"]) if "pieces" in values else None
        return values | {"estimated_on": self.ensemble.estimated_on()}

    @functools.cached_property
    def key(self) -> str:
        """A hash of the settings that differ from `IMPLIED`, so a new setting moves nothing."""
        settings = {k: v for k, v in self.settings().items() if k in DECLARED}
        named = {k: v for k, v in settings.items() if k not in IMPLIED or v != IMPLIED[k]}
        named |= {name: value.identity() for name, value in self.own.items()}
        named |= {"record": self._observing} if self._observing else {}
        text = json.dumps([1, named], sort_keys=True)  # the 1 is in every stored folder's hash
        digest = hashlib.sha256(text.encode()).hexdigest()[:16]
        return f"d{self.ensemble.d}-m{self.ensemble.m_star}-{digest}"
