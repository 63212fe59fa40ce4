"""A model compiled by Tensorkiln: `Model().run(None, {"input": array})`."""

from .model import Model, TensorInfo

__all__ = ["Model", "TensorInfo"]
