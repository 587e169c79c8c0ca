# An environment to install qsweep into, for sites that provide Python through conda.
# Rules always use the interpreter that runs Snakemake, so --use-conda is never needed.
channels:
  - conda-forge
dependencies:
  - python>=3.11
  - pip
