"""Quantising through the command line and the service."""

import json
import re

import numpy as np
import onnx

from tests.app.placements import answer, run
from tests.support.quantisable import rows, with_sensitive_layer


def test_the_service_quantises_and_the_commands_say_why_a_layer_is_wide(server, tmp_path):
    model, samples, out = tmp_path / "model.onnx", tmp_path / "samples.npz", tmp_path / "out"
    onnx.save(with_sensitive_layer(), model)
    np.savez(samples, **{f"{n}/x": feeds["x"] for n, feeds in enumerate(rows(6))})
    flags = "--precision", "int8", "--samples", samples, "--target", "host", "--out", out
    text = run("compile", model, *flags, "--server", server.url)
    job = re.search(r"^job +(\S+)", text, re.M)[1]
    artifacts = {each["name"] for each in server.get(f"/v1/jobs/{job}")["artifacts"]}
    assert {"accuracy.json", "quantised.onnx"} <= artifacts
    similarity = json.loads((out / "accuracy.json").read_bytes())["similarity"]
    assert re.search(rf"^accuracy +The library has a similarity of {similarity} ", text, re.M), text
    assert re.search(r"^precision +3 in int8, with \S+ of the FLOPs; 1 kept wider for accuracy$", text, re.M), text

    assert re.search(r"^float32 +1 +\S+ +accuracy +.*\n +It is kept wider for accuracy", run("explain", out), re.M)
    assert re.search(r"^precision +float32 \(accuracy\): It is kept wider", run("explain", out, "--node", "b"), re.M)
    groups = answer("explain", out)["precisions"]
    assert [(group["code"], len(group["names"])) for group in groups] == [("accuracy", 1), ("quantised", 3), ("op", 2)]

    # The next bundle takes the place of all these files.
    run("compile", model, "--out", out)
    assert not {"accuracy.json", "quantised.onnx"} & {path.name for path in out.iterdir()}
    assert "precision" not in json.loads((out / "placement.json").read_bytes())["nodes"][0]
