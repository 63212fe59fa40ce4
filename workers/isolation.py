"""Keeps the service's secrets from the processes that parse models, load plug-ins and run generated code."""

import ctypes
import os
import sys
from collections.abc import Sequence
from fnmatch import fnmatchcase

# Python, the C toolchain, the maths libraries and the drivers read these variables. No other is passed on.
_PASSED = (
    *("PATH", "HOME", "TZ", "LANG", "LC_*", "XDG_CACHE_HOME", "LD_LIBRARY_PATH"),
    *("PYTHONPATH", "PYTHONHOME", "PYTHONHASHSEED", "PYTHONUTF8", "PYTHONUSERBASE", "PYTHONNOUSERSITE"),
    *("PYTHONDONTWRITEBYTECODE", "PYTHONPYCACHEPREFIX"),
    *("KILN_CACHE_DIR", "KILN_CACHE_BYTES", "KILN_CUDA_DRIVER", "QEMU_LD_PREFIX"),
    *("OMP_*", "OPENBLAS_*", "DNNL_*", "ONEDNN_*", "CUDA_*", "OCL_ICD_*", "POCL_*"),
)

_PR_SET_DUMPABLE = 4


def child_environment(more: Sequence[str]) -> dict[str, str]:
    """Returns the variables that a child may see. `more` are further names, or patterns of names, to pass on."""
    patterns = (*_PASSED, *more)
    return {name: value for name, value in os.environ.items() if any(fnmatchcase(name, it) for it in patterns)}


def hide_this_process() -> None:
    """Keeps child processes from reading this process's environment and memory under /proc. Root still can."""
    if sys.platform == "linux" and ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0):
        raise OSError(ctypes.get_errno(), "prctl(PR_SET_DUMPABLE) failed")
