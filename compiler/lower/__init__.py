"""Passes from the stages that define a region to the stages that are scheduled. `passes` has them in order."""
