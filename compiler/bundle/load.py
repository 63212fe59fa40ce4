"""Loads a bundle as its users do, through its own model.py."""

from functools import lru_cache
from pathlib import Path
from types import CodeType, ModuleType

from compiler.runtime import Model


def load_model(bundle: Path, threads: int | None = None, level: str | None = None, **options: int) -> Model:
    """Loads the bundle. Unlike an import, this leaves no `__pycache__` in it and no module in `sys.modules`."""
    path = bundle / "model.py"
    module = ModuleType("model")
    module.__file__ = str(path)
    exec(_compiled(path.read_bytes()), vars(module))
    model: Model = module.Model(threads=threads, level=level or None, **options)
    return model


@lru_cache(maxsize=2)
def _compiled(source: bytes) -> CodeType:
    """The bundles that one process builds all have the same model.py, which takes longer to compile than to load."""
    return compile(source, "<bundle>/model.py", "exec")
