"""Tables of convergence times that users bring, and their fits."""
