"""Measures a bundle's speed and memory. `benchmark.py` is the place to start reading."""
