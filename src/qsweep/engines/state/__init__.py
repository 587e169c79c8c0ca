"""The state of one run that all solvers share: its weights, history and stopping tests."""
