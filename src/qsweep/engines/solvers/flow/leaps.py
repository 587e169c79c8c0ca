"""What the ways of following the flow have in common."""

import numpy as np

# When standing in for descent, a leap stops where the flow moves TOO_FAST to equal it, and before
# a step whose end may be too SHARP for the learning rate. Steps that factor no matrix give
# way once they are too COSTLY. A run is STUCK once it has used up its attempts.
SHARP, TOO_FAST, STUCK, COSTLY = -3, -4, -5, -6
# The work after which the flow is given up. Each step that is tried counts as one attempt, and so
# do this many products with the data. A usual run takes a few hundred attempts.
MAX_ATTEMPTS, PRODUCTS_PER_ATTEMPT = 20_000, 100
MOST_GROWTH = 4.0  # of a step's length, from one to the next

PROGRESS = np.dtype(
    [
        ("leaping", "i8"),
        ("at_edge", "i8"),  # the last leap stopped because descent would turn unstable
        ("cleared", "i8"),  # the end of the proposed leap was found stable
        ("attempts", "i8"),  # the work so far
        ("step_size", "f8"),
        ("clock_rate", "f8"),
    ]
)


def step_factor(error: float, order: int, hopeless: float) -> float:
    """By how much to change a step whose error, which goes as its length to this order, is 1 at
    the tolerance. An error that is `hopeless`, or NaN, follows no such law."""
    return 0.85 * (error + 1e-10) ** (-1 / order) if error < hopeless else 0.2
