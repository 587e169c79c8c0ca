"""SGD and Adam with their checks, as `stepper` defines those."""

from qsweep._jit.compiler import Kernel, helper, shared
from qsweep._jit.struct_references import Reference
from qsweep.engines.solvers.base_solver import Method, State
from qsweep.engines.solvers.sgd import stepper
from qsweep.engines.solvers.sgd.batch_steps import BatchSteps, Rule, standstill_of, take_steps
from qsweep.engines.solvers.sgd.batches import Batches
from qsweep.engines.solvers.sgd.stepper import CHECK_PASSES
from qsweep.engines.state import compiled_history, compiled_stopping
from qsweep.engines.state.compiled_history import add_sample, next_sample
from qsweep.engines.state.compiled_problem import observe, population_loss
from qsweep.engines.state.compiled_task import CompiledTask, Shared
from qsweep.engines.state.stopping import OVERFIT, RUNNING, UNFINISHED, Standstill, outcome
from qsweep.engines.state.task import Task

PAUSE_FLOPS = 2e9

check_gap = shared(stepper.check_gap)


@helper
def _publish(c: Shared, own: Rule) -> None:
    for i in range(c.weights.shape[0]):
        for j in range(c.weights.shape[1]):
            c.weights[i, j] = own.factor[j, i]
    c.time[0] = own.progress[0].steps * c.problem.learning_rate


@helper
def _check(c: Shared, own: Rule, tests: Standstill) -> int:
    p, progress, pool = c.problem, own.progress[0], own.pool
    verdict = compiled_stopping.crossed(c.limits, population_loss(p, c.weights))
    if verdict != RUNNING:
        return verdict
    steps, sampled = progress.steps, progress.steps >= next_sample(c.curve)
    settles = tests.overfits
    if sampled or (settles and steps >= progress.review_at):
        train, population, _, descent = observe(p, c.weights)
        if sampled:
            add_sample(c.curve, c.time[0], train=train, population=population)
        if settles:
            verdict = compiled_stopping.settled(c.tests, c.weights, descent, train, population)
            if verdict == OVERFIT or (verdict != RUNNING and tests.stalls):
                return verdict
        progress.review_at = steps + CHECK_PASSES * p.n // pool.batch.size
    gap = check_gap(steps, p.d, pool.batch.size)
    progress.check_at = min(steps + gap, int(next_sample(c.curve)), c.limits.max_steps)
    return UNFINISHED if steps >= c.limits.max_steps else RUNNING


@Kernel
def optimise(c: Shared, own: Rule, tests: Standstill, limit: int) -> int:
    """Take steps until the run ends, it is time to pause, or `limit` have been taken in all."""
    progress, rate = own.progress[0], c.problem.learning_rate
    flops = 4.0 * own.pool.batch.samples.size * len(c.weights) + 1000
    limit = min(limit, progress.steps + 1 + int(PAUSE_FLOPS / flops))
    while True:
        _publish(c, own)
        while compiled_history.due_step(c.observations, rate) <= progress.steps:
            compiled_history.observe_at(c.observations, c.weights)
        verdict = _check(c, own, tests) if progress.steps >= progress.check_at else RUNNING
        if verdict != RUNNING or progress.steps >= limit:
            return verdict
        goal = min(progress.check_at, compiled_history.due_step(c.observations, rate), limit)
        take_steps(c.problem.sensing, own, goal - progress.steps)


class CompiledOptimiser(Method):
    interpolates = True
    for_few_units = "qsweep.engines.solvers.sgd.thin_optimiser:ThinOptimiser"

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self._compiled, batches = CompiledTask(task), Batches(task)
        self.standstill = standstill_of(task, batches)
        self._steps, self._tests = BatchSteps(task, batches), Reference(self.standstill)

    def state(self) -> State:
        return self._steps.state()

    def advance(self, until: float) -> str | None:
        limit, compiled = self._steps.prepare(), self._compiled.reference
        return outcome(optimise(compiled, self._steps.reference, self._tests, limit))
