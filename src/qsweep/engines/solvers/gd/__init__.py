"""Gradient descent on the whole training set: the engines `gd-exact` and `gd`.

`gd-exact` takes every step, in NumPy (`exact_descent`) or in compiled kernels (`compiled_descent`).
`gd` replaces many steps by one long step along the gradient flow where it can (`leaping_descent`).
"""
