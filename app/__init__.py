"""What users talk to: the HTTP routes, the web page and the `kiln` command."""
