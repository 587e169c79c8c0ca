"""Approximate message passing (AMP), which reaches the Bayes-optimal error for a Gaussian teacher.

The algorithm is that of Maillard, Troiani, Martin, Krzakala and Zdeborová (NeurIPS 2024). It works
in units where the teacher A* has scale 1 and a label is y = tr ZA* + noise. Here Z = M/√d, and M is
the sample's sensing matrix. With A the current estimate, e the residuals, b the Onsager coefficient
and a = n/d², one round is

    e ← y − tr ZA + b·e          the paper's y − ω; the last term is the Onsager correction
    R = A + Σ e·Z/(2ad)          behaves like A* + √ξ·(a GOE matrix), with ξ = mean(e²)/(4a)
    A ← the Bayes-optimal estimate of A* from R, by denoising R's eigenvalues
    b ← the expected mean squared error of that estimate, divided by 2aξ

The updates of both e and A are damped. The paper predicts the variance of e (its V + Δ) by a
recursion, whereas this module measures it. The two agree as d → ∞. At finite d, the predicted
variance puts too much trust in large residuals, and the iteration can diverge.
"""

import numpy as np

from qsweep._util.array_types import Array
from qsweep._util.errors import QsweepError
from qsweep.devices.numpy_device import to_host
from qsweep.engines.objectives.objective import Point
from qsweep.engines.solvers.base_solver import Reached, Solver, State, fields
from qsweep.engines.state.stopping import StallTests
from qsweep.engines.state.training_task import Task
from qsweep.theory.noisy_teacher_spectrum import NoisySpectrum

# The iteration has converged when an undamped round would change the estimate A by at most this
# fraction of its expected error, and the residuals e by at most this fraction of their norm. A
# heuristic: a smaller value costs more rounds.
TOLERANCE = 1e-4
# The range of the effective noise variance ξ. Outside it, rounding spoils the denoiser's spectrum.
MIN_XI, MAX_XI = 1e-9, 1e9
# Damping applies only a fraction of each update. These are the initial fraction for the residuals
# and the smallest fraction for the estimate. Heuristics: smaller is steadier, but slower.
INITIAL_RESIDUAL_STEP, MIN_ESTIMATE_STEP = 0.5, 0.1
# The number of rounds over which the estimate's path is tested for circling. A heuristic: a longer
# window sees slower circles, but reacts later.
WINDOW = 20
# The scalar state of the iteration:
#   onsager          the Onsager coefficient b
#   share, step      the fractions of their updates that the residuals and the estimate take
#   path, last_path  the length of the estimate's path in this window, and in the previous one
_PROGRESS = [(name, "f8") for name in ("onsager", "share", "step", "path", "last_path")]


