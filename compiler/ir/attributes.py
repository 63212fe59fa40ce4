"""The open attribute dictionary of modules, functions and calls.

It holds annotations, which one pass attaches and others may heed: `op_pattern`, `on_device`, `device` and `backend`.
Whatever a pass needs in order to be right is a typed field instead."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeVar

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Attributed:
    attrs: Mapping[str, Any] = field(default_factory=dict, kw_only=True)

    def get_attr(self, key: str, default: T) -> T:
        """The attribute, or `default` where it is absent. A value of another type than the default's is an error."""
        value = self.attrs.get(key, default)
        if default is not None and not isinstance(value, type(default)):
            raise TypeError(f"attribute {key!r} is {type(value).__name__}, not {type(default).__name__}")
        return value  # type: ignore[no-any-return]

    def with_attr(self, key: str, value: Any) -> Self:
        return replace(self, attrs={**self.attrs, key: value})
