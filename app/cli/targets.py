"""`kiln targets` and `kiln probe`."""

import json
from typing import Annotated

import typer

from app.cli.output import AsJson, print_json, print_table, reporting_errors
from app.cli.systems import require_linux
from app.schemas import Targets
from compiler.target import PRESETS, Target, host_features, host_libc, probe_host
from compiler.target.card import probe_card
from compiler.target.host import unreported_features


def targets(as_json: AsJson = False) -> None:
    """List the preset targets."""
    if as_json:
        print_json(Targets.presets().model_dump())
        return
    rows = [(name, it.system, it.attrs.arch, _vectors(it), _runs_here(it)) for name, it in PRESETS.items()]
    print_table([("TARGET", "SYSTEM", "ARCH", "VECTORS", "RUNS HERE"), *rows])


def _vectors(target: Target) -> str:
    return f"{target.vector_bytes * 8}-bit" if target.attrs.features else "none"


def _runs_here(target: Target) -> str:
    from compiler.verify.running.emulation import why_not_native

    missing = set(target.attrs.features).difference(host_features())
    if why_not_native(target) or target.attrs.libc != host_libc() or missing.difference(unreported_features()):
        return "no"
    return "perhaps" if missing else "yes"


def probe(
    card: Annotated[bool, typer.Option("--card", help="Print an NVIDIA card, as an entry for `devices`.")] = False,
    index: Annotated[int, typer.Option(min=0, max=255, help="Which card. It implies --card.")] = 0,
) -> None:
    """Print this machine's target, as JSON for --target or a spec."""
    with reporting_errors():
        if card or index:
            require_linux("Probing a card", "Run this on the machine that has the card.")
        print(json.dumps((probe_card(index).target if card or index else probe_host()).describe()))
