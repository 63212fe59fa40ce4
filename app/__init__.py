"""What users talk to: the HTTP routes, the web page, the endpoint of a bundle, and the `kiln` command."""
