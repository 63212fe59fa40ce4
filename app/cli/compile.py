"""`kiln compile`."""

import json
import logging
import signal
import sys
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from app.cli.destination import Delivery, delivering
from app.cli.explain.explanation import backends_of
from app.cli.explain.precisions import precision_sentence, precisions_of
from app.cli.figures import percent, place
from app.cli.measured import benchmark_rows
from app.cli.outcome import model_label, recording_outcome
from app.cli.output import AsJson, OnProgress, note, print_json, print_table, reporting_errors, showing_progress
from app.cli.remote import compile_remotely
from app.cli.secrets import shed_secrets
from app.cli.sizes import hints, memory_row, size_rows
from app.cli.systems import require_linux
from app.schemas import MAX_LABELS
from app.specs import merge_spec
from compiler.errors import CompilerBug, InvalidSpec
from compiler.spec import Benchmark, Placement, Spec, Tuning, parse_spec, read_json
from compiler.target import PRESETS, host_system, probe_host
from workers.archive import ACCURACY, BENCHMARK, MANIFEST, PLACEMENT, TUNING, VERIFICATION
from workers.errors import InvalidRequest, as_kiln_error

log = logging.getLogger(__name__)


def compile(
    context: typer.Context,
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="The ONNX file, with any external data beside it.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder that gets the bundle.")] = Path("bundle"),
    target: Annotated[
        str | None,
        typer.Option(help="A preset, `host`, or JSON. [default: host; required with --server on Linux]"),
    ] = None,
    dim: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=SIZE", help="Fix, limit or tune a size: 8, 1..8, 1.., ..8, @4 or 1..8@4."),
    ] = None,
    shape: Annotated[
        list[str] | None, typer.Option(metavar="INPUT=SIZE,...", help="Give an input's whole shape, as in x=..,3,224.")
    ] = None,
    spec: Annotated[Path | None, typer.Option(metavar="FILE", help="A compile spec. Flags override it.")] = None,
    generate: Annotated[bool, typer.Option("--generate", help="Build a decoder for `kiln generate`.")] = False,
    tune: Annotated[float | None, typer.Option(metavar="SECONDS", help="Time schedules, and keep the fastest.")] = None,
    tuning: Annotated[Path | None, typer.Option(metavar="FILE", help="Take the choices of a tuning.json.")] = None,
    precision: Annotated[str | None, typer.Option(metavar="P", help="Such as int8 or int4, which quantise.")] = None,
    samples: Annotated[Path | None, typer.Option(metavar="FILE", help="An .npz to verify and calibrate on.")] = None,
    measure: Annotated[bool, typer.Option("--measure", help="Time the bundle, and write benchmark.json.")] = False,
    server: Annotated[str | None, typer.Option(metavar="URL", help="Compile on this service instead of here.")] = None,
    label: Annotated[list[str] | None, typer.Option(metavar="KEY=VALUE", help="Label the job on the service.")] = None,
    as_json: AsJson = False,
    verbose: Annotated[bool, typer.Option("--verbose", help="Print the compiler's log on stderr.")] = False,
) -> None:
    """Compile a model into a bundle."""
    if server is None:
        with reporting_errors(as_json):
            require_linux("Compiling", "Give --server the URL of a service, which builds for this machine too.")
        shed_secrets(context)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # A cancelled pipeline cleans up as Ctrl-C does.
    logging.basicConfig(format="%(message)s")
    for name in ("app", "compiler"):
        logging.getLogger(name).setLevel(logging.INFO if verbose else logging.WARNING)

    with reporting_errors(as_json):
        _check_model(model)
        _check_readable("samples file", samples)
        labels = _labels(label or (), server, model)
        fields = _with_tuning(_read_object("spec", spec), tune, tuning)
        fields |= {} if precision is None else {"precision": precision}
        switches = {"generate": generate, "measure": measure}
        resolved = _resolve_spec(fields, target, dim or (), shape or (), switches, is_remote=server is not None)
        with (
            delivering(out) as delivery,
            recording_outcome(delivery.folder, model, resolved),
            showing_progress() as progress,
        ):
            folder = delivery.folder
            if server is None:
                job = None
                _compile_here(model, resolved, folder, samples, progress)
            else:
                job = compile_remotely(server, model, resolved, folder, samples, labels, progress)
            reports = {name: _read_report(folder / name) for name in (MANIFEST, PLACEMENT, VERIFICATION, BENCHMARK)}
            reports |= {name: found for name in (ACCURACY, TUNING) if (found := _read_report(folder / name))}

    if as_json:
        origin = {
            "out": str(out),
            "reports": str(delivery.reports),
            "job": job and job.id,
            "cached": job and job.cached,
        }
        print_json(origin | {Path(name).stem: report for name, report in reports.items()})
    else:
        rows = [("job", f"{job.id} (cached)" if job.cached else job.id)] if job else []
        print_table(rows + _summary(delivery, reports))


