"""Plain implementations that share no code with qsweep's engines."""

import numpy as np
from scipy.integrate import solve_ivp


def population_loss(instance, student):
    """For Gaussian inputs."""
    difference = student - instance.teacher
    return np.trace(difference @ difference) + np.trace(difference) ** 2 / 2


def labels(instance):
    x = instance.inputs
    return np.array([row @ instance.teacher @ row for row in x]) + instance.noise


def matrices(instance):
    """Each sample, written out as the matrix with which it measures."""
    if instance.sensing == "goe":
        return instance.inputs
    centre = instance.covariance * (instance.sensing == "centred")
    return instance.inputs[:, :, None] * instance.inputs[:, None, :] - centre


def students(instance, engine, batches, learning_rate, momentum=0.0, weight_decay=0.0):
    """SGD or Adam on B, with one step for each batch of (matrices, labels). Yields every A."""
    b = instance.weights.T / np.sqrt(len(instance.weights))
    first, second = np.zeros_like(b), np.zeros_like(b)
    yield b @ b.T
    for step, (samples, y) in enumerate(batches, 1):
        residuals = y - np.tensordot(samples, b @ b.T)
        g = weight_decay * b - np.tensordot(residuals, samples, 1) @ b / len(y)
        if engine == "sgd":
            first = momentum * first + g
            b = b - learning_rate * first
        else:
            first, second = 0.9 * first + 0.1 * g, 0.999 * second + 0.001 * g * g
            size = np.sqrt(second / (1 - 0.999**step)) + 1e-8
            b = b - learning_rate * first / (1 - 0.9**step) / size
        yield b @ b.T


def optimise(*arguments, **options):
    *_, student = students(*arguments, **options)
    return student


def descend_weights(instance, learning_rate, steps, weight_decay=0.0):
    """Gradient descent on the m hidden units themselves. Yields A after each step."""
    x, y, weights = instance.inputs, labels(instance), instance.weights.copy()
    m = len(weights)
    for _ in range(steps):
        activations = x @ weights.T
        residuals = y - (activations**2).mean(axis=1)
        pull = (activations * residuals[:, None]).T @ x / len(x)
        weights = weights + learning_rate * (pull - weight_decay * weights)
        yield weights.T @ weights / m


def final_student(instance, learning_rate, steps, weight_decay=0.0):
    *_, student = descend_weights(instance, learning_rate, steps, weight_decay)
    return student


def solve_flow(instance, end, threshold=0.0, weight_decay=0.0, times=None):
    """A tight SciPy solve of Ḃ = (G − λ)B. Returns (T or None, A at `times` or at the end)."""
    x, y = instance.inputs, labels(instance)
    start = instance.weights.T / np.sqrt(len(instance.weights))
    (d, m), n = start.shape, len(x)

    def parts(flat):
        factor = flat.reshape(d, m)
        products = x @ factor
        residuals = y - (products**2).sum(axis=1)
        return factor, products, x.T @ (residuals[:, None] * x) / n - weight_decay * np.eye(d)

    def velocity(_, flat):
        factor, _, g = parts(flat)
        return (g @ factor).ravel()

    def jacobian(_, flat):
        _, products, g = parts(flat)
        rows = (x[:, :, None] * products[:, None, :]).reshape(n, -1)
        return np.kron(g, np.eye(m)) - 2 / n * rows.T @ rows

    def crossing(_, flat):
        factor = flat.reshape(d, m)
        return population_loss(instance, factor @ factor.T) - threshold

    crossing.terminal = True
    tolerances = {"rtol": 1e-9, "atol": 1e-12 * min(1.0, np.abs(start).max())}
    solution = solve_ivp(
        velocity,
        (0, end),
        start.ravel(),
        "LSODA",
        times,
        jac=jacobian,
        events=crossing,
        **tolerances,
    )
    assert solution.success
    factors = solution.y.T.reshape(-1, d, m)
    students = factors @ factors.transpose(0, 2, 1)
    time = solution.t_events[0][0] if len(solution.t_events[0]) else None
    return time, students if times is not None else students[-1]


def sharpness(instance, student):
    x = instance.inputs
    return np.linalg.eigvalsh(2 / len(x) * (x @ x.T) * (x @ student @ x.T))[-1]
