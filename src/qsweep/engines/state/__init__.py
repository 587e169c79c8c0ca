"""The state of one run that all solvers share: its weights, its history and its stopping tests.

The modules named `compiled_*` hold the same things in the form that numba kernels take.
"""
