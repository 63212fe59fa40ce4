"""Passes that make one kernel of several stages: the inliner with its policies, and the groups of stages."""
