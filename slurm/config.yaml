# The profile behind `snakemake --profile slurm`.

# Your site's settings go here, and nowhere else. Without them, Slurm's defaults apply.
# default-resources:
#   slurm_account: my-account
#   slurm_partition: my-partition
# set-resources:
#   train_on_gpu:                # the jobs that ask for a GPU, under jobs.device: cuda
#     slurm_partition: my-gpu-partition

executor: slurm
jobs: 200                      # in the queue at once
local-cores: 2                 # for the tables and figures, on the submitting machine
retries: 10                    # a job that timed out carries on from its checkpoints
keep-going: true
rerun-incomplete: true
latency-wait: 60
slurm-status-command: squeue   # sacct hangs where accounting is off, and after an scancel
