"""Rewrites that change what is computed, and find their cases by indices alone."""
