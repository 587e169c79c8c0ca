# This profile tells `snakemake --profile slurm` how to submit jobs to a Slurm cluster.

# Uncomment the lines that you need, and fill in your cluster's names. No other file needs them.
# Without these settings, Slurm's defaults apply.
# default-resources:
#   slurm_account: my-account
#   slurm_partition: my-partition
# set-resources:
#   train_on_gpu:                # the jobs that ask for a GPU, under jobs.device: cuda
#     slurm_partition: my-gpu-partition

executor: slurm
jobs: 200                      # the most jobs in the queue at once
local-cores: 2                 # cores for the tables and figures, on the machine that submits
retries: 10                    # retries for each job; a retried job carries on from its saved work
keep-going: true
rerun-incomplete: true
latency-wait: 60               # seconds to wait for files that another host has written
slurm-status-command: squeue   # not sacct, which hangs where accounting is off, and after an scancel
