"""Writes the files that make a bundle for wasm32 a package for npm, with the types of its inputs and outputs."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path

from compiler.bundle.headers import fill
from compiler.bundle.manifest import describe_file
from compiler.ir.types import Port, Signature
from compiler.spec import TensorReport

# Node would import its own module in place of a package with one of these names, and npm refuses `node_modules`.
_TAKEN_NAMES = {
    *("assert", "async_hooks", "buffer", "child_process", "cluster", "console", "constants", "crypto", "dgram"),
    *("diagnostics_channel", "dns", "domain", "events", "fs", "http", "http2", "https", "inspector", "module", "net"),
    *("node_modules", "os", "path", "perf_hooks", "process", "punycode", "querystring", "readline", "repl", "stream"),
    *("string_decoder", "sys", "timers", "tls", "trace_events", "tty", "url", "util", "v8", "vm", "wasi"),
    *("worker_threads", "zlib"),
}


def write_npm_files(name: str, signature: Signature, out: Path) -> None:
    """The library, its weights and model.mjs must be in `out` already."""
    (out / "model.d.mts").write_text(_declarations(signature), encoding="utf-8")
    files = [f"{name}.wasm", "model.d.mts", "model.mjs", "weights.bin"]
    digest = hashlib.sha256("".join(describe_file(out / file)["sha256"] for file in files).encode()).hexdigest()
    package = {
        "name": f"{name.lower()}-model" if name.lower() in _TAKEN_NAMES else name.lower(),
        "version": f"0.0.0-m{digest[:12]}",  # Another build must have another version, or npm may keep the old one.
        "description": "A model compiled by Tensorkiln",
        "types": "./model.d.mts",
        "exports": {".": {"types": "./model.d.mts", "default": "./model.mjs"}, "./*": "./*"},
        "files": ["manifest.json", *files],  # This leaves out selftest.bin, which records the user's samples.
    }
    (out / "package.json").write_text(json.dumps(package, indent=2) + "\n", encoding="utf-8")


def _declarations(signature: Signature) -> str:
    inputs, outputs = signature.visible
    return fill(
        "model.d.mts",
        inputs=_fields(inputs),
        outputs=_fields(outputs),
        state_inputs=_fields(given for given, _ in signature.state),
        state_outputs=_fields(taken for _, taken in signature.state),
    )


def _fields(ports: Iterable[Port]) -> str:
    """A JSON string in ASCII is also one of TypeScript's, so a name from the model stays a name."""
    reports = {port.name: TensorReport.of(port) for port in ports}
    return "".join(
        f"\n  {json.dumps(name)}: Tensor<{json.dumps(it.dtype)}>; // {json.dumps(it.shape)}"
        for name, it in reports.items()
    )
