# Snakemake loads this profile by itself. It leaves the console to qsweep's own lines.
# For Snakemake's full output, as in a dry run, add `--workflow-profile none`.
quiet: [rules, progress, host]
