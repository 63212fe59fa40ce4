"""Times a bundle on this machine beside onnxruntime, and writes benchmark.json.

    library       |turn|          |turn|          |turn|  ...  kernels    other cases
    onnxruntime          |turn|          |turn|           ...                          other cases

Each side has a fresh process, as it would have in use, and the growth of that process is its memory. A machine's speed
drifts, so the two take turns. How far the library's turns differ from each other is the measurement's noise.
"""

import hashlib
import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from compiler.driver import Compiled
from compiler.errors import InvalidSpec, LimitExceeded
from compiler.frontend.files import external_locations, for_oracles
from compiler.frontend.ports.decoder import make_generator
from compiler.link.levels import levels_of
from compiler.spec import AttachedDevice, Benchmark, Hardware, Spec
from compiler.spec.benchmark import CaseTime, PeerTime
from compiler.target import Target, host_libc, probe_host, usable_cpus
from compiler.verify.cases.case import Inputs
from compiler.verify.model_analysis import facts_of
from compiler.verify.oracle.answers import Tensors
from compiler.verify.running.emulation import why_not_native
from compiler.verify.running.hardware import this_machine
from compiler.verify.running.hosting import Hosted, hosted
from compiler.verify.running.subject import Subject, devices_of
from compiler.verify.timing import sides
from compiler.verify.timing.peer import Peer
from compiler.verify.timing.workloads import Workload, workloads_for

ROUNDS = 7
TURN_SECONDS = 0.15

_MOST_PROFILE_RUNS = 51
_NO_RESOURCES, _NO_DEVICE = 6, 9  # These are statuses of kiln_types.h.

log = logging.getLogger(__name__)


def check_measurable(spec: Spec) -> None:
    """Raises if the spec asks for a measurement that this CPU cannot make. An emulator's times would mean nothing."""
    if spec.measure and not spec.plan_only and (obstacle := why_not_native(spec.host.levels[0])):
        raise _cannot_measure(obstacle)


def measure(out: Path, model: Path, compiled: Compiled, inputs: Inputs) -> Benchmark:
    """Times the bundle in `out`, at the best of its levels that runs here. `model` is the file that was submitted."""
    module, spec = compiled.module, compiled.driver.spec
    assert spec.measure
    threads, levels = spec.measure.threads or usable_cpus(), levels_of(spec.host)
    level = next(each for each in levels if not why_not_native(each.target))
    facts = facts_of(module, compiled.programs[level])
    change = partial(make_generator, spec=spec) if spec.generate else None

    with ExitStack() as stack:
        subject = _loadable(Subject(level, out, level.target), compiled, stack)
        loaded_level = level.name if len(levels) > 1 and subject.folder == out else None
        library = _open(stack, subject.folder, threads, loaded_level, bool(module.signature.state))
        first, memory, others = _accepted(library, workloads_for(module, facts, inputs, subject))
        original = stack.enter_context(for_oracles(model.absolute(), external_locations(model.absolute()), change))
        peer = stack.enter_context(Peer(original, threads, facts.constants, [first, *others]))

        rounds, peer_times = [], []
        for _ in range(ROUNDS):
            rounds.append(library.call("turn", first.steps, TURN_SECONDS))
            peer_times += peer.turn(first, TURN_SECONDS)
        cases = [_case_time(first, [time for times in rounds for time in times], peer_times)]
        peer_time = _peer_time(peer, peer_times)
        profile = library.call("profile", first.steps[0], min(len(rounds[0]), _MOST_PROFILE_RUNS))
        for each in others:
            times = library.call("turn", each.steps, TURN_SECONDS)
            cases.append(_case_time(each, times, peer.turn(each, TURN_SECONDS)))

    hardware = this_machine(
        AttachedDevice(kind=wanted["kind"], index=wanted["index"], name=name, type=type)
        for wanted, name, type in zip(devices_of(out), profile["devices"], profile["device_types"], strict=True)
    )
    benchmark = Benchmark(
        work_sha256=_work_digest(model, first, facts.constants),
        hardware=hardware,
        level=level.name if len(levels) > 1 else None,
        threads=threads,
        latency_ms=cases[0].latency_ms,
        p99_ms=cases[0].p99_ms,
        noise=noise_of([median(times) for times in rounds]),
        peak_memory_bytes=memory,
        cases=cases,
        kernels=profile["kernels"],
        profile_runs=profile["runs"],
        onnxruntime=peer_time,
        notes=list(_notes(hardware, level.target, threads)),
    )
    (out / "benchmark.json").write_text(benchmark.model_dump_json(indent=2) + "\n", encoding="utf-8")
    log.info("Latency: %g ms on %s.", benchmark.latency_ms, benchmark.hardware)
    return benchmark


