"""What the two ways of following the flow have in common."""

import numpy as np

# When standing in for descent, a leap stops where the flow moves TOO_FAST to equal it, and before
# a step whose end may be too SHARP for the learning rate. Explicit steps give way once they are
# too COSTLY.
SHARP, TOO_FAST, STUCK, COSTLY = -3, -4, -5, -6
# Far beyond what any run has needed: a guarantee that the flow ends.
MAX_ATTEMPTS = 100_000

PROGRESS = np.dtype(
    [
        ("leaping", "i8"),
        ("at_edge", "i8"),  # the last leap stopped because descent would turn unstable
        ("cleared", "i8"),  # the end of the proposed leap was found stable
        ("attempts", "i8"),  # steps tried
        ("step_size", "f8"),
        ("clock_rate", "f8"),
    ]
)
