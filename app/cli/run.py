"""`kiln run`."""

import time
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
import typer

from app.cli.bundles import Manifest, Threads, checked_manifest, load_here
from app.cli.folders import Folder
from app.cli.output import AsJson, print_json, print_table, reporting_errors, saving
from app.cli.secrets import shed_secrets
from app.cli.sizes import dim_flag, memory_row, size_rows
from compiler.errors import BackendFailed, InvalidSamples, LibraryStatus, LimitExceeded
from compiler.ir.dtypes import Array, DType
from compiler.ir.sizes import Dim, OpenDim
from compiler.ir.types import Labels, Port, Signature, TensorType
from compiler.limits import OPEN
from compiler.spec import TensorReport, duration
from tensorkiln_client.bundle import staging_in
from workers.errors import InvalidRequest

if TYPE_CHECKING:
    from compiler.runtime import Model
    from compiler.verify.cases.case import Case

_TIMING_SECONDS = 1
_STATISTICS: Sequence[Callable[[Sequence[float]], float]] = median, min, max


@dataclass(frozen=True)
class _Result:
    case: str
    outputs: Mapping[str, Array]
    seconds: Sequence[float]

    def report(self) -> dict[str, Any]:
        return {
            "name": self.case,
            "outputs": [{"name": name, "dtype": _type_of(it), "shape": it.shape} for name, it in self.outputs.items()],
            "runs": len(self.seconds),
            **{f"{statistic.__name__}_seconds": statistic(self.seconds) for statistic in _STATISTICS},
        }

    def rows(self, named: bool) -> Iterator[tuple[str, str]]:
        if named:
            yield "case", self.case
        for name, array in self.outputs.items():
            yield "output", f"{name}: {_type_of(array)}{list(array.shape)}"
        typical, least, most = (duration(statistic(self.seconds)) for statistic in _STATISTICS)
        yield "latency", f"{typical} (median of {len(self.seconds)}; {least} to {most})"


def run(
    context: typer.Context,
    folder: Folder,
    inputs: Annotated[
        Path | None, typer.Option(metavar="FILE", help="An .npz with keys INPUT, or N/INPUT for several cases.")
    ] = None,
    save: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the outputs to this .npz.")] = None,
    runs: Annotated[int | None, typer.Option(min=1, metavar="N", help="Timed runs. [default: a second's]")] = None,
    threads: Threads = None,
    as_json: AsJson = False,
) -> None:
    """Run a bundle on this machine, and time it."""
    shed_secrets(context)
    with reporting_errors(as_json):
        manifest = checked_manifest(folder)
        with load_here(folder, manifest, threads) as model:
            cases = _read_cases(inputs, manifest)
            if save and inputs and save.exists() and save.samefile(inputs):
                raise InvalidRequest(f"--save would overwrite the inputs in {str(inputs)!r}.")
            results = [_measure(model, manifest, case, runs) for case in cases]
        if save:
            _save(save, results)

    if as_json:
        print_json({"threads": threads, "saved": save and str(save), "cases": [it.report() for it in results]})
        return
    rows = [row for it in results for row in it.rows(named=len(results) > 1)]
    if manifest.memory.get("follows_the_run"):
        rows += _open_library_rows(manifest, cases[0])
    print_table([*rows, ("saved", str(save))] if save else rows)


def _open_library_rows(manifest: Manifest, case: "Case") -> Iterator[tuple[str, str]]:
    """Shows the sizes that the library serves, and the flags that would tune it for those of the `case` instead."""
    yield from size_rows(manifest.dims, None)
    yield memory_row(manifest.memory)
    flags = [
        dim_flag(name, dim.model_copy(update={"typical": case.dims[name]}))
        for name, dim in manifest.dims.items()
        if case.dims.get(name, dim.typical) != dim.typical
    ]
    if flags:
        yield "hint", f"To have the schedules chosen for the sizes of {case.name}, compile with {' '.join(flags)}"


