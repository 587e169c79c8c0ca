"""What kernels are made of: compiling, memory, vector tiles and linear algebra."""
