"""What a run should do, in plain NumPy and SciPy. It reads only an instance's public arrays."""

import numpy as np
from scipy.integrate import solve_ivp
from scipy.optimize import minimize
from scipy.special import softmax


def _normalised(p, y, scale):
    weight = 1 / (0.1 + np.abs(y) / scale)
    return weight * (p - y) ** 2 / 2, weight * (p - y)


def _amplitude(p, y, scale):
    found, wanted = np.sqrt(np.maximum(p, 1e-300)), np.sqrt(np.maximum(y, 0))
    return (found - wanted) ** 2 / 2, (found - wanted) / (2 * found)


def _huber(p, y, knee):
    r = p - y
    return np.where(np.abs(r) < knee, r * r / 2, knee * (np.abs(r) - knee / 2)), r.clip(-knee, knee)


# Each gives ℓ and ∂ℓ/∂prediction. The scale is the knee, or else the labels' mean size.
LOSSES = {
    "square": lambda p, y, scale: ((p - y) ** 2 / 2, p - y),
    "normalised": _normalised,
    "amplitude": _amplitude,
    "huber": _huber,
    "absolute": lambda p, y, scale: (np.abs(p - y), np.sign(p - y)),
}


def gram(w):
    return w.conj().T @ w


def dot(one, other):
    return np.vdot(one, other).real


def reals(w):
    """A complex array's real and imaginary parts, in one flat array."""
    return np.ascontiguousarray(w).view(float).ravel()


def like(w, flat):
    return np.ascontiguousarray(flat).view(w.dtype).reshape(w.shape)


class Attention:
    """Each pair of tokens has a matrix of its own. The measurements are the softmax's outputs."""

    def __init__(self, tokens, beta):
        _, count, d = tokens.shape
        pairs = np.einsum("kai,kbj->kabij", tokens, tokens)
        centre = np.multiply.outer(np.eye(count), np.eye(d))
        self.matrices, self.beta = ((pairs + pairs.mT) / 2 - centre) / np.sqrt(d), beta

    def measure(self, matrix, noise=0.0):
        return softmax(self.beta * (np.tensordot(self.matrices, matrix) + noise), axis=-1)

    def predict(self, w):
        return self.measure(gram(w))

    def adjoint_product(self, w, values):
        p = self.predict(w)
        jacobian = p[..., None] * np.eye(p.shape[-1]) - p[..., None] * p[..., None, :]
        pulled = self.beta * np.einsum("kab,kabc->kac", values, jacobian)
        return w @ np.tensordot(pulled, self.matrices, 3) / len(values)


class Samples:
    """Vectors x, which measure with xxᵀ − centre, or whole matrices."""

    def __init__(self, inputs, centre):
        self.x, self.centre = inputs, centre
        self.flat = (inputs + inputs.mT).reshape(len(inputs), -1) / 2 if inputs.ndim == 3 else None

    def measure(self, matrix, noise=0.0):
        if self.flat is not None:
            return self.flat @ matrix.ravel() + noise
        return ((self.x.conj() @ matrix) * self.x).sum(1).real - dot(self.centre, matrix) + noise

    def predict(self, w):
        if self.flat is not None:
            return self.measure(w.T @ w)
        return (np.abs(self.x @ w.T) ** 2).sum(1) - dot(w @ self.centre, w)

    def adjoint_product(self, w, values):
        """w times the mean of value·M."""
        if self.flat is not None:
            return w @ (values @ self.flat).reshape(self.centre.shape) / len(values)
        return (w @ self.x.T * values) @ self.x.conj() / len(
            values
        ) - values.mean() * w @ self.centre


