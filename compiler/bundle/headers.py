"""The files of a bundle that are filled in from `templates/`."""

from collections.abc import Sequence
from pathlib import Path
from string import Template

from compiler.bundle.toolchain import RUNTIME, library_file
from compiler.bundle.weights import Fingerprint
from compiler.codegen.text import c_comment, c_string
from compiler.ir.types import Port, Signature
from compiler.link.levels import Level, levels_of
from compiler.link.linked import Linked
from compiler.target import Target

_MAPS = "Maps the bundle's weights.bin, read-only, and checks its contents."
_IN_MEMORY = (
    "In place of a path, takes the whole of weights.bin in memory, aligned to 64 bytes, and goes on using it.\n  "
)


class _Template(Template):
    delimiter = "@"  # `$` belongs to make.


def public_header(name: str, target: Target, linked: Linked) -> str:
    signature = linked.signature
    inputs, outputs = len(signature.inputs), len(signature.outputs)
    kinds = sorted({device.kind for device in linked.devices})
    needs = [*["the folder lib/ beside it"] * bool(linked.links), *(f"a driver for {kind}" for kind in kinds)]
    devices = [f"device {number} is {device.name!r}" for number, device in enumerate(linked.devices)]
    levels = ", ".join(level.name for level in levels_of(target))
    return fill(
        "library.h",
        name=name,
        library=library_file(name, target),
        loading=_IN_MEMORY if target.is_wasm else _MAPS,
        levels=fill("levels.h", name=name, levels=levels) if target.higher else "",
        needs=" and ".join(needs) or "nothing else",
        device_name=fill("device_name.h", name=name, devices="\n".join(map(c_comment, devices))) if devices else "",
        types=(RUNTIME / "kiln_types.h").read_text(encoding="utf-8"),
        signature="\n".join(c_comment(line) for line in _describe(signature)),
        input_count=inputs,
        output_count=outputs,
        input_room=max(inputs, 1),
        output_room=max(outputs, 1),
    )


def build_header(name: str, target: Target, weights: Fingerprint, linked: Linked) -> str:
    sections = (
        f"{{{c_string(section)}, UINT64_C({checksum:#018x})}}" for section, checksum in weights.checksums.items()
    )
    return fill(
        "kiln_build.h",
        name=name,
        levels=" \\\n    ".join(map(_level_entry, levels_of(target))),
        has_levels=int(bool(target.higher)),
        digest=", ".join(f"{byte:#04x}" for byte in weights.digest),
        sections=", ".join(sections),
        team="&kiln_openmp_team" if linked.uses_openmp else "NULL",
        uses_devices=int(bool(linked.devices)),
    )


def _level_entry(level: Level) -> str:
    features = map(c_string, level.target.attrs.features)
    return f"LEVEL({', '.join([c_string(level.name), level.symbol, c_string(level.section), *features, 'NULL'])})"


def _describe(signature: Signature) -> list[str]:
    def listed(role: str, ports: Sequence[Port]) -> list[str]:
        return [f"{role}[{index}] is {port.name!r}: {port.type}" for index, port in enumerate(ports)]

    return [
        *listed("inputs", signature.inputs),
        *listed("outputs", signature.outputs),
        *(f"{dim.name} is from {dim.low} to {dim.high}" for dim in signature.dims),
        *(f"{dim.name} depends on the data, and is at most {dim.high}" for dim in signature.data_dims),
    ]


def fill(template: str, **values: object) -> str:
    text = (Path(__file__).parent / "templates" / template).read_text(encoding="utf-8")
    return _Template(text).substitute(values)
