"""What training minimises: the losses, their derivatives, and products with the data."""
