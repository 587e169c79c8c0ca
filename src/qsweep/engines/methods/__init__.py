"""The ways to train. Each owns its state and its scratch space."""
