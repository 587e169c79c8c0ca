"""Studies: their config, grid and jobs, and one function for each rule of the workflow."""
