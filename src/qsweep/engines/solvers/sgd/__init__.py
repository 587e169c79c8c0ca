"""Optimisers that step on batches: the engines `sgd` and `adam`."""
