"""The compiled twins of the methods, for the square loss under an operator that has a twin too.

The NumPy code in the package above is the definition, and the tests hold these to it.
"""
