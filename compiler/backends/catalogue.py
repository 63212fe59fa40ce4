"""Lists the backends, kinds of device and intrinsics of this installation, with the reason if one is unusable."""

from importlib.metadata import EntryPoint

from compiler import __version__
from compiler.backends import BACKENDS, DEVICES, find, library_of
from compiler.backends.installed import BACKENDS_GROUP, INTRINSICS_GROUP, declared, load_intrinsics
from compiler.errors import BackendFailed
from compiler.placement import LibraryBackend, Unavailable
from compiler.spec import BackendReport, DeviceReport, Extensions, IntrinsicsReport
from compiler.target import DEVICE_KINDS, PRESETS

Fields = dict[str, object]


def catalogue() -> Extensions:
    own: Fields = {"package": "tensorkiln", "version": __version__}
    ours = [own | {"name": name} | _backend(name) for name in sorted(BACKENDS)]
    devices = [own | {"name": kind} | _device(kind) for kind in sorted(DEVICES)]
    theirs = [_package_fields(entry) | _installed_backend(entry.name) for entry in declared(BACKENDS_GROUP)]
    intrinsics = [_package_fields(entry) | _intrinsics(entry) for entry in declared(INTRINSICS_GROUP)]
    return Extensions(
        backends=list(map(BackendReport.model_validate, [*ours, *theirs])),
        devices=list(map(DeviceReport.model_validate, devices)),
        intrinsics=list(map(IntrinsicsReport.model_validate, intrinsics)),
    )


def _package_fields(entry: EntryPoint) -> Fields:
    assert entry.dist
    return {"name": entry.name, "package": entry.dist.name, "version": entry.dist.version}


def _installed_backend(name: str) -> Fields:
    if name in BACKENDS:
        return {"error": f"Tensorkiln has its own backend {name!r}, so this one is never loaded."}
    return _backend(name)


def _backend(name: str) -> Fields:
    try:
        backend = find(name)
    except Unavailable as error:
        return {"error": str(error)}
    errors = {}
    for preset, target in PRESETS.items():
        try:
            if isinstance(backend, LibraryBackend):
                library_of(backend, target)
        except (Unavailable, BackendFailed) as error:
            errors[preset] = str(error)
    targets = [preset for preset in PRESETS if preset not in errors]
    state: Fields = {"available": True} if targets else {"error": next(iter(errors.values()))}
    return {"ops": backend.ops, "patterns": sorted(backend.patterns), "targets": targets, **state}


def _device(kind: str) -> Fields:
    schema = {"attrs": DEVICE_KINDS[kind].model_json_schema()}
    try:
        DEVICES[kind].require_installed()
    except Unavailable as error:
        return {**schema, "error": str(error)}
    return {**schema, "available": True}


def _intrinsics(entry: EntryPoint) -> Fields:
    try:
        return {"intrinsics": load_intrinsics(entry), "available": True}
    except Unavailable as error:
        return {"error": str(error)}