def _labels(given: Sequence[str], server: str | None, model: Path) -> dict[str, str]:
    """Parses the --label flags. The model's file name is added, unless the flags set that label or leave no room."""
    if given and server is None:
        raise InvalidRequest("--label has a meaning only with --server.")
    if bare := [text for text in given if "=" not in text]:
        raise InvalidRequest(f"--label {bare[0]!r} is not KEY=VALUE, as in team=search.")
    labels = dict(text.split("=", 1) for text in given)
    return model_label(model) | labels if len(labels) < MAX_LABELS else labels


def _check_model(path: Path) -> None:
    """Refuses what is not a readable file. A model in another format gets the command that exports it."""
    from compiler.frontend.other_formats import hub_advice, refuse_other_format

    if advice := hub_advice(path):
        raise InvalidRequest(f"There is no file {str(path)!r}. {advice}")
    with suppress(OSError):  # The next check reports it.
        refuse_other_format(path)
    _check_readable("model", path)


def _check_readable(what: str, path: Path | None) -> None:
    try:
        if path is not None:
            path.open("rb").close()
    except OSError as error:
        raise InvalidRequest(f"The {what} {str(path)!r} cannot be read: {error.strerror}.") from None


def _read_object(what: str, file: Path | None) -> dict[str, Any]:
    """Returns the JSON object in the file that the flag `--what` names."""
    try:
        return read_json(file.read_bytes(), what) if file else {}
    except OSError as error:
        hint = f" --{what} takes a file's name, with no `@`, and not JSON." if str(file).startswith(("{", "@")) else ""
        raise InvalidRequest(f"The {what} {str(file)!r} cannot be read: {error.strerror}.{hint}") from None


def _with_tuning(fields: dict[str, Any], seconds: float | None, file: Path | None) -> dict[str, Any]:
    if seconds is not None:
        given = fields.get("tune")
        fields = fields | {"tune": (given if isinstance(given, dict) else {}) | {"seconds": seconds}}
    return fields | {"tuning": _read_object("tuning", file)} if file else fields


def _resolve_spec(
    given_fields: dict[str, Any],
    target: str | None,
    dims: Sequence[str],
    shapes: Sequence[str],
    switches: Mapping[str, bool],
    *,
    is_remote: bool,
) -> Spec:
    """Lays the flags over the spec's fields, and replaces the target `host` by this machine's."""
    fields = merge_spec(given_fields, target=target, dims=dims, shapes=shapes)
    fields |= {name: True for name, is_on in switches.items() if is_on and not fields.get(name)}
    given = fields.get("target") if "target" in fields else _default_target(is_remote)
    if given is None:
        raise InvalidSpec("Name the machine that will run the model, as in `--target x86-64-v3` or `--target host`.")
    if isinstance(given, str) and given.strip().lower() == "host":
        fields["target"] = probe_host().describe()
    return parse_spec(fields)


def _default_target(is_remote: bool) -> str | None:
    """A Linux machine that submits a job is often a pipeline's runner, whose CPU says nothing of the model's."""
    if is_remote and host_system() == "linux":
        return None
    if is_remote:
        host = probe_host()
        note(f"The target is this machine, {next(name for name, preset in PRESETS.items() if preset == host)}.")
    return "host"


