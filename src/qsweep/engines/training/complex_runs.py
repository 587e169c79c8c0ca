"""Training a complex instance, by training its real form and translating the result back.

`model.complex_field` defines the real form. No solver knows of complex numbers, and no user or
plugin sees the real form.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from qsweep._util.array_types import Array
from qsweep.devices.numpy_device import HOST
from qsweep.engines.objectives import hessian_spectrum
from qsweep.engines.objectives.objective_factory import objective_of
from qsweep.engines.recording_settings import Recording
from qsweep.engines.settings import Training
from qsweep.engines.solver_choice import real_model
from qsweep.engines.solvers.base_solver import State
from qsweep.engines.state.cells import Cells
from qsweep.engines.state.initial_weights import Factor
from qsweep.engines.training.plugin_observables import observe
from qsweep.engines.training.run_result import Run
from qsweep.model import complex_field
from qsweep.model.complex_field import complex_matrix, complex_rows, real_matrix, real_rows
from qsweep.model.instance import Instance
from qsweep.model.sensing import RANK_ONE
from qsweep.plugins import return_checks
from qsweep.plugins.plugin_registry import PluginUse

# The real form has half the squared norm in twice the dimension, and so a quarter of the mse.
_MSE_RATIO = 4


class RealForm(Instance):
    """The real instance whose training is that of a complex instance.

    Args:
        original: The complex instance.
        training: The settings, which decide whether samples and hidden units are paired.
        rank: The rank of the initial student, or 0 to rule out pairing.

    Attributes:
        is_paired: Whether each complex sample and hidden unit has two rows, or only one.
    """

    def __init__(self, original: Instance, training: Training, rank: int) -> None:
        vars(self).update(vars(original))
        self._original, self._ensemble = original, real_model(original._ensemble, training, rank)
        self.sensing = str(self._ensemble.sensing)
        self.is_paired = self.sensing == RANK_ONE
        self.inputs, self.noise = self._samples(original.inputs, original.noise)
        self._test = original._test and self._samples(*original._test)
        self.teacher = None if original.teacher is None else real_matrix(original.teacher)
        self._covariance = complex_field.real_covariance(original._covariance)
        self.weights = self._units(original.weights)

    def _samples(self, inputs: Array, values: Array) -> tuple[Array, Array]:
        """Return the real rows for complex `inputs`, and for each row its input's value."""
        rows = complex_field.real_inputs(inputs)
        return (complex_field.paired(rows), values.repeat(2)) if self.is_paired else (rows, values)

    def _units(self, units: Array) -> Array:
        """Return the real hidden units that give the same initial student as complex `units`."""
        return complex_field.paired(real_rows(units)) if self.is_paired else real_rows(units)

    def _start(self, number: int = 0) -> Array:
        return self._units(self._original._start(number))

    def complex_weights(self, weights: Array) -> Array:
        """Return the complex weights that trained `weights`, or a stack of them, stand for."""
        return complex_rows(complex_field.unpaired_weights(weights) if self.is_paired else weights)


def _on_real_form(use: PluginUse, instance: Instance) -> PluginUse:
    """Return an optimiser or estimator for the real form, which calls `use` on complex arrays."""
    target, d = use.plugin.target, instance.d

    def optimiser(weights: Array, gradient: Array, *others: object, **keys: object) -> Array:
        units = complex_rows(weights)
        stepped = target(units, complex_rows(gradient), *others, **keys)
        if not (complex_field.is_complex(stepped) and np.shape(stepped) == units.shape):
            raise use.fault(f"must return the next weights, complex and of shape {units.shape}")
        return real_rows(stepped)

    def estimator(_: Instance, **keys: object) -> Array:
        found = target(instance._view_for_plugins(), **keys)
        student = complex_field.returned(use, found, "a d × d student", (d, d))
        if np.abs(student - student.conj().T).max() > 1e-6 * np.abs(student).max():
            raise use.fault("must return a Hermitian matrix, such as np.outer(z, z.conj())")
        return real_matrix(student)

    wrapper: Any = optimiser if use.kind == "optimiser" else estimator
    return dataclasses.replace(use, bound=dataclasses.replace(use.plugin, target=wrapper))


