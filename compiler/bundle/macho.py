"""Finishes a Mach-O file that zig has linked. The layouts are those of Apple's mach-o/loader.h and kern/cs_blobs.h.

The file gets an ad-hoc signature, which names no signer and holds only a hash of each page. zig writes one for Apple
silicon, which runs nothing unsigned, but none for x86-64. The signature that is added here has the same form.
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


def finish(path: Path) -> None:
    """Changes the file in place. Unless it is signed, the linker must have left room for one more load command."""
    image = bytearray(path.read_bytes())
    _rename_dso_handle(image)
    if _SIGNATURE_COMMAND not in _commands(image):
        _add_signature(image, path.name)
    _hash_pages(image)
    path.write_bytes(image)


def _commands(image: bytearray) -> dict[int | bytes, int]:
    """Returns the offset of each load command: a segment's by its name, and any other's by its kind."""
    _, count, _ = _COUNTS.unpack_from(image, _COUNTS_AT)
    found, at = dict[int | bytes, int](), _HEADER_BYTES
    for _ in range(count):
        kind, size = _COMMAND.unpack_from(image, at)
        found[_SEGMENT.unpack_from(image, at)[2].rstrip(b"\0") if kind == _SEGMENT_COMMAND else kind] = at
        at += size
    return found


def _rename_dso_handle(image: bytearray) -> None:
    """zig exports `__dso_handle`, which every binary must have for itself, and has no flag to hide it.

    Apple's linker would take the library's for that of a C++ program that uses it, and then fail. A name of the same
    length leaves all offsets in the tables of symbols as they are."""
    *_, tables, _ = _SEGMENT.unpack_from(image, _commands(image)[b"__LINKEDIT"])
    image[tables:] = image[tables:].replace(b"_dso_handle\0", b"_dso_unused\0")


def _add_signature(image: bytearray, file: str) -> None:
    """Appends a signature to the last segment, with room for the hashes."""
    commands, (kind, count, commands_bytes) = _commands(image), _COUNTS.unpack_from(image, _COUNTS_AT)
    at = _HEADER_BYTES + commands_bytes
    if any(image[at : at + _POINTER.size]):
        raise CompilerBug(f"The linker has left no room in {file} for the command of its signature.")

    image += bytes(-len(image) % 16)
    name, pages = file.encode() + b"\0", len(range(0, len(image), _PAGE_BYTES))
    hashes_at = _DIRECTORY.size + len(name)
    directory_bytes = hashes_at + pages * _HASH_BYTES
    signature_bytes = _TABLE.size + directory_bytes
    _COUNTS.pack_into(image, _COUNTS_AT, kind, count + 1, commands_bytes + _POINTER.size)
    _POINTER.pack_into(image, at, _SIGNATURE_COMMAND, _POINTER.size, len(image), signature_bytes)
    *head, _, offset, _ = _SEGMENT.unpack_from(image, commands[b"__LINKEDIT"])
    size = len(image) + signature_bytes - offset
    _SEGMENT.pack_into(image, commands[b"__LINKEDIT"], *head, size + -size % _PAGE_BYTES, offset, size)

    *_, code_offset, code_bytes = _SEGMENT.unpack_from(image, commands[b"__TEXT"])
    directory = _DIRECTORY.pack(
        *(_DIRECTORY_MAGIC, directory_bytes, _VERSION, _AD_HOC_BY_LINKER, hashes_at, _DIRECTORY.size),
        *(0, pages, len(image)),  # It has no hashes but those of the pages, which reach up to the signature.
        *(_HASH_BYTES, _SHA256, 0, _PAGE_BITS),
        *(code_offset, code_bytes, kind == _PROGRAM),
    )
    table = _TABLE.pack(_TABLE_MAGIC, signature_bytes, 1, 0, _TABLE.size)
    image += table + directory + name + bytes(pages * _HASH_BYTES)


def _hash_pages(image: bytearray) -> None:
    """Writes the hash of each page before the signature into its code directory, which says how large a page is."""
    _, _, signature, _ = _POINTER.unpack_from(image, _commands(image)[_SIGNATURE_COMMAND])
    directory = signature + _TABLE.unpack_from(image, signature)[-1]
    _, _, _, _, hashes_at, *_, page_bits, _, _, _ = _DIRECTORY.unpack_from(image, directory)
    signed, page = image[:signature], 1 << page_bits
    hashes = b"".join(hashlib.sha256(signed[start : start + page]).digest() for start in range(0, signature, page))
    image[directory + hashes_at : directory + hashes_at + len(hashes)] = hashes
