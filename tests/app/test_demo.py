import subprocess
import sys

from tests.app.harness import PATIENCE, ROOT, environment


def test_the_demo_runs_to_its_end(tmp_path):
    command = [sys.executable, ROOT / "examples/demo.py", tmp_path]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 0, done.stderr
    assert "Verification: passed" in done.stdout and "matches onnxruntime" in done.stdout
