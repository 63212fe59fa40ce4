"""Joins the regions' programs into one library: plans its memory and its waits, and prints the host's C."""
