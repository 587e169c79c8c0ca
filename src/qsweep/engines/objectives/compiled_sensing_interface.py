"""The interface of the two compiled sensing operators, `CompiledRankOne` and `CompiledGoe`.

A sensing operator measures a matrix A as tr(M_k·A), where M_k is the symmetric matrix of sample k.
Each compiled operator is a NamedTuple of its data and its scratch space. Its class method
`build(instance, width)` makes it for students whose weights have `width` rows, padding included.

Kernels call the functions below, so that one kernel's source serves both operators. When the kernel
is compiled, each call becomes a call of the operator's method of the same name. The body given here
is used only if the operator has no such method. All arrays are padded to whole vectors, and their
padding must stay zero.
"""

from typing import Any, NamedTuple

from qsweep._jit.compiler import operation
from qsweep._util.array_types import Array


class CompiledBatch(NamedTuple):
    """The samples and labels of one step of compiled SGD or Adam, with scratch space for it."""

    size: int  # the number of samples, without padding
    samples: Array  # a row for each: its input x or, under `goe` sensing, its lower triangle
    labels: Array
    # Scratch, with a row for each sample
    shares: Array  # the sample's residual, divided by the batch's size
    products: Array  # the sample's activation of each hidden unit, padded to whole vectors


@operation
def measure(sensing: Any, matrix: Array, out: Array) -> None:
    """Add tr(M_k·matrix) to out[k] for each sample k, where M_k is that sample's matrix.

    `matrix` need not be symmetric.
    """
    raise NotImplementedError


@operation
def adjoint(sensing: Any, values: Array, out: Array) -> None:
    """Set `out` to (1/n) Σ values[k]·M_k, where M_k is the matrix of sample k."""
    raise NotImplementedError


@operation
def population_loss(sensing: Any, difference: Array) -> float:
    """Return the population loss of a student that differs from the teacher by `difference`.

    The matrix `difference` must be symmetric.
    """
    raise NotImplementedError


@operation
def form_implicit_system(sensing: Any, weights: Array, resolvent: Array, out: Array) -> None:
    """Write into `out` the upper triangle of the n × n system of an implicit step of the flow.

    The system is the matrix of the map u ↦ u + 2·measure(R·adjoint(u)·WᵀW), where u has a number
    for each sample, W is `weights` and R is the d × d matrix `resolvent`.
    """
    raise NotImplementedError


@operation
def is_sharpness_below(sensing: Any, neg_grad: Array, limit: float) -> bool:
    """Return True if a cheap bound proves that the Hessian's top eigenvalue is below `limit`.

    The Hessian is that of half the training loss E_n in the weights, at the student for which
    −∂E_n/∂A is `neg_grad`. False proves nothing, and is always the answer of `CompiledGoe`, which
    has no such bound.
    """
    return False


@operation
def batch_neg_grad(sensing: Any, batch: Any, factor: Array, out: Array) -> None:
    """Set `out` to G·B, the direction of steepest descent of a batch's square loss in B.

    B is `factor`, the transpose of the weights, so the student is A = BBᵀ. G is minus the
    derivative in A of the mean loss over `batch`, which is a `CompiledBatch`.
    """
    raise NotImplementedError
