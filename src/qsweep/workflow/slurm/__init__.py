"""Submitting jobs to Slurm, following them and retrying them."""
