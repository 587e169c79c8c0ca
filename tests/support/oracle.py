"""What a run should do, in plain NumPy and SciPy. It reads only an instance's public arrays."""

import numpy as np
from scipy.integrate import solve_ivp
from scipy.optimize import minimize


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


class Samples:
    """Vectors x, which measure with xxᵀ − centre, or whole matrices."""

    def __init__(self, inputs, centre):
        self.x, self.centre = inputs, centre
        self.flat = (inputs + inputs.mT).reshape(len(inputs), -1) / 2 if inputs.ndim == 3 else None

    def measure(self, matrix):
        if self.flat is not None:
            return self.flat @ matrix.ravel()
        return ((self.x @ matrix) * self.x).sum(1) - np.vdot(self.centre, matrix)

    def predict(self, w):
        if self.flat is not None:
            return self.measure(w.T @ w)
        return ((self.x @ w.T) ** 2).sum(1) - np.vdot(w @ self.centre, w)

    def adjoint_product(self, w, values):
        """w times the mean of value·M."""
        if self.flat is not None:
            return w @ (values @ self.flat).reshape(self.centre.shape) / len(values)
        return (w @ self.x.T * values) @ self.x / len(values) - values.mean() * w @ self.centre


class Problem:
    def __init__(self, instance, model, training):
        self.teacher, self.law, self.sensing = instance.teacher, model["inputs"], model["sensing"]
        self.covariance = instance.covariance
        self.samples = self.samples_of(instance.inputs)
        self.labels = self.samples.measure(self.teacher) + instance.noise
        self.scale = training.get("knee") or np.abs(self.labels).mean() or 1.0
        self.loss, self.decay = LOSSES[training["loss"]], training.get("weight_decay", 0.0)
        self.trace = {"none": None, "sphere": np.trace(self.teacher)}[training["constraint"]]
        self.start = self.retract(instance.weights / np.sqrt(len(instance.weights)))

    def samples_of(self, inputs):
        centred = {"rank-one": 0, "centred": 1, "goe": 0, "masked": 0}[self.sensing]
        return Samples(inputs, centred * self.covariance)

    def population_loss(self, student):
        """From the moments of the law. None for a user's law, which has no closed form."""
        if self.law == "student_t" or self.sensing == "masked":
            return None
        root, d = np.sqrt(self.covariance), len(student)  # it is diagonal
        error = root @ (student - self.teacher) @ root
        squares, trace = np.vdot(error, error), np.trace(error)
        mean_square = {
            "gaussian": 2 * squares + trace**2,
            "sphere": d / (d + 2) * (2 * squares + trace**2),
            "rademacher": 2 * (squares - np.vdot(np.diag(error), np.diag(error))) + trace**2,
        }[self.law]
        return (mean_square - trace**2 * (self.sensing != "rank-one")) / 2

    def losses(self, predictions):
        return self.loss(predictions, self.labels, self.scale)

    def objective(self, w):
        return self.losses(self.samples.predict(w))[0].mean() + self.decay * np.vdot(w, w)

    def retract(self, w):
        return w if self.trace is None else w * np.sqrt(self.trace / np.vdot(w, w))

    def gradient(self, w, batch=None):
        """Half that of the objective."""
        samples, labels = batch or (self.samples, self.labels)
        return (
            samples.adjoint_product(w, self.loss(samples.predict(w), labels, self.scale)[1])
            + self.decay * w
        )

    def velocity(self, w):
        velocity = -self.gradient(w)
        return velocity if self.trace is None else velocity - np.vdot(w, velocity) / self.trace * w

    def step(self, w, rule, batches):
        for batch in batches:
            w = self.retract(rule(w, self.gradient(w, batch)))
        return w

    def flow(self, w, duration, rate=0.0):
        """With a `rate`, at the pace of steps that are then scaled back to the sphere."""

        def velocity(_, flat):
            at = self.retract(flat.reshape(w.shape))
            growth = -np.vdot(at, self.gradient(at)) / self.trace if rate and self.trace else 0.0
            return self.velocity(at).ravel() / (1 + rate * growth)

        atol = 1e-10 * np.sqrt(np.abs(self.teacher).max())
        found = solve_ivp(velocity, (0, duration), w.ravel(), "LSODA", rtol=1e-6, atol=atol)
        assert found.success, found.message
        return self.retract(found.y[:, -1].reshape(w.shape))

    def least_objective(self, w):
        """That which L-BFGS reaches from these weights."""
        size, unit = np.linalg.norm(w), self.objective(w) or 1.0

        def both(flat):
            at = size * flat.reshape(w.shape)
            return self.objective(at) / unit, 2 * size / unit * self.gradient(at).ravel()

        options = {"maxiter": 300, "ftol": 1e-13, "gtol": 1e-12}
        return (
            unit
            * minimize(both, w.ravel() / size, jac=True, method="L-BFGS-B", options=options).fun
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
        mean, square = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient**2
        count += 1
        return w - rate * mean / (1 - 0.9**count) / (np.sqrt(square / (1 - 0.999**count)) + 1e-8)

    return rule
