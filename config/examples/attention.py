"""A sensing plugin for one attention head, whose keys and queries share the weights W."""

import numpy as np

from qsweep import define


@define.sensing
class attention:
    """A sample X is a row for each token. Its scores are (XAXᵀ − tr A·I)/√d, with A = WᵀW.

    Its label is the softmax of `beta` times each row of the scores.
    """

    tokens: int = 2
    beta: float = 1.0

    def draw(self, rng, n, d):
        return rng.standard_normal((n, self.tokens, d))

    def measure(self, samples, matrix):
        d = len(matrix)
        queries = (samples.reshape(-1, d) @ matrix).reshape(samples.shape)  # one large product
        return (queries @ samples.mT - np.trace(matrix) * np.eye(self.tokens)) / np.sqrt(d)

    def adjoint(self, samples, values):
        d = samples.shape[-1]
        total = samples.reshape(-1, d).T @ (values @ samples).reshape(-1, d)
        return (total - np.trace(values.sum(axis=0)) * np.eye(d)) / np.sqrt(d)

    def link(self, scores):
        powers = np.exp(self.beta * (scores - scores.max(axis=-1, keepdims=True)))
        return powers / powers.sum(axis=-1, keepdims=True)

    def link_adjoint(self, scores, values):
        outputs = self.link(scores)
        return self.beta * outputs * (values - (values * outputs).sum(axis=-1, keepdims=True))
