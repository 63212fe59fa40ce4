"""Writes weights.bin, which `runtime/weights.c` maps.

    header    "KILNWGTS", format: u32, section count: u32, file bytes: u64, digest: 32 bytes
    table     for each section, name: 32 bytes, offset: u64, bytes: u64
    sections  each on a page boundary

A section is one packing of the weights, and a library finds its own by name. The digest is the SHA-256 of each
section's entry and contents in turn. The library also holds each section's XXH64, which it checks when it loads.
"""

import hashlib
import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import xxhash

from compiler.errors import CompilerBug
from compiler.ir.dtypes import Array
from compiler.link.memory import Weight

FORMAT = 1

_HEADER = struct.Struct("<8sIIQ32s")
_ENTRY = struct.Struct("<32sQQ")
_PAGE_BYTES = 4096
_ALIGNMENT = 64
_CHUNK_BYTES = 4 << 20


@dataclass(frozen=True)
class Fingerprint:
    """A library recognises its weights.bin by the file's digest and by the checksum of each section."""

    digest: bytes
    checksums: Mapping[str, int]


def section_bytes(weights: Sequence[Weight]) -> int:
    end = max((weight.offset + weight.bytes for weight in weights), default=0)
    return end + -end % _ALIGNMENT


def write_weights(sections: Mapping[str, Sequence[Weight]], path: Path) -> Fingerprint:
    """Writes the sections to `path`. Only one weight is in memory at a time."""
    digest, table = hashlib.sha256(), []
    checksums = {name: xxhash.xxh64() for name in sections}
    with path.open("wb") as file:
        file.write(bytes(_HEADER.size + len(sections) * _ENTRY.size))
        for name, weights in sections.items():
            file.write(bytes(-file.tell() % _PAGE_BYTES))
            table.append(_ENTRY.pack(name.encode(), file.tell(), section_bytes(weights)))
            digest.update(table[-1])
            for chunk in _section_chunks(weights):
                digest.update(chunk)
                checksums[name].update(chunk)
                file.write(chunk)
        header = _HEADER.pack(b"KILNWGTS", FORMAT, len(table), file.tell(), digest.digest())
        file.seek(0)
        file.writelines([header, *table])
    return Fingerprint(digest.digest(), {name: each.intdigest() for name, each in checksums.items()})


def dense_chunks(array: Array) -> Iterator[bytes]:
    """Yields the elements in row-major order, without making a dense copy of the whole array."""
    step = _CHUNK_BYTES // array.itemsize
    for chunk in np.nditer(array, ["external_loop", "buffered", "zerosize_ok"], order="C", buffersize=step):
        yield np.asarray(chunk).tobytes()


def _section_chunks(weights: Sequence[Weight]) -> Iterator[bytes]:
    position = 0
    for weight in sorted(weights, key=lambda weight: (weight.offset, weight.bytes)):
        if weight.offset < position or weight.offset % _ALIGNMENT:
            raise CompilerBug(f"The weight at offset {weight.offset} is misaligned, or overlaps the one before it.")
        yield bytes(weight.offset - position)
        yield from _weight_chunks(weight)
        position = weight.offset + weight.bytes
    yield bytes(section_bytes(weights) - position)


def _weight_chunks(weight: Weight) -> Iterator[bytes]:
    array = weight.compute()
    if array.nbytes != weight.bytes:
        raise CompilerBug(f"The weight at offset {weight.offset} has {array.nbytes} bytes, not {weight.bytes}.")
    yield from dense_chunks(array)
