"""The whole path over HTTP: start the service, POST a model, poll, download the bundle, run it, and stop.

`python demo.py [DIR]` leaves the model and its bundle in DIR, by default build/demo.
"""

import io
import json
import os
import runpy
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # onnxruntime reads this when it is imported.

import httpx
import numpy as np
import onnxruntime
from make_model import write_classifier

KILN = Path(sysconfig.get_path("scripts"), "kiln")


@contextmanager
def service(log: Path) -> Iterator[httpx.Client]:
    with tempfile.TemporaryDirectory() as data, log.open("w") as stderr:
        command = [str(KILN), "serve", "--port", "0", "--data", data]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=stderr, text=True) as process:
            try:
                banner = process.stdout.readline().strip() if process.stdout else ""
                if not banner:
                    sys.exit(f"The service did not start:\n{log.read_text()}")
                print(banner)
                with httpx.Client(base_url=banner.split()[-1], timeout=60, trust_env=False) as http:
                    yield http
            finally:
                process.terminate()


def compile_over_http(http: httpx.Client, model: Path, spec: dict[str, Any], bundle: Path) -> None:
    with model.open("rb") as file:
        job = http.post("/v1/jobs", files={"model": file}, data={"spec": json.dumps(spec)}).raise_for_status().json()
    url = f"/v1/jobs/{job['id']}"
    print(f"POST /v1/jobs -> {job['status']}")

    while job["status"] in ("queued", "running"):
        job = http.get(url, params={"wait": 2}).raise_for_status().json()
        print(f"GET {url}?wait=2 -> {job['status']}, {job['progress']:.0%}")
    if job["error"]:
        sys.exit(job["error"]["detail"])
    print(f"Verification: {job['verification']['status']}")

    archive = http.get(f"{url}/artifacts/bundle.tar").raise_for_status().content
    print(f"GET {url}/artifacts/bundle.tar -> {len(archive):,} bytes")
    shutil.rmtree(bundle, ignore_errors=True)
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        tar.extraction_filter = getattr(tarfile, "data_filter", None)  # Python 3.11.4 and later.
        tar.extractall(bundle)


def run_and_compare(bundle: Path, model: Path) -> None:
    feeds = {"image": np.random.default_rng(1).standard_normal((4, 3, 32, 32), dtype=np.float32)}
    with runpy.run_path(str(bundle / "model.py"))["Model"](bundle) as compiled:
        [got] = compiled.run(None, feeds)
    [want] = onnxruntime.InferenceSession(model).run(None, feeds)
    np.testing.assert_allclose(got, want, rtol=1e-3, atol=1e-6)
    print(f"Ran {bundle / 'libmodel.so'} on 4 images: it matches onnxruntime to {np.abs(got - want).max():.1e}.")


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    model, bundle = folder / "model.onnx", folder / "bundle"
    write_classifier(model)
    this_machine = json.loads(subprocess.check_output([KILN, "probe"]))
    with service(log=folder / "service.log") as http:
        compile_over_http(http, model, {"target": this_machine}, bundle)
    run_and_compare(bundle, model)


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "build/demo"))
