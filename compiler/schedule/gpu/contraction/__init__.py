"""A device's schedule for matrix products and convolutions."""
