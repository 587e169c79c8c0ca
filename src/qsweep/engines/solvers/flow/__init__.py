"""Integrators of the gradient flow, for the engine `flow` and for the leaps of the engine `gd`.

A leap is a long step along the gradient flow that stands in for many descent steps. The solver is
in `gradient_flow`. It uses the compiled integrator in `compiled_flow`, or one of the NumPy
integrators in `chebyshev`, `rodas3` and `krylov`.
"""
