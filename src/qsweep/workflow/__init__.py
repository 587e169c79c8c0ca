"""All the code that knows Snakemake or Slurm."""
