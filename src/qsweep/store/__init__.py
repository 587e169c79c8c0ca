"""What qsweep keeps on disk: finished runs, checkpoints, and the tables made from them."""
