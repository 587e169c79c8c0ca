"""Where arrays live: in NumPy on the host, or in PyTorch on a card."""
