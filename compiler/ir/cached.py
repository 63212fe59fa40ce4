"""`functools.cached_property`, without the lock that it has in Python 3.11.

That lock is one for each property, shared by all instances. The IR's properties read each other in every order, so two
threads that compile at once would deadlock. Their values are pure, and computing one twice does no harm.
"""

import functools
from typing import TYPE_CHECKING, Any

__all__ = ["cached_property"]

if TYPE_CHECKING:
    from functools import cached_property
else:

    class cached_property(functools.cached_property):
        def __get__(self, instance: Any, owner: Any = None) -> Any:
            if instance is None:
                return self
            value = instance.__dict__[self.attrname] = self.func(instance)
            return value
