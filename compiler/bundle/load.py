"""Loads a bundle as its users do, through its own model.py."""

from pathlib import Path
from types import ModuleType

from compiler.runtime import Model


def load_model(bundle: Path, threads: int | None = None, level: str | None = None, **options: int) -> Model:
    """Loads the bundle. Unlike an import, this leaves no `__pycache__` in it and no module in `sys.modules`."""
    path = bundle / "model.py"
    module = ModuleType("model")
    module.__file__ = str(path)
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    model: Model = module.Model(threads=threads, level=level or None, **options)
    return model
