"""One evaluation of the residuals and G, against NumPy and the core's limit."""

import numpy as np

import qsweep
from benchmarks.timing import race, report
from qsweep.engines.objectives.dense_products import RankOneProducts


def compare(d, n):
    instance = qsweep.Instance.draw(d, d // 2, n, sensing="centred")
    x, matrix, labels = instance.inputs, instance.teacher + np.eye(d), instance.labels
    products, square = RankOneProducts(instance.operator), np.ones((1500, 1500))

    def plain():
        residuals = labels - np.einsum("ki,ki->k", x @ matrix, x) + matrix.trace()
        return (x.T * residuals) @ x / n - residuals.mean() * np.eye(d)

    assert np.abs(products.residuals(matrix, labels)[1] - plain()).max() < 1e-9
    contenders = {
        "double": lambda: products.residuals(matrix, labels),
        "single": lambda: products.response(matrix),
        "NumPy": plain,
        "dgemm": lambda: square @ square,
    }
    products.response(matrix)
    best = race(contenders, 7)
    peak = 2 * 1500**3 / best.pop("dgemm")
    share = f"{2 * n * d * d / best['double'] / peak:.0%} of {peak / 1e9:.0f} GFLOP/s"
    return [d, f"{n:,}", *(f"{seconds * 1e3:.3g}" for seconds in best.values()), share]


report(
    "The centred operator, in ms",
    ["d", "n", "float64", "float32", "NumPy", "float64, of dgemm"],
    [compare(d, 3 * d * d // 10) for d in (100, 200, 400)],
)
