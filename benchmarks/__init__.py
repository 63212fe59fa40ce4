"""The benchmarks. The Makefile has a target for each."""

import os

# onnxruntime reports every model that it loads to its makers, unless this is set before it is imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
