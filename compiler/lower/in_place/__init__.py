"""Passes that remove a copy, by having a stage write its result where that copy would put it."""
