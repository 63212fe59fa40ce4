"""A model compiled by Tensorkiln: `Model().run(None, {"input": array})`."""

from .model import Model, Session, TensorInfo

__all__ = ["Model", "Session", "TensorInfo"]
