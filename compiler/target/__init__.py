"""Descriptions of hardware: kinds, presets and the host probe."""

from compiler.target.host import host_features, probe_host
from compiler.target.kinds import CpuAttrs, Target
from compiler.target.presets import PRESETS, resolve_target

__all__ = ["PRESETS", "CpuAttrs", "Target", "host_features", "probe_host", "resolve_target"]
