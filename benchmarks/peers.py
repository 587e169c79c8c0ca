"""Exact descent as a researcher would write it, given an afternoon to make it fast."""

import numba
import numpy as np

from benchmarks.timing import race
from qsweep import Instance


@numba.njit(fastmath=True)
def blas_loop(x, y, rate, steps):
    n, d = x.shape
    b, products, move = np.eye(d), np.empty((n, d)), np.empty((d, d))
    scaled = np.ascontiguousarray(x.T) * (rate / n)
    for _ in range(steps):
        np.dot(x, b, products)
        for k in range(n):
            residual = y[k]
            for j in range(d):
                residual -= products[k, j] ** 2
            for j in range(d):
                products[k, j] *= residual
        np.dot(scaled, products, move)
        for i in range(d):
            for j in range(d):
                b[i, j] += move[i, j]
    return b


def blas_step_seconds(d, n):
    instance, steps = Instance.draw(d, 1, n), 2000
    x, y = instance.inputs, instance.labels
    return race({0: lambda: blas_loop(x, y, 1e-4, steps)}, 3)[0] / steps


def numpy_batch(x, y, rate, steps):
    count, n, d = x.shape
    b = np.tile(np.eye(d), (count, 1, 1))
    scaled = np.ascontiguousarray(x.transpose(0, 2, 1)) * (rate / n)
    products, move = np.empty_like(x), np.empty_like(b)
    for _ in range(steps):
        np.matmul(x, b, out=products)
        products *= (y - np.einsum("skj,skj->sk", products, products))[:, :, None]
        b += np.matmul(scaled, products, out=move)
    return b


def jax_batches(rate, steps):
    """Two layouts, with samples along the rows or the columns; either may be the faster."""
    import jax

    def by_rows(x, y):
        scaled = x.T * (rate / len(x))

        def step(_, b):
            products = x @ b
            return b + scaled @ (products * (y - (products**2).sum(axis=1))[:, None])

        return jax.lax.fori_loop(0, steps, step, jax.numpy.eye(x.shape[1]))

    def by_columns(x, y):
        scaled, columns = x * (rate / len(x)), x.T

        def step(_, w):
            products = w @ columns
            return w + (products * (y - (products**2).sum(axis=0))) @ scaled

        return jax.lax.fori_loop(0, steps, step, jax.numpy.eye(x.shape[1])).T

    return [jax.jit(jax.vmap(form)) for form in (by_rows, by_columns)]
