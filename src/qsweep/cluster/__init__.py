"""What jobs ask for, and seeing them through Slurm."""
