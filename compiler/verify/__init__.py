"""Proves a bundle against the original model. `verdict` has the steps in order."""
