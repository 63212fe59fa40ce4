"""Gives a Mach-O file an ad-hoc signature, which names no signer and holds only a hash of each page.

zig's linker signs a file for Apple silicon, which runs nothing unsigned, but not one for x86-64. The signature that is
added here has the same form. The layouts are those of Apple's mach-o/loader.h and kern/cs_blobs.h.
"""

import hashlib
import struct
from pathlib import Path

from compiler.errors import CompilerBug

_PAGE_BITS = 12
_PAGE_BYTES = 1 << _PAGE_BITS

# A Mach-O header is followed by its load commands. It has the file's type, their number and their bytes at this offset.
_HEADER_BYTES, _COUNTS_AT, _COUNTS = 32, 12, struct.Struct("<3I")
_PROGRAM, _SEGMENT_COMMAND, _SIGNATURE_COMMAND = 2, 0x19, 0x1D
_COMMAND, _POINTER = struct.Struct("<2I"), struct.Struct("<4I")
# A segment's command has its name, and then its address, size in memory, offset in the file and size in the file.
_SEGMENT = struct.Struct("<2I16s4Q")

# The signature is big-endian. It is a table with one entry, the code directory, which the name and the hashes follow.
_TABLE, _TABLE_MAGIC = struct.Struct(">5I"), 0xFADE0CC0
_DIRECTORY, _DIRECTORY_MAGIC, _VERSION = struct.Struct(">9I4B24x3Q"), 0xFADE0C02, 0x20400
_AD_HOC_BY_LINKER, _SHA256, _HASH_BYTES = 0x20002, 2, 32


def sign(path: Path) -> None:
    """Signs the file in place, unless it is signed. The linker must have left room for one more load command."""
    image = bytearray(path.read_bytes())
    kind, count, commands_bytes = _COUNTS.unpack_from(image, _COUNTS_AT)
    segments, at = {}, _HEADER_BYTES
    for _ in range(count):
        command, size = _COMMAND.unpack_from(image, at)
        if command == _SIGNATURE_COMMAND:
            return
        if command == _SEGMENT_COMMAND:
            segments[_SEGMENT.unpack_from(image, at)[2].rstrip(b"\0")] = at
        at += size
    if any(image[at : at + _POINTER.size]):
        raise CompilerBug(f"The linker has left no room in {path.name} for the command of its signature.")

    # The hashes cover the header, so that must describe the signature first. It goes at the end of the last segment.
    image += bytes(-len(image) % 16)
    name, starts = path.name.encode() + b"\0", range(0, len(image), _PAGE_BYTES)
    hashes_at = _DIRECTORY.size + len(name)
    directory_bytes = hashes_at + len(starts) * _HASH_BYTES
    signature_bytes = _TABLE.size + directory_bytes
    _COUNTS.pack_into(image, _COUNTS_AT, kind, count + 1, commands_bytes + _POINTER.size)
    _POINTER.pack_into(image, at, _SIGNATURE_COMMAND, _POINTER.size, len(image), signature_bytes)
    *head, _, offset, _ = _SEGMENT.unpack_from(image, segments[b"__LINKEDIT"])
    size = len(image) + signature_bytes - offset
    _SEGMENT.pack_into(image, segments[b"__LINKEDIT"], *head, size + -size % _PAGE_BYTES, offset, size)

    *_, code_offset, code_bytes = _SEGMENT.unpack_from(image, segments[b"__TEXT"])
    directory = _DIRECTORY.pack(
        *(_DIRECTORY_MAGIC, directory_bytes, _VERSION, _AD_HOC_BY_LINKER, hashes_at, _DIRECTORY.size),
        *(0, len(starts), len(image)),  # It has no hashes but those of the pages, which reach up to the signature.
        *(_HASH_BYTES, _SHA256, 0, _PAGE_BITS),
        *(code_offset, code_bytes, kind == _PROGRAM),
    )
    hashes = b"".join(hashlib.sha256(image[start : start + _PAGE_BYTES]).digest() for start in starts)
    path.write_bytes(image + _TABLE.pack(_TABLE_MAGIC, signature_bytes, 1, 0, _TABLE.size) + directory + name + hashes)
