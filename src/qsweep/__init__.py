"""Sample-complexity thresholds of shallow networks with quadratic activations."""

import lazy_loader

__version__ = "0.3.0"

# The names in __init__.pyi load on first use, so that planning a sweep imports nothing heavy.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
