"""Passes that choose the types and the tables in which weights and intermediate results are stored."""
