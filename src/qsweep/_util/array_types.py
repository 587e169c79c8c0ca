"""The type alias for NumPy arrays of float64, which most functions take and return."""

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]
