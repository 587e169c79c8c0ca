"""The algorithms that move the student, each with its NumPy and compiled forms."""
