"""Runs a library where it can run: on this machine's own hardware, in a process of its own, or under an emulator."""
