"""Fills in a bundle's C headers from the files in `templates/`."""

from pathlib import Path
from string import Template

from compiler.bundle.manifest import run_limit_bytes
from compiler.bundle.systems import library_file, system_of
from compiler.bundle.toolchain import RUNTIME
from compiler.bundle.weights import Fingerprint
from compiler.codegen.text import c_comment, c_string
from compiler.ir.sizes import is_open, is_unbounded
from compiler.ir.types import Labels, Signature
from compiler.link.levels import Level, levels_of
from compiler.link.linked import Linked
from compiler.spec import Spec
from compiler.target import Target

_MAPS = "Maps the bundle's weights.bin, read-only, and checks its contents."
_MAPS_ON_WINDOWS = f"{_MAPS} The path is in UTF-8, and of any length.\n  "
_IN_MEMORY = "In place of a path, takes the whole of weights.bin in memory, aligned to 64 bytes, and borrows it.\n  "


class _Template(Template):
    delimiter = "@"  # The usual `$` already has a meaning in make and CMake.


def public_header(name: str, target: Target, linked: Linked) -> str:
    signature = linked.signature
    inputs, outputs = map(len, signature.visible)
    needs = ["the folder lib/ beside it"] if linked.links else []
    needs += sorted({f"a driver for {each.device.target.kind}" for each in linked.devices})
    devices = [f"device {number} is {device.name!r}" for number, device in enumerate(linked.devices)]
    levels = ", ".join(level.name for level in levels_of(target))
    return fill(
        "library.h",
        name=name,
        library=library_file(name, target),
        loading={"wasi": _IN_MEMORY, "windows": _MAPS_ON_WINDOWS}.get(target.system, _MAPS),
        levels=fill("levels.h", name=name, levels=levels) if target.higher else "",
        state=fill("state.h", name=name, count=signature.state_count) if signature.state_count else "",
        needs=" and ".join(needs) or "nothing else",
        device_name=fill("device_name.h", name=name, devices="\n".join(map(c_comment, devices))) if devices else "",
        card=fill("card.h", name=name, number=linked.devices.index(linked.card)) if linked.card else "",
        types=(RUNTIME / "kiln_types.h").read_text(encoding="utf-8"),
        signature="\n".join(c_comment(line) for line in _signature_lines(signature)),
        input_count=inputs,
        output_count=outputs,
        input_room=max(inputs, 1),
        output_room=max(outputs, 1),
    )


def build_header(spec: Spec, weights: Fingerprint, linked: Linked) -> str:
    """Returns kiln_build.h, which tells `runtime/exports.c` the library's name, levels and checksums."""
    name, target = spec.name, spec.host
    sections = (f"{{{c_string(section)}, UINT64_C({value:#018x})}}" for section, value in weights.checksums.items())
    return fill(
        "kiln_build.h",
        name=name,
        levels=" \\\n    ".join(map(_level_entry, levels_of(target))),
        export=system_of(target).export,
        has_state=int(bool(linked.signature.state_count)),
        has_card=int(linked.card is not None),
        has_levels=int(bool(target.higher)),
        digest=", ".join(f"{byte:#04x}" for byte in weights.digest),
        sections=", ".join(sections),
        team="&kiln_openmp_team" if linked.uses_openmp else "NULL",
        uses_devices=int(bool(linked.devices)),
        most_bytes=run_limit_bytes(linked, spec) or 0,
    )


def _level_entry(level: Level) -> str:
    features = map(c_string, level.target.attrs.features)
    return f"LEVEL({', '.join([c_string(level.name), level.symbol, c_string(level.section), *features, 'NULL'])})"


def _signature_lines(signature: Signature) -> list[str]:
    inputs, outputs = signature.visible
    return [
        *(f"inputs[{index}] is {port.name!r}: {port.type}" for index, port in enumerate(inputs)),
        *(f"outputs[{index}] is {port.name!r}: {port.type}" for index, port in enumerate(outputs)),
        *(f"state {n} is {x.name!r}: {x.type}, fed by {y.name!r}" for n, (x, y) in enumerate(signature.state)),
        *(line for index, port in enumerate(signature.outputs) for line in _label_lines(index, port.labels)),
        *(f"{dim.name} is from {dim.low} to {dim.high}" for dim in signature.dims if not is_unbounded(dim)),
        *(f"{dim.name} is open, and at least {dim.low}" for dim in signature.dims if is_unbounded(dim)),
        *(f"{x.name} depends on the data, and is at most {x.high}" for x in signature.data_dims if not is_open(x)),
        *(
            f"outputs[{n}] has an open size that data decides"
            for n, y in enumerate(signature.outputs)
            if signature.is_lent(y)
        ),
    ]


def _label_lines(output: int, labels: Labels | None) -> list[str]:
    if not labels:
        return []
    what = "An element" if labels.kind == "strings" else "A column"
    head = f"{what} of outputs[{output}] stands for one of these labels, which manifest.json has unaltered:"
    return [head, *(f"  {position}: {label!r}" for position, label in enumerate(labels.values))]


def fill(template: str, **values: object) -> str:
    text = (Path(__file__).parent / "templates" / template).read_text(encoding="utf-8")
    return _Template(text).substitute(values)
