"""What can go wrong. A `KilnError` is the user's to fix; a `CompilerBug` is ours."""

import errno
from collections.abc import Iterable
from difflib import get_close_matches
from enum import IntEnum
from typing import Any, ClassVar

# The system reports a full disk, or a full quota, with one of these error numbers.
NO_ROOM = (errno.ENOSPC, errno.EDQUOT)


class KilnError(Exception):
    """A failure with a stable `code`, a message that says what to do, and JSON `data` for programs."""

    code: ClassVar[str] = "internal"
    title: ClassVar[str] = "Internal error"

    def __init__(self, detail: str, **data: Any) -> None:
        super().__init__(detail)
        self.detail = detail
        self.data = data

    def problem(self) -> dict[str, Any]:
        """The error as an RFC 9457 problem, without the HTTP status."""
        kind = f"urn:tensorkiln:error:{self.code}"
        return {"type": kind, "title": self.title, "code": self.code, "detail": self.detail, **self.data}


class InvalidSpec(KilnError):
    code = "invalid_spec"
    title = "The compile spec is not valid"


class InvalidModel(KilnError):
    code = "invalid_model"
    title = "The model is not valid ONNX"


class InvalidSamples(KilnError):
    code = "invalid_samples"
    title = "The sample inputs do not fit the model"


class MissingData(KilnError):
    code = "missing_data"
    title = "The model's external data is missing"


class UnsupportedOps(KilnError):
    code = "unsupported_ops"
    title = "The model has nodes that cannot be compiled"


class UnboundDims(KilnError):
    code = "unbound_dims"
    title = "The rank of an input is unknown"


class PlacementConflict(KilnError):
    code = "placement_conflict"
    title = "The pins cannot all hold"


class VerificationFailed(KilnError):
    code = "verification_failed"
    title = "The library does not match the original model"


class GateFailed(KilnError):
    code = "gate_failed"
    title = "A requirement was missed"


class BackendFailed(KilnError):
    code = "backend_failed"
    title = "A backend failed"


class LimitExceeded(KilnError):
    code = "limit_exceeded"
    title = "A limit was exceeded"


class DiskFull(KilnError):
    code = "disk_full"
    title = "A disk is full"


class CompilerBug(KilnError):
    """An invariant of the compiler does not hold."""


class LibraryStatus(IntEnum):
    """The statuses of a bundle's C API that its callers here tell apart. kiln_types.h has them all."""

    BAD_ARGUMENT = 1
    BAD_TENSOR = 2
    BAD_DATA = 3
    BAD_CPU = 5
    NO_RESOURCES = 6
    STOPPED = 11


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence that suggests the `known` name nearest to `word`, or lists a few when none is near."""
    by_lower = {name.lower(): name for name in known}
    if near := get_close_matches(word.lower(), by_lower, n=1):
        return f"Did you mean {by_lower[near[0]]!r}?"
    names = [repr(name) for name in by_lower.values()]
    if not names:
        return "There are none."
    return f"Choose from {', '.join(names[:12])}{', ...' if len(names) > 12 else ''}."
