"""Gradient descent on the whole training set: the engines `gd-exact` and `gd`."""
