"""onnxruntime's telemetry is off wherever we import it. Each import is stopped before it can send anything."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent

# It takes a module or a script, and prints the variable at the moment when onnxruntime is asked for.
SPY = """
import os, runpy, sys
from unittest.mock import MagicMock

class Spy:
    def find_spec(self, name, *_):
        if name == "onnxruntime":
            print(os.environ.get("ORT_DISABLE_TELEMETRY"), flush=True)
            os._exit(0)

sys.meta_path.insert(0, Spy())
sys.modules.update({name: MagicMock() for name in ("gguf", "nncf", "openvino", "torch", "transformers")})
if sys.argv[1].endswith(".py"):
    sys.path[0] = os.path.dirname(sys.argv[1])
    runpy.run_path(sys.argv[1])
else:
    __import__(sys.argv[1])
import onnxruntime
"""


def importers():
    """The exporters and the examples are run as scripts, and the others as modules."""
    for folder in "app", "benchmarks", "client", "compiler", "examples", "workers":
        for path in sorted((ROOT / folder).rglob("*.py")):
            if re.search(r"import onnxruntime|^\s*from onnxruntime\S* import", path.read_text(), re.MULTILINE):
                name = path.relative_to(ROOT)
                is_script = folder == "examples" or name.name.startswith("export")
                yield str(name) if is_script else ".".join(name.with_suffix("").parts)


@pytest.mark.parametrize("importer", [*importers(), "tests.conftest"])
def test_telemetry_is_off_before_onnxruntime_is_imported(importer):
    environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    assert subprocess.check_output([sys.executable, "-c", SPY, importer], cwd=ROOT, env=environment) == b"1\n"
