"""The solvers that take steps on batches of samples: SGD, Adam and users' optimiser plugins."""
