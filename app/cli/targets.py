"""`kiln targets` and `kiln probe`."""

import json

from app.cli.output import AsJson, print_json, print_table, reporting_errors
from app.schemas import Targets
from compiler.target import PRESETS, host_features, probe_host


def targets(as_json: AsJson = False) -> None:
    """List the preset targets."""
    if as_json:
        print_json(Targets.presets().model_dump())
        return
    here = set(host_features())
    rows = [
        (name, it.attrs.arch, f"{it.vector_bytes * 8}-bit", "yes" if here.issuperset(it.attrs.features) else "no")
        for name, it in PRESETS.items()
    ]
    print_table([("TARGET", "ARCH", "VECTORS", "RUNS HERE"), *rows])


def probe() -> None:
    """Print this machine's target, as JSON for --target or a spec."""
    with reporting_errors():
        print(json.dumps(probe_host().describe()))
