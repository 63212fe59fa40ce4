"""Imports control flow: If, Loop and Scan, the sequences that they pass on, and nodes that depend on sizes."""
