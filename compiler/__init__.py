"""The compiler: a pure library from an ONNX file to a bundle. `pipeline.py` is the place to start reading."""

from importlib.metadata import version

__version__ = version("tensorkiln")