class Amp(Solver):
    """The solver of the engine `amp`: damped approximate message passing.

    It estimates the teacher matrix directly, so it has no weights. Its time counts rounds. The
    module's docstring gives the equations and the reference.
    """

    stall_tests = StallTests(overfits=False)

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        instance, ensemble = task.instance, task.instance._ensemble
        if not instance._follows_law:
            raise QsweepError(
                "amp must know the teacher's prior, so it needs an instance from Instance.draw"
            )
        self.objective = task.objective.for_many_products()
        self._device = device = self.objective.device
        d, self._scale = instance.d, ensemble.teacher_scale
        self._kappa_star, self._ratio = ensemble.m_star / d, instance.n / d**2
        # An upper bound on the teacher's eigenvalues that fails for under one teacher in 10⁵: an
        # m* × d Gaussian matrix has a norm above √m* + √d + 5 with probability at most exp(−5²/2).
        self._max_eigenvalue = (1 + (d**0.5 + 5) / ensemble.m_star**0.5) ** 2
        self._labels = self.objective.data.labels / (self._scale * d**0.5)
        self._estimate, self._last_move = device.eye(d), device.zeros(d, d)
        self._window_start = device.eye(d)  # the estimate when the current window began
        self._residuals, self._record = device.zeros(instance.n), np.zeros(1, _PROGRESS)
        self._record[0] = 0.0, INITIAL_RESIDUAL_STEP, 1.0, 0.0, np.inf
        # A rank-one label is a centred label plus the unknown tr A*. So each round removes the
        # residuals' mean, for which it needs the mean of the samples' matrices.
        centred, sensing = ensemble.operator.zero_mean, self.objective.sensing
        self._mean_sample = None if centred else sensing.adjoint(self._residuals + 1)

    def state(self) -> State:
        matrices = {
            "estimate": self._estimate,
            "move": self._last_move,
            "anchor": self._window_start,
        }
        return fields(self._record) | matrices | {"residuals": self._residuals}

    def point(self) -> Point:
        return Point(self.objective, None, self._scale * self._estimate)

    def advance(self, until: float) -> Reached | str:
        if until > self.task.time:
            converged = self._round()
            self.task.time += 1
            if converged:
                return "stalled"
        return Reached(self.point(), thorough=False)

    def _round(self) -> bool:
        """Run one round of message passing, and return whether the iteration has converged.

        The round updates the residuals, the estimate of the teacher and the Onsager coefficient.
        Convergence is judged by the size of the undamped updates.
        """
        progress, device, d = self._record[0], self._device, len(self._estimate)
        residual_step, old_residuals = (
            float(progress["share"]) if self.task.time else 1.0,
            self._residuals,
        )
        targets = old_residuals + residual_step * (
            self._labels + float(progress["onsager"] - 1) * old_residuals
        )
        residuals, neg_grad = self.objective.products.residuals(
            residual_step / d**0.5 * self._estimate, targets
        )
        if self._mean_sample is not None:
            neg_grad, residuals = (
                neg_grad - residuals.mean() * self._mean_sample,
                residuals - residuals.mean(),
            )
        residual_norm = device.norm(residuals)
        xi = min(max((residual_norm / (2 * self._ratio * d)) ** 2, MIN_XI), MAX_XI)
        spectrum = NoisySpectrum(self._kappa_star, xi)
        values, vectors = device.xp.linalg.eigh(self._estimate + d**0.5 / 2 * neg_grad)
        values = np.clip(spectrum.denoise(to_host(values)), 0, self._max_eigenvalue)
        factor = vectors * device.put(np.sqrt(values))
        move, mse = factor @ factor.T - self._estimate, spectrum.posterior_mse()
        expected_error = (d * max(mse, 0.0)) ** 0.5
        converged = device.norm(move) <= TOLERANCE * expected_error
        converged &= (
            device.norm(residuals - old_residuals) <= TOLERANCE * residual_step * residual_norm
        )
        self._adapt(move)
        self._estimate += float(progress["step"]) * move
        self._residuals[:], self._last_move[:] = residuals, move
        progress["onsager"] = mse / (2 * self._ratio * xi)
        return converged

    def _adapt(self, move: Array) -> None:
        """Adjust the damping, given this round's undamped update `move` of the estimate.

        The estimate's step shrinks if an update reverses the previous one and is hardly shorter. It
        also shrinks if the estimate has circled during the last `WINDOW` rounds, and it grows if
        the estimate has moved in a nearly straight line. Circling arises where the denoiser is
        steep and the residuals lag behind, so it also reduces the damping of the residuals. All the
        factors and cut-offs are heuristics.
        """
        progress, device = self._record[0], self._device
        length, last_length = device.norm(move), device.norm(self._last_move)
        reverses = (
            device.dot(move, self._last_move) < -0.3 * length * last_length
            and length > 0.9 * last_length
        )
        factor = 0.7 if reverses and self.task.time > 1 else 1.0
        if (self.task.time + 1) % WINDOW == 0:
            displacement = device.norm(self._estimate - self._window_start)
            if (
                displacement < 0.5 * progress["path"]
                and progress["path"] > 0.7 * progress["last_path"]
            ):
                factor, progress["share"] = 0.5 * factor, min(1.4 * progress["share"], 1)
            elif displacement > 0.9 * progress["path"]:
                factor *= 1.3
            self._window_start[:], progress["last_path"], progress["path"] = (
                self._estimate,
                progress["path"],
                0.0,
            )
        progress["step"] = min(max(factor * progress["step"], MIN_ESTIMATE_STEP), 1)
        progress["path"] += progress["step"] * length
