"""The code that connects qsweep to Snakemake and Slurm: planning, starting and following jobs."""
