"""Hash-consing: equal expressions are the same object.

Comparing or hashing an expression then costs nothing however deep it is, common subexpressions are shared by
construction, and two kernels are the same exactly when their bodies are the same object.
"""

from threading import RLock
from typing import Any
from weakref import WeakValueDictionary

_instances: WeakValueDictionary[tuple[Any, ...], Any] = WeakValueDictionary()
_lock = RLock()


class Interned(type):
    """The metaclass of a frozen dataclass that has no default fields and is built from positional arguments."""

    def __call__(cls, *fields: Any) -> Any:
        # Floats are compared by their text, since 0.0 must differ from -0.0, and NaN must equal itself.
        key = (cls, *[field.hex() if type(field) is float else field for field in fields])
        with _lock:
            instance = _instances.get(key)
            if instance is None:
                instance = _instances[key] = super().__call__(*fields)
        return instance
