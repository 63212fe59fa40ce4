"""Loops to C."""
