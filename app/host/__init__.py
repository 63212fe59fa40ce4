"""Serves one bundle by the Open Inference Protocol over HTTP. It runs the bundle's own model.py, and no compiler.

routes.py     reads a request's bytes, waits for a turn, and sends the answer; all on the event loop
endpoint.py   answers one request, on a thread of its own
messages.py   the JSON of a request, and the binary data behind it
tensors.py    one tensor between the protocol and numpy
sequences.py  the sessions of a bundle with state
"""
