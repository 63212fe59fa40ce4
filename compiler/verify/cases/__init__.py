"""The inputs that a library is verified on: the user's samples, or seeded ones at sizes that take every path."""
