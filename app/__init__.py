"""The front door: HTTP routes and the `kiln` command."""
