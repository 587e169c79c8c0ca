"""The sensing operators as kernels see them. `interface` says what one provides."""
