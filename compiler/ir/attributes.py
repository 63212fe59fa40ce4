"""The open attribute dictionary of modules, functions and calls.

It holds annotations, which one pass attaches and others may heed: `op_pattern`, `on_device`, `device` and `backend`.
Whatever a pass needs in order to be right is a typed field instead."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self


@dataclass(frozen=True, eq=False)
class Attributed:
    attrs: Mapping[str, Any] = field(default_factory=dict, kw_only=True)

    def with_attr(self, key: str, value: Any) -> Self:
        return replace(self, attrs={**self.attrs, key: value})