class Problem:
    def __init__(self, instance, model, training):
        self.teacher, self.law, self.sensing = instance.teacher, model["inputs"], model["sensing"]
        self.covariance, self.beta = instance.covariance, model.get("beta")
        self.samples = self.samples_of(instance.inputs)
        self.labels = self.samples.measure(self.teacher, instance.noise)
        self.scale = training.get("knee") or np.abs(self.labels).mean() or 1.0
        self.loss, self.decay = LOSSES[training["loss"]], training.get("weight_decay", 0.0)
        self.trace = {"none": None, "sphere": np.trace(self.teacher).real}[training["constraint"]]
        self.start = self.retract(instance.weights / np.sqrt(len(instance.weights)))

    def samples_of(self, inputs):
        if self.sensing == "attention":
            return Attention(inputs, self.beta)
        centred = {"rank-one": 0, "centred": 1, "goe": 0, "masked": 0}[self.sensing]
        return Samples(inputs, centred * self.covariance)

    def population_loss(self, student):
        """From the moments of the law. None for a user's law, which has no closed form."""
        if self.law == "student_t" or self.sensing in ("masked", "attention"):
            return None
        root, d = np.sqrt(self.covariance), len(student)  # it is diagonal
        error = root @ (student - self.teacher) @ root
        squares, trace = dot(error, error), np.trace(error).real
        if np.iscomplexobj(error):
            return (squares + trace**2) / 2 * (d / (d + 1) if self.law == "sphere" else 1)
        mean_square = {
            "gaussian": 2 * squares + trace**2,
            "sphere": d / (d + 2) * (2 * squares + trace**2),
            "rademacher": 2 * (squares - dot(np.diag(error), np.diag(error))) + trace**2,
        }[self.law]
        return (mean_square - trace**2 * (self.sensing != "rank-one")) / 2

    def losses(self, predictions):
        values, slopes = self.loss(predictions, self.labels, self.scale)
        return values.reshape(len(values), -1).sum(1), slopes

    def objective(self, w):
        return self.losses(self.samples.predict(w))[0].mean() + self.decay * dot(w, w)

    def retract(self, w):
        return w if self.trace is None else w * np.sqrt(self.trace / dot(w, w))

    def gradient(self, w, batch=None):
        """Half that of the objective."""
        samples, labels = batch or (self.samples, self.labels)
        return (
            samples.adjoint_product(w, self.loss(samples.predict(w), labels, self.scale)[1])
            + self.decay * w
        )

    def velocity(self, w):
        velocity = -self.gradient(w)
        return velocity if self.trace is None else velocity - dot(w, velocity) / self.trace * w

    def step(self, w, rule, batches):
        for batch in batches:
            w = self.retract(rule(w, self.gradient(w, batch)))
        return w

    def flow(self, w, duration, rate=0.0):
        """With a `rate`, at the pace of steps that are then scaled back to the sphere."""

        def velocity(_, flat):
            at = self.retract(like(w, flat))
            growth = -dot(at, self.gradient(at)) / self.trace if rate and self.trace else 0.0
            return reals(self.velocity(at)) / (1 + rate * growth)

        atol = 1e-10 * np.sqrt(np.abs(self.teacher).max())
        found = solve_ivp(velocity, (0, duration), reals(w), "LSODA", rtol=1e-6, atol=atol)
        assert found.success, found.message
        return self.retract(like(w, found.y[:, -1]))

    def least_objective(self, w):
        """That which L-BFGS reaches from these weights."""
        size, unit = np.linalg.norm(w), self.objective(w) or 1.0

        def both(flat):
            at = size * like(w, flat)
            return self.objective(at) / unit, 2 * size / unit * reals(self.gradient(at))

        options = {"maxiter": 300, "ftol": 1e-13, "gtol": 1e-12}
        return (
            unit * minimize(both, reals(w) / size, jac=True, method="L-BFGS-B", options=options).fun
        )


def momentum_rule(rate, momentum):
    push = 0.0

    def rule(w, gradient):
        nonlocal push
        push = momentum * push + gradient
        return w - rate * push

    return rule


def adam_rule(rate):
    mean, square, count = 0.0, 0.0, 0

    def rule(w, gradient):
        nonlocal mean, square, count
        gradient = reals(gradient)
        mean, square = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient**2
        count += 1
        step = mean / (1 - 0.9**count) / (np.sqrt(square / (1 - 0.999**count)) + 1e-8)
        return w - rate * like(w, step)

    return rule
