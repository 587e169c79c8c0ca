"""Instance and settings in, run out. Importing this package does not load numba."""
