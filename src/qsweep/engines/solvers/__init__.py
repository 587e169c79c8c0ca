"""The solvers: the algorithms that train a student, in NumPy and as compiled kernels.

This level holds their base class, L-BFGS, message passing and the solver for users' estimators. The
subpackages hold gradient descent (`gd`), the gradient flow (`flow`) and the optimisers that step on
batches (`sgd`).
"""
