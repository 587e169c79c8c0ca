"""The training loop, the function `qsweep.train`, and the class `Run` that holds a run's result."""
