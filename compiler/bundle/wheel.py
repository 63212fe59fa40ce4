"""Packages a bundle as a Python wheel, whose bytes depend only on the bundle, a name and a version.

A wheel holds what `model.py` needs and nothing else. So it has no source, and no `selftest.bin`, which records the
user's samples. Nothing is compressed: weights hardly shrink, zlib's bytes differ between its builds, and the service
can store a wheel as pieces of files that it has already.
"""

import csv
import hashlib
import keyword
import mmap
import re
import stat
import sys
from base64 import urlsafe_b64encode
from collections.abc import Iterator
from dataclasses import dataclass
from io import SEEK_END, BytesIO, StringIO
from pathlib import Path
from typing import IO, Annotated, Any, Self
from zipfile import ZipFile, ZipInfo

from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version
from pydantic import BaseModel, Field, ValidationError

_CHUNK_BYTES = 1 << 20
_PYTHON_FILES = ("__init__.py", "card.py", "model.py")
_NARROW_DTYPES = ("bfloat", "float8", "int4", "uint4")  # model.py takes these from ml_dtypes.

# Python would import its own module in place of such a package, or pip would remove what the wheel itself needs.
_TAKEN_MODULES = {*keyword.kwlist, *sys.stdlib_module_names, "test"}
_TAKEN_DISTRIBUTIONS = {"ml-dtypes", "numpy", "pip", "setuptools", "tensorkiln", "tensorkiln-client"}

# An ELF file names each version of glibc's symbols that it needs, in a table of strings.
_GLIBC_VERSION = re.compile(rb"\0GLIBC_([0-9]+)\.([0-9]+)[.0-9]*(?=\0)")

_Word = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.]{1,64}$")]


class CannotPackage(Exception):
    """The message says why the bundle has no wheel, and what to do."""


class _Requires(BaseModel):
    os: _Word
    os_version: _Word | None = None
    arch: _Word
    cpu_features: list[str]
    libc: str
    glibc: Annotated[str, Field(pattern=r"^[0-9]+\.[0-9]+$")] | None
    libraries: list[str]


class _Port(BaseModel):
    dtype: str


class _Manifest(BaseModel):
    name: str
    requires: _Requires
    library: str | None = None
    links: list[str]
    inputs: list[_Port]
    outputs: list[_Port]
    state: list[dict[str, _Port]] = []
    files: dict[str, Any]

    @property
    def libraries(self) -> list[str]:
        """The manifests of release 0.1.0 do not name the model's own library."""
        return [self.library or f"lib{self.name}.so", *self.links]

    @property
    def needs_ml_dtypes(self) -> bool:
        ports = [*self.inputs, *self.outputs, *(port for pair in self.state for port in pair.values())]
        return any(port.dtype.startswith(_NARROW_DTYPES) for port in ports)


@dataclass(frozen=True)
class Wheel:
    bundle: Path
    package: str
    version: str
    platform: str
    members: list[str]
    """The bundle's files that go into the package."""
    _manifest: _Manifest

    @classmethod
    def of(cls, bundle: Path, name: str | None = None, version: str | None = None) -> Self:
        """Plans the wheel of a bundle whose files match its manifest. Raises `CannotPackage`."""
        text = (bundle / "manifest.json").read_bytes()
        try:
            manifest = _Manifest.model_validate_json(text)
        except ValidationError as error:
            field = ".".join(map(str, error.errors()[0]["loc"]))
            raise CannotPackage(f"The bundle's manifest.json is damaged at {field!r}.") from None
        if manifest.requires.arch == "wasm32":
            raise CannotPackage(
                "A bundle for wasm32 runs in JavaScript, and has no wheel. Its package.json makes the folder a package "
                "for `npm install` and `npm pack`."
            )
        package = _checked_name(manifest.name if name is None else name)
        # pip skips a wheel whose version is installed already, so another bundle must have another version.
        version = f"0+m{hashlib.sha256(text).hexdigest()[:12]}" if version is None else _checked_version(version)
        members = _members(bundle, manifest)
        return cls(bundle, package, version, _platform(bundle, manifest), members, manifest)

    @property
    def file_name(self) -> str:
        return f"{self._stem}-py3-none-{self.platform}.whl"

    @property
    def system_libraries(self) -> list[str]:
        """What the machine must have beside its C library, which pip does not install."""
        return self._manifest.requires.libraries

    def write(self, file: IO[bytes]) -> dict[str, range]:
        """Writes the wheel into an empty, seekable file, and returns where in it each of the `members` lies."""
        spans, record, info = {}, StringIO(), f"{self._stem}.dist-info"
        rows = csv.writer(record, lineterminator="\n")
        with ZipFile(file, "w") as archive:

            def add(path: str, source: IO[bytes]) -> range:
                size, digest = source.seek(0, SEEK_END), hashlib.sha256()
                source.seek(0)
                with archive.open(_entry(path, size), "w") as target:
                    start = file.tell()
                    while chunk := source.read(_CHUNK_BYTES):
                        digest.update(chunk)
                        target.write(chunk)
                rows.writerow([path, f"sha256={urlsafe_b64encode(digest.digest()).decode().rstrip('=')}", size])
                return range(start, start + size)

            for name in self.members:
                with (self.bundle / name).open("rb") as source:
                    spans[name] = add(f"{self.package}/{name}", source)
            add(f"{self.package}/py.typed", BytesIO())
            add(f"{info}/METADATA", BytesIO("\n".join(self._metadata()).encode()))
            add(f"{info}/WHEEL", BytesIO(_WHEEL.format(platform=self.platform).encode()))
            rows.writerow([f"{info}/RECORD", "", ""])
            archive.writestr(_entry(f"{info}/RECORD", 0), record.getvalue())
        return spans

    @property
    def _stem(self) -> str:
        return f"{_distribution(self.package).replace('-', '_')}-{self.version}"

    def _metadata(self) -> Iterator[str]:
        yield "Metadata-Version: 2.1"
        yield f"Name: {_distribution(self.package)}"
        yield f"Version: {self.version}"
        yield "Summary: A model compiled by Tensorkiln"
        yield "Requires-Python: >=3.10"
        yield "Requires-Dist: numpy"
        if self._manifest.needs_ml_dtypes:
            yield "Requires-Dist: ml-dtypes>=0.5"
        yield from (f"Requires-External: {name}" for name in self.system_libraries if name.isprintable())
        yield "Description-Content-Type: text/markdown"
        yield _DESCRIPTION.format(package=self.package)


