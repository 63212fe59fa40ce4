"""Real placements for tests of `kiln explain` and `kiln diff`, with backends that exist only in this process."""

import json
from contextlib import contextmanager

import onnx
import pytest
from typer.testing import CliRunner

from app.cli import kiln
from compiler.bundle.manifest import describe_file
from compiler.pipeline import compile_model
from compiler.spec import parse_spec
from compiler.verify.timing import benchmark, peer
from tests.app.models import HOST
from tests.support.backends import Priced, install


def parsed(body, inputs="float[8, 8] x"):
    """A graph from `x` to `y` in ONNX's text form, where `[name]` before a node names it."""
    return onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["": 17]> g ({inputs}) => (float[?, 8] y) {{{body}}}'
    )


def compiled(out, model, plan_only=True, spec=(), **backends):
    """Each keyword is a backend, with the operators that it takes."""
    out.mkdir()
    onnx.save(model, out.with_suffix(".onnx"))
    with pytest.MonkeyPatch.context() as patch:
        for name, ops in backends.items():
            install(patch, Priced(name, price=lambda call: 1e-9), *ops.split())
        fields = {"target": HOST, "backends": list(backends), "plan_only": plan_only, **dict(spec)}
        compile_model(out.with_suffix(".onnx"), parse_spec(fields), out)
    return out


@contextmanager
def brief_timing():
    """Compiles in this process then measure for only a few milliseconds."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(benchmark, "TURN_SECONDS", 0.002)
        patch.setattr(peer, "PAUSE_SECONDS", 0)
        yield


def report_in(folder):
    return json.loads((folder / "placement.json").read_text())


def written(path, report):
    path.write_text(json.dumps(report))
    return path


def rewrite(bundle, name, edit):
    """Changes a file of a bundle and its digest, as the bundle's maker could."""
    (bundle / name).write_bytes(edit((bundle / name).read_bytes()))
    listing = bundle / ("verification.json" if name == "selftest.bin" else "manifest.json")
    fields = json.loads(listing.read_bytes())
    fields["files"][name] = describe_file(bundle / name)
    listing.write_text(json.dumps(fields))


def run(*arguments, status=0):
    """Runs a command in this process, which saves a second, and gives its stdout."""
    done = CliRunner().invoke(kiln, list(map(str, arguments)), catch_exceptions=False)
    assert done.exit_code == status, done.output
    return done.stdout


def answer(*arguments, status=0):
    return json.loads(run(*arguments, "--json", status=status))
