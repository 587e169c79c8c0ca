"""A piece of each kind, as a user would write them. Tests load this file as a plugin."""

import numpy as np

from qsweep import define


@define.teacher
def spiked(rng, d, m_star, *, gap=1.0):
    units = rng.standard_normal((m_star, d))
    units[0] *= np.sqrt(1 + gap)
    return units.T @ units / d


@define.inputs
def student_t(rng, n, d, *, dof=9):
    """It is not nested by itself: all the scales are drawn after all the normals."""
    return rng.standard_normal((n, d)) / np.sqrt(rng.chisquare(dof, (n, 1)) / dof)


@define.init
def near(rng, instance, m, *, distance=0.3):
    top = np.linalg.eigh(instance.teacher)[1][:, -1]
    return top + distance * rng.standard_normal((m, instance.d))


@define.loss
def huber(predictions, labels, *, knee=1.0):
    slopes = np.clip(predictions - labels, -knee, knee)
    return slopes * (predictions - labels - slopes / 2), slopes


@define.loss
def squared(predictions, labels):
    return (predictions - labels) ** 2 / 2, predictions - labels


@define.optimiser
def heavy_ball(weights, gradient, state, rng, *, learning_rate, momentum=0.9):
    state["push"] = momentum * state.get("push", 0) + gradient
    return weights - learning_rate * state["push"]


@define.optimiser
def noisy_lion(weights, gradient, state, rng, *, learning_rate, betas=(0.9, 0.99), noise=0.0):
    mean, state["count"] = state.get("mean", 0.0), state.get("count", 0) + 1
    state["mean"], state["size"] = betas[1] * mean + (1 - betas[1]) * gradient, np.float32(noise)
    kick = state["size"] * rng.standard_normal(weights.shape) / state["count"]
    return weights - learning_rate * np.sign(betas[0] * mean + (1 - betas[0]) * gradient) + kick


@define.estimator
def ridge(instance, *, penalty=0.1):
    features = np.einsum("ki,kj->kij", instance.inputs, instance.inputs).reshape(instance.n, -1)
    dual = np.linalg.solve(features @ features.T + penalty * np.eye(instance.n), instance.labels)
    return (dual @ features).reshape(instance.d, instance.d)


@define.observable
def moment(student, instance, *, power=1):
    return np.trace(np.linalg.matrix_power(student, power))


@define.observable
def diagonal(student, instance):
    return np.diag(student - instance.teacher)


@define.sensing
class outer:
    def draw(self, rng, n, d):
        return rng.standard_normal((n, d))

    def measure(self, samples, matrix):
        return np.einsum("ki,ij,kj->k", samples, matrix, samples)

    def adjoint(self, samples, values):
        return (samples.T * values) @ samples

    def population_loss(self, difference):
        return np.sum(difference**2) + np.trace(difference) ** 2 / 2


@define.sensing
class masked:
    """It has no closed form, and its samples are matrices."""

    share: float = 0.5

    def draw(self, rng, n, d):
        return rng.standard_normal((n, d, d)) * (rng.random((n, d, d)) < self.share)

    def measure(self, samples, matrix):
        return np.tensordot(samples, matrix)

    def adjoint(self, samples, values):
        return np.tensordot(values, samples, 1)


@define.loss
def absolute(predictions, labels):
    """Its slope jumps where a sample is fitted, so descent never comes to rest."""
    return np.abs(predictions - labels), np.sign(predictions - labels)


@define.optimiser
def fixed_step(weights, gradient, state, rng, *, step=0.002):
    """It takes no learning rate."""
    return weights - step * gradient


@define.estimator
def half_of_the_start(instance):
    """It works with any sensing."""
    return instance.weights.conj().T @ instance.weights / (2 * len(instance.weights))
