"""Descriptions of hardware: kinds, presets and the host probe."""

from compiler.quotas import usable_cpus, usable_memory
from compiler.target.devices import DEVICE_KINDS, CudaAttrs, GpuTarget, resolve_device
from compiler.target.host import host_arch, host_features, host_libc, host_system, probe_host
from compiler.target.kinds import SYSTEMS, Target
from compiler.target.presets import PRESETS, level_name, resolve_target
from compiler.target.rates import Rates
