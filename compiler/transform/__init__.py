"""Graph to graph. `builder` folds and shares calls as they are added, and `simplify` rewrites the finished graph."""

from compiler.transform.builder import GraphBuilder
from compiler.transform.simplify import simplify

__all__ = ["GraphBuilder", "simplify"]
