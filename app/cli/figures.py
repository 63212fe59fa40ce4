"""Formats the figures and names of a placement, so that `explain` and `diff` show them alike."""

from math import isclose

from compiler.spec import NodeReport, Placement, duration

HOST = "cpu"
NATIVE = "native"
UNKNOWN = "-"


def descending(*figures: float | None) -> list[float]:
    """Returns a key that sorts the largest first, by the first figure that differs. None counts as 0."""
    return [-(figure or 0) for figure in figures]


def share_of(flops: float, placement: Placement) -> float:
    return flops / max(placement.summary.flops, 1)


def percent(share: float) -> str:
    """Formats a share. Rounding never turns a small share into 0%, or a large one into 100%."""
    if share == 0 or isclose(share, 1, rel_tol=1e-12):
        return f"{share:.0%}"
    return "<0.1%" if share < 0.001 else ">99.9%" if share > 0.999 else f"{share:.1%}"


def time(seconds: float | None) -> str:
    return UNKNOWN if seconds is None else duration(seconds)


def place(device: str | None, backend: str | None) -> str:
    """Names a backend on a device, as in `gpu:opencl`. The host's backends go without their device."""
    return f"{backend}" if device == HOST else f"{device}:{backend}"


def position(node: NodeReport) -> str:
    return f"node {node.index} in {node.path}" if node.path else f"node {node.index}"


def label(node: NodeReport) -> str:
    return node.name or position(node)
