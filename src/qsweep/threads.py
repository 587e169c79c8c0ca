"""How many threads BLAS may use.

Small problems run on one: more would be slower, and would change the last bits of a result.
"""

import contextlib
import functools
from typing import Any

from threadpoolctl import ThreadpoolController


def is_big(n: int, d: int) -> bool:
    """Whether a run's matrix products are large enough to share between cores."""
    return n * d * d >= 4_000_000


@functools.cache
def _controller() -> Any:
    import scipy.linalg  # noqa: F401  (loads SciPy's own BLAS, so that it is found)

    return ThreadpoolController().select(user_api="blas")


def blas_threads(count: int | None) -> contextlib.AbstractContextManager[Any]:
    """Limit BLAS to `count` threads; None leaves the user's own setting."""
    return contextlib.nullcontext() if count is None else _controller().limit(limits=count)
