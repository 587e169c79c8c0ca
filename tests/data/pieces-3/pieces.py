import numpy as np
import sizes

from qsweep import define


@define.estimator
def constant(instance, *, factor=1.0):
    return factor * sizes.SIZE * np.eye(instance.d)


@define.observable
def trace(student, instance, *, power=1):
    return np.trace(student) ** power