def _compile_here(model: Path, spec: Spec, folder: Path, samples: Path | None, progress: OnProgress) -> None:
    from compiler.pipeline import compile_model

    try:
        with redirect_stdout(sys.stderr):  # A plug-in may print.
            compile_model(model.absolute(), spec, folder, samples=samples, progress=progress)
    except Exception as raised:
        error = as_kiln_error(raised)
        if isinstance(error, CompilerBug) and not log.isEnabledFor(logging.INFO):
            log.warning("This is a fault in Tensorkiln. Run again with --verbose for its traceback.")
        elif isinstance(error, CompilerBug):
            log.exception("This is a fault in Tensorkiln.")
        raise error from None


def _read_report(path: Path) -> Any:
    """Returns the parsed file, or None if it is absent. A plan has no manifest and no verification."""
    return json.loads(path.read_bytes()) if path.exists() else None


def _tuning_rows(tuning: Tuning) -> list[tuple[str, str]]:
    summary = f"{len(tuning.choices)} choices taken"
    if search := tuning.search:
        summary += f", of {search.options} options timed in {search.seconds:.0f} s; {search.speedup:.2f} times as fast"
    notes = [f"Ignored as stale: {each.reason}" for each in tuning.stale[:5]]
    notes += [f"{len(tuning.stale) - 5} more are listed in {TUNING}."] if tuning.stale[5:] else []
    if search and not search.options and search.untried:
        notes.append("The budget allowed no trial. Give it at least five times as long as a compile takes.")
    return [("tuning", summary), *(("", note) for note in notes)]


def _summary(delivery: Delivery, reports: dict[str, Any]) -> list[tuple[str, str]]:
    """Returns the rows of the table that is printed after a compile."""
    manifest, placement, verification = reports[MANIFEST], reports[PLACEMENT], reports[VERIFICATION]
    rows = [("bundle", str(delivery.out)) if manifest else ("plan", str(delivery.reports / PLACEMENT))]
    if delivery.kept_bundle:
        rows.append(("", delivery.kept_bundle))
    for side in ("input", "output"):
        for port in (manifest or placement)[f"{side}s"]:
            rows.append((side, f"{port['name']}: {port['dtype']}[{', '.join(map(str, port['shape']))}]"))
    if manifest and (state := manifest.get("state")):
        rows.append(("state", f"{len(state)} kept by the library, from {state[0]['input']['name']} on"))
    parsed = Placement.model_validate(placement)
    rows += size_rows(parsed.dims, parsed.open_sizes)
    if manifest:
        rows.append(memory_row(manifest["memory"]))
    rows.append(("nodes", "{placed} placed, {folded} folded, {removed} removed".format_map(placement["summary"])))
    if len(backends := backends_of(parsed)) > 1:
        rows.append(("FLOPs", ", ".join(f"{percent(it.share)} on {place(it.device, it.backend)}" for it in backends)))
    if precisions := precisions_of(parsed):
        rows.append(("precision", precision_sentence(precisions)))
    if copies := placement["copies"]:
        rows.append(("copies", f"{len(copies)}, with {sum(not it['boundary'] for it in copies)} inside the model"))
    if TUNING in reports:
        rows += _tuning_rows(Tuning.model_validate(reports[TUNING]))
    if verification and verification["status"] == "passed":
        worst = max(output.get("max_scaled_error", 0) for output in verification["outputs"])
        oracle = "{name} {version}".format_map(verification["oracle"])
        how = " under emulation," if verification["how"] == "emulated" else ""
        rows.append(("verification", f"passed{how} against {oracle}; worst error {worst:.1e} of the largest value"))
        rows += [("", "The device {name} was {ran_on}.".format_map(each)) for each in verification.get("devices", ())]
    elif verification:
        rows.append(("verification", f"not run. {verification['reason']}"))
    if verification:
        rows += [("", line) for line in verification.get("summary", ())]
    if ACCURACY in reports:
        rows += [("" if n else "accuracy", line) for n, line in enumerate(reports[ACCURACY]["summary"])]
    if reports[BENCHMARK]:
        rows += benchmark_rows(Benchmark.model_validate(reports[BENCHMARK]))
    return rows + [("hint", hint) for hint in hints(parsed)]
