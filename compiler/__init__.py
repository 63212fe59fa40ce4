"""The compiler: a pure library from an ONNX file to a bundle. `pipeline.py` is the place to start reading."""

import os
from importlib.metadata import version

# onnxruntime reports every model that it loads to its makers, unless this is set before it is imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

__version__ = version("tensorkiln")
