"""What kernels ask of a sensing operator.

A compiled operator is a NamedTuple of its data and its scratch space. It has a class method
`build(instance, width)`, for students of `width` padded rows, and compiled methods named as the
operations below. Each call here becomes a call of that method when a kernel is compiled. All
arrays are padded, and their padding must stay zero.

The first three operations are required. The others make an operator fast, and so does a method
`stepper(problem)`, which returns a NamedTuple with a `take_steps` of its own. Without `pull`,
`sgd` and `adam` run in NumPy.
"""

from typing import Any, NamedTuple

from qsweep._jit.compiler import operation
from qsweep._util.array_types import Array


class CompiledBatch(NamedTuple):
    size: int
    samples: Array  # as the operator takes them
    labels: Array
    # Scratch, with a row for each sample
    shares: Array
    products: Array  # with a column for each hidden unit, in whole vectors


@operation
def measure(sensing: Any, matrix: Array, out: Array) -> None:
    """out += tr(M_k·matrix) for each sample. The matrix need not be symmetric."""
    raise NotImplementedError


@operation
def adjoint(sensing: Any, values: Array, out: Array) -> None:
    """out ← (1/n) Σ values_k·M_k."""
    raise NotImplementedError


@operation
def population_loss(sensing: Any, difference: Array) -> float:
    """E, for a symmetric difference of matrices."""
    raise NotImplementedError


@operation
def couple(sensing: Any, weights: Array, resolvent: Array, out: Array) -> bool:
    """Fill the upper triangle of I + 2·measure(resolvent·adjoint(·)·WᵀW), and return True.

    False leaves the flow to build it from the operations above, column by column.
    """
    return False


@operation
def surely_flatter(sensing: Any, neg_grad: Array, limit: float) -> bool:
    """A cheap sufficient test that the sharpness of E_n is below `limit` where G = `descent`."""
    return False


@operation
def batch_neg_grad(sensing: Any, batch: Any, factor: Array, out: Array) -> None:
    """out ← G·B, where B is `factor` and G is that of a `kernels.batches.Batch` at A = BBᵀ."""
    raise NotImplementedError
