"""Reading the tables of convergence times that users bring, and fitting them."""
