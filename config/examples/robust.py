"""Plugins for inputs with heavy tails, and for two losses whose slopes are bounded."""

import numpy as np

from qsweep import define


@define.inputs
def student_t(rng, n, d, *, dof=5.0):
    """Draw entries from Student's t with `dof` degrees of freedom, scaled to variance 1."""
    return rng.standard_t(dof, (n, d)) * np.sqrt(1 - 2 / dof)


@define.loss
def huber(predictions, labels, *, knee=1.0):
    residuals = predictions - labels
    slopes = np.clip(residuals, -knee, knee)
    return slopes * (residuals - slopes / 2), slopes


@define.loss
def cauchy(predictions, labels, *, knee=1.0):
    scaled = (predictions - labels) / knee
    return knee**2 / 2 * np.log1p(scaled**2), knee * scaled / (1 + scaled**2)
