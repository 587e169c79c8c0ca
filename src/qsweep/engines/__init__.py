"""Training: the engines that take an instance and its training settings, and produce a run.

The modules at this level hold the settings, the cost of each kind of step, and the choice of a
solver. Importing this package does not load numba.
"""