def _read_cases(file: Path | None, manifest: Manifest) -> list["Case"]:
    from compiler.verify.cases.case import Case
    from compiler.verify.cases.samples import holds_any, read_samples

    signature = _signature(manifest, manifest.inputs)
    if file is None and signature.inputs:
        wanted = "; ".join(f"{port.name!r}, {port.type}" for port in signature.inputs)
        raise InvalidRequest(f"Give --inputs an .npz, as numpy.savez writes it, with these arrays: {wanted}.")
    try:
        # The samples that verified the bundle hold its state too.
        if file and holds_any(file, [pair["input"].name for pair in manifest.state]):
            signature = _signature(manifest, manifest.with_state("input"))
        return read_samples(file, signature) if file else [Case("sample 0", {}, {})]
    except InvalidSamples as error:
        raise InvalidRequest(f"{str(file)!r} does not serve as the inputs. {error.detail}") from None


def _dim(name: str, low: int, high: int | None) -> Dim:
    return OpenDim(name, low, OPEN - 1, low) if high is None else Dim(name, low, high, high)


def _signature(manifest: Manifest, inputs: Sequence[TensorReport]) -> Signature:
    """Returns the signature of these inputs of the bundle, for reading samples.

    An extent that is a formula becomes a dimension of its own. The library checks later that its value fits the
    formula.
    """
    dims = {name: _dim(name, it.min, it.max) for name, it in manifest.dims.items()}
    ports = []
    for port in inputs:
        shape = tuple(
            extent if isinstance(extent, int) else dims.setdefault(extent, _dim(extent, 0, most))
            for extent, most in zip(port.shape, port.max_shape)
        )
        ports.append(Port(port.name, TensorType(DType(port.dtype), shape)))
    given = {extent for port in ports for extent in port.type.shape}
    return Signature(tuple(ports), (), tuple(dims[name] for name in manifest.dims if dims[name] in given))


def _measure(model: "Model", manifest: Manifest, case: "Case", runs: int | None) -> _Result:
    """Runs the case `runs` times, or else for a second. An untimed run comes first, and gives the outputs.

    With state, each run begins a new sequence, unless the case holds the state. The new state is then an output too."""
    times: list[float] = []
    ports = manifest.with_state("output")
    try:
        if manifest.state:
            model.reset()
        outputs = {port.name: _as_array(y, port) for port, y in zip(ports, model.run(None, case.feeds))}
        deadline = time.perf_counter() + _TIMING_SECONDS
        while not times or (len(times) < runs if runs else time.perf_counter() < deadline):
            if manifest.state:
                model.reset()
            start = time.perf_counter()
            model.run(None, case.feeds)
            times.append(time.perf_counter() - start)
    except ValueError as error:
        raise InvalidRequest(f"The model does not take {case.name}. {error}") from None
    except (MemoryError, RuntimeError) as error:
        is_too_large = isinstance(error, MemoryError) or getattr(error, "status", None) == LibraryStatus.NO_RESOURCES
        raise (LimitExceeded if is_too_large else BackendFailed)(str(error)) from None
    return _Result(case.name, outputs, times)


def _as_array(output: Any, port: TensorReport) -> Array:
    """Returns an output in a form that an .npz holds without pickling. Maps become a column for each label."""
    from compiler.verify.oracle.labels import as_tensor

    if port.kind == "maps" and port.labels:
        return as_tensor(output, Labels("maps", tuple(port.labels)))
    return np.asarray(output, str if port.kind == "strings" else None)


def _type_of(array: Array) -> str:
    return "string" if array.dtype.kind == "U" else array.dtype.name


def _save(path: Path, results: Sequence[_Result]) -> None:
    """Writes the outputs as an .npz.

    `numpy.savez` is not used, because it would take an output named `file` for its own parameter, and would add a
    suffix to the path.
    """
    arrays = {
        f"{result.case.removeprefix('sample ')}/{name}" if len(results) > 1 else name: array
        for result in results
        for name, array in result.outputs.items()
    }
    with saving("The outputs", path), staging_in(path.parent) as temporary:
        with zipfile.ZipFile(staged := temporary / "outputs.npz", "w") as archive:
            for key, array in arrays.items():
                with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                    is_foreign = array.dtype.isbuiltin == 2  # An .npz cannot name the types of ml_dtypes.
                    np.save(member, array.astype(np.float32) if is_foreign else array)
        staged.replace(path)
