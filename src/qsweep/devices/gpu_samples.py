"""Training samples held on a GPU, with the sensing operator's forward and adjoint products.

Each sample is a symmetric matrix M. The two products, tr(M·A) for every sample and the weighted
mean of the matrices M, are most of a large run's work.
"""

import copy
import math
from abc import ABC, abstractmethod
from typing import Self

import torch
from torch import Tensor

# Samples are processed in strips of rows, so that no product needs a second copy of all of them.
# With entries up to 1, a sum over _MOST_ROWS rows stays below 65,504, the largest float16.
# _MOST_ENTRIES is a heuristic that keeps a strip's temporary arrays to about 1 GB in float64.
_MOST_ROWS, _MOST_ENTRIES = 65_000 // 8 * 8, 2**27
_ALIGNED = 8  # a GPU's fastest float16 products need row lengths that are multiples of this


def _max_abs(array: Tensor, dim: int | None = None) -> Tensor:
    """Return the largest absolute entry, overall or along `dim`, raised to at least 1e-150.

    The result is safe to divide by. It stays a tensor, so the CPU need not wait for the GPU.
    """
    return torch.linalg.vector_norm(array, math.inf, dim=dim).clamp_min(1e-150)


class Samples(ABC):
    """The base class for samples that are stored on a GPU, as one row of a tensor for each sample.

    The products take and return float64, whatever the precision in which the rows are stored.
    """

    def __init__(self, rows: Tensor) -> None:
        self._count, self._columns = rows.shape
        self._strip_rows = max(min(_MOST_ROWS, _MOST_ENTRIES // self._columns // 8 * 8), 1)
        self._strips, self._dtype, self._padding = rows.split(self._strip_rows), rows.dtype, 0
        self._column_scales = torch.ones_like(rows[0])  # each column is stored divided by this

    def in_half_precision(self) -> Self:
        """Return a copy that stores the samples in float16, for faster but rougher products.

        Its products sum in float32, and have a relative error of about 5·10⁻⁴.
        """
        half = copy.copy(self)
        half._column_scales = _max_abs(
            torch.stack([_max_abs(strip, 0) for strip in self._strips]), 0
        )
        half._dtype, half._padding = torch.float16, -self._columns % _ALIGNED
        half._strips = [
            half._padded((strip / half._column_scales).half()) for strip in self._strips
        ]
        return half

    def _padded(self, array: Tensor, dimensions: int = 1) -> Tensor:
        """Return `array` with its last `dimensions` axes zero-padded to the stored row length."""
        return torch.nn.functional.pad(array, (0, self._padding) * dimensions)

    def _scaled_strips(self, values: Tensor) -> tuple[list[tuple[Tensor, Tensor]], Tensor]:
        """Split one value for each sample into strips, scaled to at most 1 in the rows' precision.

        Return the pairs of a strip of samples and its scaled values. Also return the factor that
        turns a sum weighted by the scaled values into the mean weighted by `values`.
        """
        scale = _max_abs(values)
        scaled = (values / scale).to(self._dtype).split(self._strip_rows)
        return list(zip(self._strips, scaled, strict=True)), scale / self._count

    @abstractmethod
    def measure(self, matrix: Tensor) -> Tensor:
        """Return the vector of tr(M·matrix), with one entry for each sample's matrix M."""

    @abstractmethod
    def adjoint(self, values: Tensor) -> Tensor:
        """Return the d × d matrix (1/n)·Σ values[k]·M_k, over the n samples' matrices M_k."""


class Vectors(Samples):
    """Rank-one samples on a GPU: a row x stands for the matrix xxᵀ, minus `centre` if given."""

    def __init__(self, rows: Tensor, centre: Tensor | None) -> None:
        super().__init__(rows)
        self._centre = centre

    def measure(self, matrix: Tensor) -> Tensor:
        scaled = matrix * torch.outer(self._column_scales, self._column_scales)
        scale = _max_abs(scaled)
        scaled = self._padded((scaled / scale).to(self._dtype), dimensions=2)
        sum_dtype = torch.promote_types(self._dtype, torch.float32)
        forms = [(strip @ scaled).mul_(strip).sum(1, dtype=sum_dtype) for strip in self._strips]
        values = torch.cat(forms).double() * scale
        return values if self._centre is None else values - (self._centre * matrix).sum()

    def adjoint(self, values: Tensor) -> Tensor:
        (pairs, scale), d = self._scaled_strips(values), self._columns
        total = values.new_zeros(d, d)
        for strip, strip_values in pairs:
            total += (strip.T @ (strip * strip_values[:, None]))[:d, :d]
        total = (total + total.T) * torch.outer(
            self._column_scales * (scale / 2), self._column_scales
        )
        return total if self._centre is None else total - values.mean() * self._centre


class Triangles(Samples):
    """Dense symmetric samples on a GPU: a row holds the lower triangle of one sample's matrix."""

    def __init__(self, rows: Tensor) -> None:
        super().__init__(rows)
        self._d = math.isqrt(2 * self._columns)
        self._i, self._j = torch.tril_indices(self._d, self._d, device=rows.device)

    def measure(self, matrix: Tensor) -> Tensor:
        vector = (matrix + matrix.T.tril(-1))[self._i, self._j] * self._column_scales
        scale = vector.norm().clamp_min(1e-150)
        vector = self._padded((vector / scale).to(self._dtype))
        return torch.cat([strip @ vector for strip in self._strips]).double() * scale

    def adjoint(self, values: Tensor) -> Tensor:
        pairs, scale = self._scaled_strips(values)
        total = torch.zeros_like(self._column_scales)
        for strip, strip_values in pairs:
            total += (strip_values @ strip)[: self._columns]
        matrix = values.new_zeros(self._d, self._d)
        matrix[self._i, self._j] = matrix[self._j, self._i] = total * self._column_scales * scale
        return matrix
