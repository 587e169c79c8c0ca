"""The losses other than the square one, each of which gives an objective."""
