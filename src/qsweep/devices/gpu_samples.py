"""Samples on a card, and the two products with them that are most of a large run's work."""

import copy
import math
from abc import ABC, abstractmethod
from typing import Self

import torch
from torch import Tensor

# Samples are taken in strips, so that no product needs a second copy of them all. With entries
# up to 1, a strip's sum stays below 65,504, the largest float16.
_MOST_ROWS, _MOST_ENTRIES = 65_000 // 8 * 8, 2**27
_ALIGNED = 8  # a card's fastest products need rows of a multiple of this many float16 numbers


def _largest(array: Tensor, dim: int | None = None) -> Tensor:
    """A size to divide by. It stays on the card, so the host need not wait for it."""
    return torch.linalg.vector_norm(array, math.inf, dim=dim).clamp_min(1e-150)


class Samples(ABC):
    """A row for each sample. Arguments and results are float64, however the rows are kept."""

    def __init__(self, rows: Tensor) -> None:
        self._count, self._columns = rows.shape
        self._height = max(min(_MOST_ROWS, _MOST_ENTRIES // self._columns // 8 * 8), 1)
        self._strips, self._dtype, self._padding = rows.split(self._height), rows.dtype, 0
        self._units = torch.ones_like(rows[0])  # each column is kept divided by its own

    def in_half_precision(self) -> Self:
        """A copy whose products sum in float32, and are off by about 5·10⁻⁴ of their size."""
        half = copy.copy(self)
        half._units = _largest(torch.stack([_largest(strip, 0) for strip in self._strips]), 0)
        half._dtype, half._padding = torch.float16, -self._columns % _ALIGNED
        half._strips = [half._padded((strip / half._units).half()) for strip in self._strips]
        return half

    def _padded(self, array: Tensor, dimensions: int = 1) -> Tensor:
        return torch.nn.functional.pad(array, (0, self._padding) * dimensions)

    def _shares(self, values: Tensor) -> tuple[list[tuple[Tensor, Tensor]], Tensor]:
        """Each strip with its values, and what their mean must be multiplied by."""
        size = _largest(values)
        shares = (values / size).to(self._dtype).split(self._height)
        return list(zip(self._strips, shares, strict=True)), size / self._count

    @abstractmethod
    def measure(self, matrix: Tensor) -> Tensor:
        """tr(M·matrix) for each sample's M."""

    @abstractmethod
    def adjoint(self, values: Tensor) -> Tensor:
        """The mean of value·M."""


class Vectors(Samples):
    """A row x stands for M = xxᵀ, less the `centre` if there is one."""

    def __init__(self, rows: Tensor, centre: Tensor | None) -> None:
        super().__init__(rows)
        self._centre = centre

    def measure(self, matrix: Tensor) -> Tensor:
        scaled = matrix * torch.outer(self._units, self._units)
        size = _largest(scaled)
        scaled = self._padded((scaled / size).to(self._dtype), dimensions=2)
        sums = torch.promote_types(self._dtype, torch.float32)
        forms = [(strip @ scaled).mul_(strip).sum(1, dtype=sums) for strip in self._strips]
        values = torch.cat(forms).double() * size
        return values if self._centre is None else values - (self._centre * matrix).sum()

    def adjoint(self, values: Tensor) -> Tensor:
        (pairs, size), d = self._shares(values), self._columns
        total = values.new_zeros(d, d)
        for strip, share in pairs:
            total += (strip.T @ (strip * share[:, None]))[:d, :d]
        total = (total + total.T) * torch.outer(self._units * (size / 2), self._units)
        return total if self._centre is None else total - values.mean() * self._centre


class Triangles(Samples):
    """A row is the lower triangle of M."""

    def __init__(self, rows: Tensor) -> None:
        super().__init__(rows)
        self._d = math.isqrt(2 * self._columns)
        self._i, self._j = torch.tril_indices(self._d, self._d, device=rows.device)

    def measure(self, matrix: Tensor) -> Tensor:
        vector = (matrix + matrix.T.tril(-1))[self._i, self._j] * self._units
        size = vector.norm().clamp_min(1e-150)
        vector = self._padded((vector / size).to(self._dtype))
        return torch.cat([strip @ vector for strip in self._strips]).double() * size

    def adjoint(self, values: Tensor) -> Tensor:
        pairs, size = self._shares(values)
        total = torch.zeros_like(self._units)
        for strip, share in pairs:
            total += (share @ strip)[: self._columns]
        matrix = values.new_zeros(self._d, self._d)
        matrix[self._i, self._j] = matrix[self._j, self._i] = total * self._units * size
        return matrix
