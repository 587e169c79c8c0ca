"""The training loop, the function `qsweep.train`, and the result of a run."""
