"""The compiler layer on top of numba: vector types, small linear algebra and a kernel cache."""
