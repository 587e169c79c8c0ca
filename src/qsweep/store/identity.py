"""What a stored result is a result of."""

import functools
import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from qsweep.engines.settings import AUTO, Training
from qsweep.model.settings import MODEL_NAMES, Ensemble

SETTING_NAMES = ["d", "m_star", *MODEL_NAMES, *Training.model_fields]
DECLARED = Ensemble.model_fields | Training.model_fields
# Uniqueness depends only on the teacher's range and on what the samples measure, up to scale.
# These settings change neither, wherever there are certificates. Any other is in their identity.
_SAME_VERDICTS = {
    *["teacher", "teacher_scale", "spectrum", "spectrum_exponent", "inputs", "label_noise"],
    *["m", "init", "init_scale", "starts", "teacher_norm"],
}


@dataclass(frozen=True)
class Subject:
    """The settings of some runs or, without `training`, of some certificates."""

    ensemble: Ensemble
    training: Training | None

    @property
    def kind(self) -> str:
        return "certificates" if self.training is None else "runs"

    def certifier(self) -> "Subject":
        """The certificates of these runs. Models that must have the same verdicts share them."""
        return Subject(Ensemble.parse(self.ensemble.model_dump(exclude=_SAME_VERDICTS)), None)

    def settings(self) -> dict[str, Any]:
        """Every setting, with those that depend on d worked out."""
        values = self.ensemble.model_dump() | {"m": self.ensemble.width}
        if self.training is not None:
            values |= self.training.model_dump()
            values["max_steps"] = self.training.budget(self.ensemble.d)
        return {name: values[name] for name in SETTING_NAMES if name in values}

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> Self:
        training = {k: v for k, v in settings.items() if k in Training.model_fields}
        ensemble = Ensemble.parse({k: v for k, v in settings.items() if k not in training})
        return cls(ensemble, Training.parse(training) if training else None)

    def columns(self) -> dict[str, Any]:
        """`settings` as table cells."""
        values = self.settings()
        if values["spectrum"] is not None:
            values["spectrum"] = " ".join(map(repr, values["spectrum"]))
        if values.get("learning_rate") == AUTO:  # each run has its own
            values["learning_rate"] = None
        return values

    @functools.cached_property
    def key(self) -> str:
        """A hash of the settings that differ from their defaults, so new settings move nothing."""
        named = {k: v for k, v in self.settings().items() if v != DECLARED[k].default}
        text = json.dumps([1, named], sort_keys=True)  # the 1 is in every stored folder's hash
        digest = hashlib.sha256(text.encode()).hexdigest()[:16]
        return f"d{self.ensemble.d}-m{self.ensemble.m_star}-{digest}"