def noise_of(medians: Sequence[float]) -> float:
    """Returns three median absolute deviations, as a share of the median.

    For normal noise that is two standard deviations, and unlike those it is not moved by one disturbed round.
    """
    middle = median(medians)
    return round(3 * median(abs(each - middle) for each in medians) / middle, 4)


def _cannot_measure(obstacle: str) -> InvalidSpec:
    return InvalidSpec(
        f"measure: only the target's own hardware can time a bundle. {obstacle} Compile on such a machine, or leave "
        "out `measure` and `require.max_latency_ms`."
    )


def _loadable(subject: Subject, compiled: Compiled, stack: ExitStack) -> Subject:
    """Python cannot load a library for another libc. The same C is then built for this one, and for the same CPU."""
    target = subject.target.on_linux(host_libc())
    if target == subject.target:
        return subject
    scratch = Path(stack.enter_context(TemporaryDirectory(prefix="kiln-")))
    return replace(subject, target=target).rebuilt(compiled, compiled.module, compiled.programs[subject.level], scratch)


def _open(stack: ExitStack, *arguments: object) -> Hosted:
    try:
        return stack.enter_context(hosted(sides.__file__, "Library", *arguments))
    except RuntimeError as error:
        if getattr(error, "status", None) == _NO_DEVICE:
            raise _cannot_measure(str(error)) from None
        if getattr(error, "status", None) == _NO_RESOURCES:
            raise LimitExceeded(f"The library is too large to time here. {error}") from None
        raise


def _accepted(library: Hosted, candidates: Sequence[Workload]) -> tuple[Workload, int, list[Workload]]:
    """Runs each workload once, which also warms the library.

    Returns the first workload, the library's peak memory after it, and those of the others that the library takes.
    """
    first, *others = candidates
    if refusal := library.call("refusal", first.steps):
        sizes = ", ".join(f"{name} = {size}" for name, size in first.case.dims.items()) or "its only sizes"
        raise InvalidSpec(
            f"measure: the library refuses the case {first.case.name!r}, at {sizes}. {refusal} Supply a sample of the "
            "typical sizes, or give other typical sizes in `dims`."
        )
    memory = library.call("peak_memory_bytes")
    return first, memory, [each for each in others if not library.call("refusal", each.steps)]


def _work_digest(model: Path, workload: Workload, constants: Tensors) -> str:
    """Returns a digest that is equal for two benchmarks in which onnxruntime did the same work."""
    with model.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256")
    for name, array in sorted({**constants, **workload.case.feeds}.items()):
        digest.update(repr((name, array.shape)).encode() + array.tobytes())
    return digest.hexdigest()


def _notes(hardware: Hardware, target: Target, threads: int) -> Iterator[str]:
    if (libc := target.attrs.libc) != hardware.libc:
        yield f"The bundle is for {libc}. What was timed is the same C, built for this machine's {hardware.libc}."
    if unused := [key for key in probe_host().keys if key not in target.keys]:
        yield f"This CPU also has {' and '.join(unused)}, which onnxruntime may use and the target does not."
    if threads > hardware.cpus:
        yield f"The {threads} threads had to share fewer CPUs: {hardware.cpus}."
    if any(device.type == "cpu" for device in hardware.devices):
        yield "A device was a CPU, so its times say nothing of a GPU's."


def _case_time(workload: Workload, times: Sequence[float], peer_times: Sequence[float]) -> CaseTime:
    return CaseTime(
        name=workload.case.name,
        dims=dict(workload.case.dims),
        runs=len(times),
        latency_ms=_milliseconds(median(times)),
        p99_ms=_p99_ms(times),
        onnxruntime_latency_ms=_milliseconds(median(peer_times)) if peer_times else None,
    )


def _peer_time(peer: Peer, times: Sequence[float]) -> PeerTime:
    if not times:
        return PeerTime(version=peer.version, reason=peer.reason)
    latency, memory = _milliseconds(median(times)), peer.peak_memory_bytes()
    return PeerTime(version=peer.version, latency_ms=latency, p99_ms=_p99_ms(times), peak_memory_bytes=memory)


def _p99_ms(times: Sequence[float]) -> float:
    """By the nearest rank, so that with under a hundred runs it is the slowest."""
    return _milliseconds(sorted(times)[math.ceil(0.99 * len(times)) - 1])


def _milliseconds(seconds: float) -> float:
    return round(seconds * 1e3, 6)
