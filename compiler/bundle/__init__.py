"""Builds a linked model into the files that a user gets, and describes them in the manifest."""