def in_real_form(instance: Instance, training: Training) -> tuple[Instance, Training]:
    """Return the instance and the settings that solvers are given. Real ones are unchanged.

    Args:
        instance: A real or complex instance.
        training: The training settings.
    """
    if instance.field == complex_field.REAL:
        return instance, training
    if isinstance(training.engine, PluginUse):
        training = training.model_copy(update={"engine": _on_real_form(training.engine, instance)})
    rank = int(np.linalg.matrix_rank(instance.weights))
    return RealForm(instance, training, rank), training.at(instance.n)


class ComplexTrainer:
    """A trainer of a complex instance, with the methods of `Trainer`.

    Args:
        make_trainer: Builds the trainer of the real form, from the arguments of `Trainer`.
        instance: The complex instance.
        training: The training settings.
        recording: Which observables to record, and when.
        cells: The set-up that earlier runs have left.
    """

    def __init__(
        self,
        make_trainer: Callable[..., Any],
        instance: Instance,
        training: Training,
        recording: Recording,
        cells: Cells | None,
    ) -> None:
        self._instance, self._training, self._recording = instance, training, recording
        real, real_training = in_real_form(instance, training)
        assert isinstance(real, RealForm)
        # The Hessian and users' observables are computed here, from what these record.
        saved = recording.saved_during_run if recording.record else ()
        if instance.teacher is None:
            saved = tuple(n for n in saved if n in recording.record or n not in ("mse", "overlap"))
        inner = Recording.from_dict({"record": saved, "record_times": recording.record_times})
        self._real, self._trainer = real, make_trainer(real, real_training, inner, HOST, cells)

    def snapshot(self) -> State:
        """Return a checkpoint, which holds the real form's arrays."""
        return dict(self._trainer.snapshot())

    def restore(self, snapshot: Mapping[str, np.ndarray]) -> None:
        """Resume the run from a checkpoint that the method `snapshot` returned."""
        self._trainer.restore(snapshot)

    def position(self) -> str:
        """Return a short text for logs, with the run's sample size and its current time."""
        text: str = self._trainer.position()
        return text.replace(f"n = {self._real.n},", f"n = {self._instance.n},")

    def advance(self) -> Run | None:
        """Train briefly. Return the complex result if the run has ended, and None until then."""
        run: Run | None = self._trainer.advance()
        if run is None:
            return None
        with np.errstate(all="ignore"):  # a diverged student may overflow
            weights = None if run.weights is None else self._real.complex_weights(run.weights)
            return dataclasses.replace(
                run,
                student=complex_matrix(run.student),
                mse=run.mse and _MSE_RATIO * run.mse,
                _samples=self._recorded(run._samples),
                _weights=None if weights is None else (Factor.whole(weights), weights),
            )

    def _recorded(self, real: dict[str, Array]) -> dict[str, Array]:
        """Return the run's recorded observables by name, given those of the real form."""
        instance, training, recording = self._instance, self._training, self._recording
        translations: dict[str, Callable[[Array], Array]] = {
            "mse": lambda values: _MSE_RATIO * values,
            "eigenvalues": lambda values: values[:, ::2] + values[:, 1::2],
            "student": complex_matrix,
            "weights": self._real.complex_weights,
        }
        samples = {name: translations.get(name, np.asarray)(real[name]) for name in real}
        if (
            "hessian" in recording.record
        ):  # paired weights would add directions that are not complex
            single: Instance = RealForm(instance, training, rank=0)
            single = single._with_zero_teacher() if instance.teacher is None else single
            objective = objective_of(single, training.at(instance.n))
            samples |= hessian_spectrum.along_a_run(objective, real_rows(samples["weights"]))
        for use in recording.plugin_observables:
            students = return_checks.read_only(samples["student"])
            samples[use.name] = observe(use, students, instance, training)
        return {name: samples[name] for name in ("time", *recording.kept) if samples}
