"""Drawing from a user's pieces, and a user's sensing as an operator."""

import math
from typing import Self

import numpy as np
from numpy.random import Generator

from qsweep.errors import QsweepError
from qsweep.model import arrays
from qsweep.model.losses import Array
from qsweep.model.sensing import Sensing
from qsweep.pieces import returns
from qsweep.pieces.registry import Use

# A piece is always asked for this many samples at a time, so that they are nested in n however it
# uses its generator. It decides the data, so it can never change.
BLOCK = 64


def teacher(use: Use, rng: Generator, d: int, m_star: int) -> Array:
    matrix = returns.finite(use, use.call(rng, d, m_star), "A*, d × d", (d, d))
    try:
        return arrays.checked_psd("A*", matrix, d)[0]
    except QsweepError as error:
        raise use.fault(f"is no teacher: {error}") from None


def _block(use: Use, rng: Generator, d: int) -> np.ndarray:
    if use.kind == "inputs":
        return returns.finite(use, use.call(rng, BLOCK, d), "n × d inputs", (BLOCK, d))
    try:
        drawn = returns.numbers(use, use.call().draw(rng, BLOCK, d), "samples").copy()
    except Exception as error:
        raise use.blame(error) from error
    if drawn.shape[:1] != (BLOCK,) or not np.isfinite(drawn).all():
        raise use.fault(
            f"must draw n finite rows, and for n = {BLOCK} drew the shape {drawn.shape}"
        )
    return drawn


def samples(use: Use, rng: Generator, n: int, d: int) -> Array:
    """The first n of an input law's, or of a sensing's."""
    blocks = [_block(use, rng, d) for _ in range(math.ceil(n / BLOCK))]
    if len(blocks) > 1 and np.array_equal(blocks[0], blocks[1]):
        raise use.fault("gave the same rows twice; it must draw independent ones, from its rng")
    return np.concatenate(blocks)[:n]


class OwnSensing(Sensing):
    """The piece sees only symmetric matrices, and its adjoint is made symmetric."""

    takes_vectors = False

    def __init__(self, samples: Array, use: Use, d: int) -> None:
        super().__init__(returns.read_only(samples), "gaussian")
        self._use, self._d, self._piece = use, d, use.call()
        use.check_once(self._check)

    def select(self, rows: np.ndarray | slice) -> Self:
        other = object.__new__(type(self))
        vars(other).update(vars(self), inputs=self.inputs[rows], _matrices=None)
        return other

    def _ask(self, method: str, what: str, shape: tuple[int, ...], *given: Array) -> Array:
        try:
            found = getattr(self._piece, method)(*given)
        except Exception as error:
            raise self._use.blame(error) from error
        return returns.shaped(self._use, found, f"{what} from {method}", shape)

    def measure(self, matrix: Array) -> Array:
        shape, symmetric = (len(self.inputs),), (matrix + matrix.T) / 2
        return self._ask("measure", "n values", shape, self.inputs, symmetric).copy()

    def adjoint(self, values: Array) -> Array:
        shape, given = (self._d, self._d), returns.read_only(values)
        total = self._ask("adjoint", "a d × d matrix", shape, self.inputs, given)
        return (total + total.T) / (2 * len(values))

    def population_loss(self, difference: Array) -> float:
        if self.held_out:
            return self.held_out.loss(difference)
        return float(self._ask("population_loss", "a number", (), returns.read_only(difference)))

    def _check(self) -> None:
        """That measure is linear and adjoint is its adjoint, on random matrices."""
        rng, n, fault = np.random.default_rng(0), len(self.inputs), self._use.fault
        one, other = (m + m.T for m in rng.standard_normal((2, self._d, self._d)))
        values, measured = rng.standard_normal(n), self.measure(one)
        if not np.isfinite(measured).all():
            raise fault("returned NaN or infinite values from measure")
        slack = 1e-5 * np.linalg.norm(measured)
        if (
            np.linalg.norm(self.measure(one - 2 * other) + 2 * self.measure(other) - measured)
            > slack
        ):
            raise fault("must measure linearly, as tr(M·matrix), and does not")
        for weights in (values, np.abs(values) * np.sign(measured)):
            wanted, found = weights @ measured, n * np.vdot(self.adjoint(weights), one)
            if not abs(found - wanted) <= slack * np.linalg.norm(weights):
                raise fault(
                    f"has an adjoint that does not match its measure: Σ value·measure(A) is "
                    f"{wanted:.6g}, and tr(adjoint(values)·A) is {found:.6g}. It must be "
                    "Σ value·M, with no 1/n, and repeated samples must add up"
                )
        if "population_loss" in self._use.traits:
            size, twice = self.population_loss(one), self.population_loss(-2 * one)
            if not (0 < size < math.inf and math.isclose(twice, 4 * size, rel_tol=1e-5)):
                raise fault("must have a population_loss that is positive, and quadratic in A − A*")
