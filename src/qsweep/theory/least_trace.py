"""Deciding whether the teacher A* is the only positive semidefinite fit of least trace.

That fit is what PhaseLift returns, and what a faint weight decay leads to. In the notation of
`uniqueness_certificate`, one of two witnesses settles the question:

- Yes: multipliers y whose Y = Σ y·xxᵀ has (I − Y)U = 0 and Vᵀ(I − Y)V ≻ 0.
- No: a rival, which is another positive semidefinite fit whose trace is not larger.

The question is that of uniqueness in one more dimension. Pad the teacher and the inputs with a
zero, and add one measurement, the trace. The new diagonal entry then takes up whatever trace a fit
saves. The trace is the sum of the measurements by all unit vectors, so the same interior-point
method applies, with those vectors as samples that share one multiplier t.
"""

import numpy as np

from qsweep.devices.numpy_device import Array, Device, Indices, to_host
from qsweep.theory.certificate_equations import (
    Elimination,
    features,
    matrix_of,
    null_matrix,
    null_vector,
)
from qsweep.theory.interior_point import Candidate, Subspace
from qsweep.theory.uniqueness_certificate import RESIDUAL, Certificate, Certifier, Problem


class _TraceElimination(Elimination):
    """The constraints ZU = 0 on Z = t·I + Σ y·xxᵀ, solved for the basic multipliers y.

    Attributes:
        unseen: A matrix of positive trace in the teacher's tangent space that no sample detects.
            If there is one, the constraints force t = 0. Otherwise it is None.
    """

    def __init__(self, device: Device, points: Array, rank: int, rows: Indices) -> None:
        super().__init__(device, points, rank, rows)
        d, linalg = points.shape[1], device.xp.linalg
        basic = features(device, points[self.rows[: self.n_basic]], rank).T
        identity = features(device, device.eye(d)[:rank], rank).sum(0)[:, None]
        self._for_identity = (
            linalg.solve(basic, identity) if self.complete else linalg.lstsq(basic, identity)[0]
        )
        rest = (identity - basic @ self._for_identity)[:, 0]
        is_seen = self.complete or linalg.norm(rest) <= RESIDUAL
        self.unseen = None if is_seen else matrix_of(device, rest, rank, d)

    def subspace(self, samples: int) -> Subspace:
        """Return the subspace of the matrices VᵀZV, each with t as one more diagonal entry.

        Its points are the basic samples, the unit vectors, and then the free samples. The last
        unit vector has the first free multiplier, t.
        """
        device, plain, k = self._device, super().subspace(samples), self.n_basic
        p = plain.size
        points = device.zeros(samples + p + 1, p + 1)
        points[:k, :p], points[k + p + 1 :, :p] = plain.points[:k], plain.points[k:]
        points[k : k + p + 1] = device.eye(p + 1)
        coupling = device.zeros(samples - k + 1, k + p).T  # by columns, for BLAS
        coupling[:k, :1], coupling[:k, 1:], coupling[k:, 0] = self._for_identity, plain.coupling, -1
        return Subspace(device, points, coupling)


class _TraceProblem(Problem):
    """The question of whether the teacher is the only fit of least trace, for one set of inputs."""

    def eliminate(self, rows: Indices) -> _TraceElimination:
        return _TraceElimination(self.device, self.points, self.rank, rows)

    def decide(self) -> Certificate:
        (n, d), rank, device = self.points.shape, self.rank, self.device
        if not rank:  # no other positive semidefinite matrix has the trace 0
            return Certificate(self.owner.exact or None, multipliers=np.zeros(self.n))
        if rank == d:
            null = null_matrix(device, self.points, d)
            return Certificate(True) if null is None else self._rival_within(null)
        if n >= d * (d + 1) // 2 and null_matrix(device, self.points, d) is None:
            return Certificate(True)
        elimination = self.eliminate(self.independent())
        samples, verdict = len(elimination.rows), Certificate(None)
        if not elimination.complete and (null := self._null_in_range()) is not None:
            return self._rival_within(null)
        if (unseen := elimination.unseen) is None:
            path = self.separate(elimination, range(samples, samples + 1), samples)
            verdict = next(filter(None, path))[1]
        elif null_vector(device, self.points) is not None:
            verdict = self._projected_rival()
        elif samples == elimination.n_basic:
            direction = elimination.direction(device.eye(d - rank))
            verdict = self._rival(
                direction - (abs(direction.trace()) + 1) / unseen.trace() * unseen
            )
        return self._by_uniqueness() if verdict.unique is None else verdict

    def _no_larger(self, verdict: Certificate) -> Certificate:
        """Return a `verdict` as it is, unless it has a rival whose trace exceeds the teacher's."""
        limit = (1 + 1e-12) * float(self.owner.teacher.trace())
        exceeds = verdict.rival is not None and verdict.rival.trace() > limit
        return Certificate(None) if exceeds else verdict

    def _rival(self, direction: Array, dropped: int = 0, semidefinite: bool = False) -> Certificate:
        return self._no_larger(super()._rival(direction, dropped, semidefinite))

    def _rival_within(self, null: Array) -> Certificate:
        """Return the certificate from a matrix on the teacher's range that no input detects."""
        return self._rival(-null if null.trace() > 0 else null)

    def _projected_rival(self) -> Certificate:
        """Return the certificate from the teacher's projection on the span of the inputs."""
        teacher, inputs = to_host(self.owner.teacher), to_host(self.points @ self.owner.basis.T)
        projector = np.linalg.pinv(inputs, rtol=1e-12) @ inputs
        rival = projector @ teacher @ projector.T
        saves = rival.trace() < (1 - RESIDUAL) * teacher.trace()
        return Certificate(False, rival=(rival + rival.T) / 2) if saves else Certificate(None)

    def _by_uniqueness(self) -> Certificate:
        """Decide by the certificate of uniqueness, as is needed where the labels fix the trace."""
        owner = self.owner
        plain = Certifier(to_host(owner.teacher), owner.judged_rank, owner.device)
        plain.checks_range = owner.checks_range
        verdict = Problem(plain, self.points @ owner.basis.T).decide()
        return Certificate(True) if verdict.unique else self._no_larger(verdict)

    def _check(self, elimination: Elimination, candidate: Candidate) -> Certificate:
        k, p = elimination.n_basic, self.points.shape[1] - self.rank
        dropped = len(elimination.rows) - candidate.samples
        if (found := candidate.multipliers) is not None:
            free = found[k + p + 1 : candidate.samples + p + 1]
            multipliers = self.device.xp.concat([found[:k], free])
            if (identity := float(found[k + p])) > 0:
                return self._check_multipliers(elimination, multipliers, dropped, identity)
        elif candidate.block is not None:
            return self._rival(elimination.direction(candidate.block[:p, :p]), dropped)
        return Certificate(None)


class LeastTraceCertifier(Certifier):
    """The `Certifier` for which "unique" means the only fit of least trace."""

    def problem(self, inputs: Array) -> Problem:
        return _TraceProblem(self, inputs)

    def _null_basis(self) -> Array:
        plain = super()._null_basis()
        padded = self.device.zeros(len(plain) + 1, plain.shape[1] + 1)
        padded[:-1, :-1], padded[-1, -1] = plain, 1
        return padded