_WHEEL = """\
Wheel-Version: 1.0
Generator: tensorkiln
Root-Is-Purelib: false
Tag: py3-none-{platform}
"""

_DESCRIPTION = """
`Model` has the calls of onnxruntime's `InferenceSession`. `manifest.json` in the package describes the inputs and the
outputs, and lists the features that the CPU must have.

```python
from {package} import Model

model = Model()
print(model.get_inputs())
```
"""


def _distribution(package: str) -> str:
    return canonicalize_name(package.rstrip("_"))


def _checked_name(name: str) -> str:
    advice = "Give the wheel another with `kiln package --name`, or change the spec's `name`."
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,63}", name):
        raise CannotPackage(f"The name {name!r} must be a letter and up to 63 more letters, digits or '_'. {advice}")
    if name in _TAKEN_MODULES:
        raise CannotPackage(f"The name {name!r} is a keyword or a standard module of Python. {advice}")
    if _distribution(name) in _TAKEN_DISTRIBUTIONS:
        raise CannotPackage(f"A wheel with the name {name!r} would replace the package {_distribution(name)}. {advice}")
    return name


def _checked_version(version: str) -> str:
    try:
        return str(Version(version))
    except InvalidVersion:
        raise CannotPackage(f"{version!r} is not a version of a Python package, as 1.4.0 or 2.0rc1 is.") from None


def _members(bundle: Path, manifest: _Manifest) -> list[str]:
    """Only listed files are taken, so nothing that a user has put into the folder gets into the wheel."""
    listed = (name for name in manifest.files if name in _PYTHON_FILES or name.startswith("lib/"))
    members = sorted({*listed, *manifest.libraries, "model.py", "weights.bin"})
    for name in members:
        is_inside = {"", ".", ".."}.isdisjoint(name.split("/")) and "\\" not in name and name.isprintable()
        if not (is_inside and name in manifest.files and (bundle / name).is_file()):
            raise CannotPackage(f"The wheel needs {name!r}, which is not among the files that the manifest lists.")
    return [*members, "manifest.json"]


def _platform(bundle: Path, manifest: _Manifest) -> str:
    """Returns the wheel's platform tag. No tag can state the features that a CPU needs, so loading checks those."""
    needs = manifest.requires
    match needs.os, needs.libc:
        case "linux", "glibc" if needs.glibc:
            # The runtime is built for one glibc, but a backend's library may have been built for a later one.
            found = [version for name in manifest.libraries for version in _glibc_versions(bundle / name)]
            major, minor = max([tuple(map(int, needs.glibc.split("."))), *found])
            return f"manylinux_{major}_{minor}_{needs.arch}"
        case "linux", "musl":
            return f"musllinux_1_2_{needs.arch}"
        case "macos", _ if needs.os_version:
            return f"macosx_{needs.os_version.replace('.', '_')}_{needs.arch.replace('aarch64', 'arm64')}"
        case "windows", _ if needs.arch == "x86_64":
            return "win_amd64"
    raise CannotPackage(f"This release knows no platform tag for {needs.os} on {needs.arch}. Upgrade Tensorkiln.")


def _glibc_versions(library: Path) -> list[tuple[int, ...]]:
    with library.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return [(int(major), int(minor)) for major, minor in _GLIBC_VERSION.findall(content)]


def _entry(path: str, size: int) -> ZipInfo:
    """Returns an entry that is dated 1980 and is the same on every system. Its size decides whether it needs ZIP64."""
    entry = ZipInfo(path)
    entry.file_size, entry.create_system, entry.external_attr = size, 3, (stat.S_IFREG | 0o644) << 16
    return entry
