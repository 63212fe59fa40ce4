"""`DEVICE='{"kind": "opencl"}' pytest tests/ops` runs the operators' tests on a device.

With `EMULATED=1`, a CUDA device is the emulator.
"""

import json
import os
from contextlib import nullcontext
from functools import partial

import pytest

from tests.support import running
from tests.support.emulator import Emulator


@pytest.fixture(autouse=True)
def _device_as_asked(monkeypatch):
    if described := os.environ.get("DEVICE"):
        monkeypatch.setattr(running, "spec_of", partial(running.spec_of, devices={"gpu": json.loads(described)}))


@pytest.fixture(autouse=True, scope="session")
def _emulator_as_asked(tmp_path_factory):
    with Emulator(tmp_path_factory.mktemp("emulator")).installed() if os.environ.get("EMULATED") else nullcontext():
        yield
