"""The public function `certify`, and the choice of a certifier for a criterion and a field."""

from collections.abc import Mapping

import numpy as np

from qsweep._util.cores_and_memory import GPU_CERTIFICATE_MIN_N
from qsweep._util.errors import QsweepError
from qsweep._util.settings_validation import to_choice
from qsweep.devices.device_selection import DeviceName, choose_device
from qsweep.devices.numpy_device import HOST, Array, Device
from qsweep.model import complex_field
from qsweep.model.complex_field import complex_matrix, complex_rows
from qsweep.model.instance import Instance
from qsweep.model.model_settings import CRITERIA, LEAST_TRACE, UNIQUE
from qsweep.model.sensing import RANK_ONE
from qsweep.model.teacher_rank import Rank
from qsweep.theory.certificate_equations import null_vector
from qsweep.theory.least_trace import LeastTraceCertifier
from qsweep.theory.uniqueness_certificate import Certificate, Certifier, Window


class ComplexCertifier:
    """A certifier for a complex teacher, which asks the certifier `real` about its real form.

    It has the methods of `Certifier`, and takes the same real rows, two for each complex input.
    The real form has the complex problem's fits and others besides. Only on the teacher's range can
    those others change the verdict, so that part is decided here.
    """

    def __init__(self, teacher: Array, real: Certifier) -> None:
        self._teacher, self._real = teacher, real
        self.teacher, self.rank = real.teacher, real.rank
        real.checks_range = False

    def _rival_in_range(self, rows: Array) -> Array | None:
        """Return another fit with the teacher's range and no larger trace, or else None."""
        rank, (values, vectors) = self.rank // 2, np.linalg.eigh(self._teacher)
        basis, inputs = vectors[:, -rank:], complex_rows(rows[::2]).conj()
        points = inputs @ basis.conj() / np.linalg.norm(inputs, axis=1, keepdims=True).clip(1e-300)
        outer = (points[:, :, None] * points[:, None, :].conj()).reshape(len(points), -1)
        # The real plus the imaginary part are orthonormal coordinates of a Hermitian matrix.
        if (null := null_vector(HOST, outer.real + outer.imag)) is None:
            return None
        square = null.reshape(rank, rank)
        change = basis @ (square + square.T + 1j * (square - square.T)) @ basis.conj().T / 2
        return self._teacher - np.copysign(0.9 * values[-rank], square.trace()) * change

    def certify(self, rows: Array) -> Certificate:
        """Return the certificate, with a complex witness, for the inputs that `rows` stand for."""
        if self.rank and (rival := self._rival_in_range(rows)) is not None:
            return Certificate(False, rival=rival)
        if self.rank == len(self.teacher):
            return Certificate(True)
        verdict = self._real.certify(rows)
        if (halves := verdict.multipliers) is not None:
            pairs = np.pad(halves, (0, len(halves) % 2)).reshape(-1, 2)
            return Certificate(verdict.unique, multipliers=pairs.sum(axis=1))
        if verdict.rival is None:
            return verdict
        rival = complex_matrix(verdict.rival)
        differs = np.abs(rival - self._teacher).max() > 1e-14 * np.abs(rival).max()
        return Certificate(False, rival=rival) if differs else Certificate(None)

    def window(self, rows: Array, fewest: int) -> Window | None:
        """Prepare one solve for a range of numbers of rows, as `Certifier.window` does."""
        return self._real.window(rows, fewest)

    def snapshot(self) -> dict[str, Array]:
        """Return the warm start of the next solve, for a checkpoint."""
        return self._real.snapshot()

    def restore(self, snapshot: Mapping[str, Array]) -> None:
        """Set the warm start of the next solve from the result of `snapshot`."""
        self._real.restore(snapshot)


def certifier_for(
    teacher: Array, rank: Rank | int, criterion: str, device: Device
) -> Certifier | ComplexCertifier:
    """Return a certifier for a real or complex teacher, which takes the rows of `certified_rows`.

    Args:
        teacher: The teacher's matrix.
        rank: Its rank, as judged from its entries or as it was drawn.
        criterion: "unique" or "least-trace".
        device: Where to compute.
    """
    kind = LeastTraceCertifier if criterion == LEAST_TRACE else Certifier
    if not np.iscomplexobj(teacher):
        return kind(teacher, rank, device)
    doubled = rank._replace(least=2 * rank.least) if isinstance(rank, Rank) else 2 * rank
    return ComplexCertifier(teacher, kind(complex_field.real_matrix(teacher), doubled, device))


def certified_rows(inputs: Array) -> Array:
    """Return the rows that a certifier takes: real `inputs` unchanged, or complex ones paired."""
    if not np.iscomplexobj(inputs):
        return inputs
    return complex_field.paired(complex_field.real_inputs(inputs))


def checked_criterion(instance: object, criterion: object) -> str:
    """Return the standard spelling of a `criterion`, after checking that it applies to `instance`.

    That needs an `Instance` with a teacher, rank-one sensing and labels without noise.
    """
    if not isinstance(instance, Instance):
        raise QsweepError(f"expected a qsweep.Instance, got {type(instance).__name__}")
    if instance.teacher is None:
        raise QsweepError(
            "a certificate says whether the teacher is the only fit, so it needs one; "
            "give the Instance a teacher"
        )
    if instance.sensing != RANK_ONE:
        raise QsweepError(f"certificates are for {RANK_ONE} sensing (got {instance.sensing})")
    if instance.noise.any():
        raise QsweepError(
            "a certificate needs noise-free labels, since the teacher does not fit noisy ones"
        )
    if not (isinstance(criterion, str) and to_choice(criterion) in CRITERIA):
        raise QsweepError(f"criterion: must be '{UNIQUE}' or '{LEAST_TRACE}' (got {criterion!r})")
    return str(to_choice(criterion))


def certify(
    instance: Instance, *, criterion: str = UNIQUE, device: DeviceName = "cpu"
) -> Certificate:
    """Decide whether the teacher is the only positive semidefinite matrix that fits the data.

    Return a `Certificate`, with the verdict and a checked witness for it.

    Args:
        instance: Real or complex inputs under rank-one sensing, labelled by a teacher with no
            noise.
        criterion: "unique" (the default) asks for the only fit. "least-trace" asks for the only fit
            of least trace, which is the one that PhaseLift finds.
        device: "cpu" (the default), or "cuda" or "cuda:1" for a GPU, which takes over from 500
            samples on. A `torch.device` is used at any size. The witness is a NumPy array.
    """
    criterion = checked_criterion(instance, criterion)
    chosen = choose_device(device, worthwhile=instance.n >= GPU_CERTIFICATE_MIN_N)
    certifier = certifier_for(instance.teacher, instance._rank, criterion, chosen)
    return certifier.certify(certified_rows(instance.inputs))
