"""Exchanges a float ONNX model for a quantised one, within a stated accuracy. `quantiser.py` has the steps in order."""

from compiler.quantise.compiling import quantise
from compiler.quantise.reference import Reference

__all__ = ["Reference", "quantise"]
