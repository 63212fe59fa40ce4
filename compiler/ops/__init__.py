"""Operator definitions, a file for each family. `registry` says how one is written."""

import importlib
import pkgutil

from compiler.ops.registry import OPERATORS, Operator, catalogue, make_call

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")

__all__ = ["OPERATORS", "Operator", "catalogue", "make_call"]
