"""Integrators of the gradient flow: the engine `flow`, and the long steps of `gd`."""
