"""One interface for array operations in NumPy on the CPU (the "host") and in PyTorch on a GPU."""
