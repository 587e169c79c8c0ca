"""Building the objective of a run, in the form that `solver_choice` has chosen for it."""

from qsweep._util.errors import QsweepError
from qsweep.devices.numpy_device import HOST, Device
from qsweep.engines.flop_counts import gpu_bytes
from qsweep.engines.objectives import losses
from qsweep.engines.objectives.complex_objective import ComplexObjective
from qsweep.engines.objectives.constraints import Sphere
from qsweep.engines.objectives.coupled_objective import CoupledObjective
from qsweep.engines.objectives.few_units_objective import FewUnits
from qsweep.engines.objectives.objective import Objective, SquareObjective
from qsweep.engines.objectives.plugin_loss import PluginLoss
from qsweep.engines.objectives.structured_objective import StructuredObjective
from qsweep.engines.settings import SPHERE, SQUARE, Training
from qsweep.engines.solver_choice import Choice, choose
from qsweep.model.complex_field import RankTwo
from qsweep.model.instance import Instance
from qsweep.plugins.plugin_registry import PluginUse


def _on_device(instance: Instance, decay: float, device: Device) -> Objective:
    """Build the objective of the square loss, with its samples in PyTorch's tensors on `device`."""
    from qsweep.engines.objectives import gpu_sensing  # imported late, since it loads PyTorch

    device.require_memory(gpu_bytes(instance._ensemble, instance.n), "this run")
    objective = SquareObjective(instance, decay, gpu_sensing.GpuOperator(instance.operator, device))
    objective.fastest_products = gpu_sensing.GpuProducts
    return objective


def objective_of(
    instance: Instance, training: Training, device: Device = HOST, choice: Choice | None = None
) -> Objective:
    """Build the objective that a run minimises.

    Args:
        instance: The data.
        training: The settings, for their loss, weight decay and constraint.
        device: The device that holds the samples.
        choice: What `choose` returns for this run, if the caller has asked already.
    """
    choice = choice or choose(instance._ensemble, training, instance, on_tensors=device is not HOST)
    decay, loss = training.weight_decay, training.loss
    if device is not HOST:
        objective = _on_device(instance, decay, device)
    elif isinstance(loss, PluginUse):
        plugin_loss = PluginLoss(loss)
        plugin_loss.check(instance)
        objective = Objective(instance, decay, plugin_loss)
    elif loss == SQUARE:
        objective = SquareObjective(instance, decay)
    elif choice.least_squares:
        objective = losses.reweighted_objective(instance, training)
    else:
        objective = losses.OBJECTIVES[loss](instance, training)
    if training.constraint == SPHERE:
        if not instance.teacher.any():
            raise QsweepError(
                "constraint: sphere holds tr A at the trace of the teacher, and there is none, or "
                "it is zero; give a teacher, or remove the constraint"
            )
        objective.constraint = Sphere(decay, size=float(instance.teacher.trace()))
    sensing = objective.sensing
    if isinstance(sensing, RankTwo):
        return ComplexObjective(objective, choice.on_weights)
    if sensing.has_link or (sensing.shape and isinstance(loss, PluginUse)):
        return CoupledObjective(objective, choice.on_weights)
    if sensing.shape or choice.on_weights:
        return StructuredObjective(objective, choice.on_weights)
    return FewUnits(objective) if choice.few_units else objective
