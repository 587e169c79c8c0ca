"""The operations of `host.Device` on PyTorch's tensors."""

import contextlib
import math
import re
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from qsweep._util.errors import GPU_FAILED, QsweepError
from qsweep.devices.numpy_device import HOST, Array, Device, Indices, to_host

# PyTorch's QR and Cholesky do not pivot, so they cannot tell a rank. Pivots that all stay above
# this share of the largest show that it is full. Other matrices are pivoted on the host.
_CLEARLY_INDEPENDENT = 1e-5
_STRIP = 1024  # rows of a symmetric product that are taken at once, up to the diagonal
# CUDA and its libraries fail with a plain RuntimeError, which names them.
_GPU_LIBRARIES = re.compile(r"cuda|cublas|cusolver|cusparse|magma", re.IGNORECASE)


def _clearly_independent(triangle: Tensor) -> bool:
    pivots = triangle.diagonal().abs()
    return bool(pivots.min() > _CLEARLY_INDEPENDENT * pivots.max())


def _strips(size: int) -> Iterator[tuple[slice, slice]]:
    """Rows and columns of blocks that cover a lower triangle."""
    for top in range(0, size, _STRIP):
        yield slice(top, top + _STRIP), slice(top + _STRIP)


class TorchDevice(Device):
    xp = torch

    def __init__(self, place: torch.device) -> None:
        self.place = place
        self._float64 = {"dtype": torch.float64, "device": place}

    def put(self, array: Array | Tensor) -> Tensor:
        if isinstance(array, Tensor):
            return array
        return torch.tensor(np.ascontiguousarray(array), **self._float64)

    def total_memory(self) -> int:
        if self.place.type == "cpu":
            return super().total_memory()
        return int(torch.cuda.get_device_properties(self.place).total_memory)

    def require_memory(self, size: float, what: str) -> None:
        if size > (total := self.total_memory()):
            raise QsweepError(
                f"{what} needs {size / 1e9:,.1f} GB of memory; "
                f"device {self.place} has {total / 1e9:,.1f} GB"
            )

    @contextlib.contextmanager
    def reporting_failures(self) -> Iterator[None]:
        matmul = torch.backends.cuda.matmul  # which by default sums float16 in less than float32
        usual = matmul.allow_fp16_reduced_precision_reduction
        matmul.allow_fp16_reduced_precision_reduction = False
        try:
            yield
        except RuntimeError as error:
            words = str(error).partition("\n")[0]
            if isinstance(error, torch.OutOfMemoryError):
                words += " Use a card with more memory, or a smaller d or n"
            elif not (isinstance(error, torch.AcceleratorError) or _GPU_LIBRARIES.search(words)):
                raise
            raise QsweepError(f"{GPU_FAILED}: {words}") from error
        finally:
            matmul.allow_fp16_reduced_precision_reduction = usual

    def zeros(self, *shape: int) -> Tensor:
        return torch.zeros(shape, **self._float64)

    def eye(self, size: int) -> Tensor:
        return torch.eye(size, **self._float64)

    def copy(self, array: Tensor) -> Tensor:
        return array.clone()

    def prepend(self, value: Tensor | float, vector: Tensor) -> Tensor:
        return torch.cat([torch.as_tensor(value, **self._float64)[None], vector])

    def dot(self, one: Tensor, other: Tensor) -> float:
        return np.float64((one.ravel() @ other.ravel()).item())

    def add_multiple(self, vector: Tensor, factor: Tensor, other: Tensor) -> Tensor:
        return vector.addcmul_(other, factor)  # the factor stays on the card, so nothing waits

    def shift(self, matrix: Tensor, diagonal: Tensor | float) -> Tensor:
        matrix.diagonal().add_(diagonal)
        return matrix

    def times_lower(self, rows: Tensor, lower: Tensor) -> Tensor:
        product, lower = self.zeros(*rows.shape), lower.tril()
        for strip, left in _strips(len(lower)):
            product[:, left].addmm_(rows[:, strip], lower[strip, left])
        return product

    def gram(self, rows: Tensor) -> Tensor:
        lower = self.zeros(len(rows), len(rows))
        for strip, left in _strips(len(rows)):
            lower[strip, left].addmm_(rows[strip], rows[left].T)
        return lower

    def add_both_products(self, lower: Tensor, one: Tensor, other: Tensor) -> Tensor:
        for strip, left in _strips(len(lower)):
            lower[strip, left].addmm_(one.T[strip], other[:, left])
            lower[strip, left].addmm_(other.T[strip], one[:, left])
        return lower

    def cholesky(self, lower: Tensor) -> Tensor | None:
        factor, failed = torch.linalg.cholesky_ex(lower)
        return None if failed else factor

    def substitute(self, lower: Tensor, vector: Tensor, transposed: bool = False) -> Tensor:
        return self.divide(lower.T, vector, transposed=not transposed)

    def independent(self, gram: Tensor, tolerance: float) -> Indices:
        factor = self.cholesky(gram)
        if factor is not None and _clearly_independent(factor):
            return np.arange(len(gram))
        return HOST.independent(to_host(gram), tolerance)

    def pivoted_qr(self, matrix: Tensor) -> tuple[Tensor, Indices, Tensor]:
        """Elimination with partial pivoting picks columns that are about as well conditioned."""
        if matrix.numel():
            order = np.arange(matrix.shape[1])
            for k, swap in enumerate(torch.linalg.lu_factor_ex(matrix.T).pivots.tolist()):
                order[k], order[swap - 1] = order[swap - 1], order[k]
            packed, scales = torch.geqrf(matrix[:, order])
            if _clearly_independent(packed):
                return packed, order, scales
        packed, order, scales = HOST.pivoted_qr(to_host(matrix))
        return self.put(packed), order, self.put(scales)

    def reflect(self, reflectors: Tensor, scales: Tensor, vector: Tensor) -> Tensor:
        return torch.ormqr(reflectors, scales, vector[:, None])[:, 0]

    def divide(self, upper: Tensor, right_side: Tensor, transposed: bool = False) -> Tensor:
        columns = right_side.reshape(len(upper), math.prod(right_side.shape[1:]))
        triangle = upper.T if transposed else upper
        solution = torch.linalg.solve_triangular(triangle, columns, upper=not transposed)
        return solution.reshape(right_side.shape)


def _require_code_for(place: torch.device) -> None:
    """Refuse a card that is older than any for which this PyTorch was compiled."""
    built = [int(number) for number in re.findall(r"_(\d+)", " ".join(torch.cuda.get_arch_list()))]
    if not built:
        return
    major, minor = torch.cuda.get_device_capability(place)
    if 10 * major + minor < min(built):
        raise QsweepError(
            f"device {place} has compute capability {major}.{minor}, and PyTorch "
            f"{torch.__version__} needs {min(built) / 10:.1f}; use a newer card, or a build for it"
        )


def find(name: str | torch.device) -> TorchDevice:
    """The CPU or a visible card, by PyTorch's name for it."""
    place = torch.device(name)
    if place.type == "cpu":
        return TorchDevice(place)
    if not torch.backends.cuda.is_built():
        raise QsweepError(
            f"device {place} needs a build of PyTorch with CUDA, and {torch.__version__} has none"
        )
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if (place.index or 0) >= count:
        seen = f"only {count}" if count else "no"
        raise QsweepError(
            f"device {place} is not there: PyTorch sees {seen} GPU{'s' * (count > 1)}"
        )
    _require_code_for(place)
    return TorchDevice(place)
