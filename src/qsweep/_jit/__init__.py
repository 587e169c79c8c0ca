"""The compiler layer on top of numba: vector types, small linear algebra and a kernel cache.

A kernel is a compiled function. Python calls only the kernels that are entry points, and those call
compiled helpers. `compiler` has the decorators for both.
"""
