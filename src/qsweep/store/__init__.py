"""What is kept on disk: finished work, checkpoints and the tables made from them."""
