"""Imports an ONNX model as a graph. The passes that follow never see protobuf."""

from compiler.frontend.control import (
    branches,  # noqa: F401  They register their operators.
    loops,  # noqa: F401  They register their operators.
    sequences,  # noqa: F401  They register their operators.
)
from compiler.frontend.files import external_locations
from compiler.frontend.model import import_model

__all__ = ["external_locations", "import_model"]
