"""Sweeps: reading a config, expanding it into runs, packing these into jobs and running them.

The package also holds the function behind each rule of the Snakemake workflow.
"""
