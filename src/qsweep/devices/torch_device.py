"""The PyTorch implementation of the array operations of `numpy_device.Device`, mainly for GPUs."""

import contextlib
import math
import re
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from qsweep._util.errors import GPU_FAILED, QsweepError
from qsweep.devices.numpy_device import HOST, Array, Device, Indices, to_host

# PyTorch's QR and Cholesky factorisations do not pivot, so they cannot reveal a matrix's rank. The
# rank counts as full if all the factor's diagonal entries exceed this fraction of the largest.
# Otherwise the host factors the matrix with pivoting. A heuristic: a larger value is safer, and
# sends more matrices to the host.
_CLEARLY_INDEPENDENT = 1e-5
# Triangular and symmetric products take this many rows at a time, and skip the blocks above the
# diagonal. A heuristic: shorter strips waste fewer flops, but launch more GPU kernels.
_STRIP = 1024
# CUDA and its libraries fail with a plain RuntimeError, which is recognised by these names.
_GPU_LIBRARIES = re.compile(r"cuda|cublas|cusolver|cusparse|magma", re.IGNORECASE)


def _clearly_independent(triangle: Tensor) -> bool:
    """Return whether a triangular factor clearly has full rank, judging by its diagonal."""
    pivots = triangle.diagonal().abs()
    return bool(pivots.min() > _CLEARLY_INDEPENDENT * pivots.max())


def _strips(size: int) -> Iterator[tuple[slice, slice]]:
    """Yield the row and column slices of horizontal strips that cover a matrix's lower triangle."""
    for top in range(0, size, _STRIP):
        yield slice(top, top + _STRIP), slice(top + _STRIP)


class TorchDevice(Device):
    """Array operations on PyTorch's float64 tensors, on the GPU or CPU that `place` names."""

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
        """Turn failures of the GPU within this context into a QsweepError.

        Within the context, float16 matrix products also accumulate in full float32.
        """
        # By default, PyTorch may accumulate float16 products in less than float32.
        matmul = torch.backends.cuda.matmul
        previous = matmul.allow_fp16_reduced_precision_reduction
        matmul.allow_fp16_reduced_precision_reduction = False
        try:
            yield
        except RuntimeError as error:
            message = str(error).partition("\n")[0]
            if isinstance(error, torch.OutOfMemoryError):
                message += " Use a GPU with more memory, or a smaller d or n"
            elif not (isinstance(error, torch.AcceleratorError) or _GPU_LIBRARIES.search(message)):
                raise
            raise QsweepError(f"{GPU_FAILED}: {message}") from error
        finally:
            matmul.allow_fp16_reduced_precision_reduction = previous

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
        return vector.addcmul_(other, factor)  # a tensor factor saves the CPU a wait for the GPU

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

    def rank_2k_update(self, lower: Tensor, one: Tensor, other: Tensor) -> Tensor:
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
        """Return a column-pivoted QR factorisation, packed as by `Device.pivoted_qr`.

        PyTorch's QR does not pivot. So the columns are ordered by an LU factorisation of the
        transpose with partial pivoting, which picks columns that are about as well conditioned. If
        the result does not clearly have full rank, the host factors the matrix instead.
        """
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


def _require_supported_gpu(place: torch.device) -> None:
    """Raise a QsweepError if the GPU is older than all those for which PyTorch was compiled."""
    capabilities = [
        int(number) for number in re.findall(r"_(\d+)", " ".join(torch.cuda.get_arch_list()))
    ]
    if not capabilities:
        return
    major, minor = torch.cuda.get_device_capability(place)
    if 10 * major + minor < min(capabilities):
        raise QsweepError(
            f"device {place} has compute capability {major}.{minor}, and PyTorch "
            f"{torch.__version__} needs {min(capabilities) / 10:.1f}; use a newer GPU, or a build "
            "of PyTorch for this one"
        )


def find(name: str | torch.device) -> TorchDevice:
    """Return the `TorchDevice` for a PyTorch device name, such as "cpu" or "cuda:1".

    Raise a QsweepError if PyTorch lacks CUDA, cannot see that GPU, or was not compiled for it.
    """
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
    _require_supported_gpu(place)
    return TorchDevice(place)
