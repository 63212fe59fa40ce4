"""Prints an explanation as sentences and tables."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest

from app.cli.explain.explanation import Cost, Explanation, Fallback, Measurement, Region
from app.cli.explain.precisions import precision_sentence, precision_table
from app.cli.figures import percent, place, time
from app.cli.measured import benchmark_rows
from app.cli.screen import Row, Table, print_all, print_screen
from app.cli.sizes import hints, size_sentences
from compiler.errors import counted
from compiler.spec import Benchmark, Copy, Placement

_CONTENTS_WIDTH = 36


def print_explanation(
    placement: Placement, explanation: Explanation, benchmark: Benchmark | None, everything: bool
) -> None:
    measured = explanation.measured
    costs = ["FLOPS", "ESTIMATED", "MEASURED"] if measured else ["FLOPS", "ESTIMATED"]
    measures = "the measured time" if measured else "the FLOPs"

    def row(before: Sequence[str], cost: Cost, *after: str) -> Row:
        figures = [percent(cost.share), time(cost.estimate_seconds), time(cost.measured_seconds)][: len(costs)]
        share = (cost.measured_seconds or 0) / measured.seconds if measured and measured.seconds else cost.share
        return Row([*before, *figures, *after], share=share)

    backends = [row([place(it.device, it.backend), str(it.nodes), str(it.regions)], it) for it in explanation.backends]
    regions = [
        row([str(it.id), place(it.device, it.backend)], it, _contents(it, everything), it.example or "")
        for it in explanation.regions
    ]
    kernels = [row([it.name, place(it.device, it.backend), f"{it.launches:g}"], it) for it in explanation.kernels]
    if explanation.fallbacks and not (measured or everything):
        kernels = []  # The screen's room goes to the refusals, which matter more.
    tables = [
        Table(["BACKEND", "NODES", "REGIONS", *costs], backends, measures),
        Table(["REGION", "BACKEND", *costs, "NODES", "EXAMPLE"], regions, measures),
        Table(["KERNEL", "BACKEND", "LAUNCHES", *costs], kernels, measures),
        precision_table(explanation.precisions),
        _copies(placement.copies),
        _fallbacks(explanation.fallbacks),
    ]
    sentences = [*_overview(placement, explanation), *(_benchmark(benchmark) if benchmark else ())]
    (print_all if everything else print_screen)(list(dict.fromkeys(sentences)), tables)


def _overview(placement: Placement, explanation: Explanation) -> Iterator[str]:
    summary = placement.summary
    yield (
        f"Policy {summary.policy}: {counted(summary.placed, 'node')} placed in "
        f"{counted(len(placement.regions), 'region')}, {summary.folded} folded, {summary.removed} removed."
    )
    if len(explanation.backends) == 1 and summary.placed:
        yield "No other backend was asked for."
    if placement.copies:
        yield f"Copies between devices: {len(placement.copies)}, with {placement.inner_copies} inside the model."
    if explanation.precisions:
        yield f"Precision: {precision_sentence(explanation.precisions)}."
    estimate = f"Estimated for one thread at typical sizes: {time(summary.estimate_seconds)}."
    others = ", ".join(f"{name} {time(it)}" for name, it in summary.other_plans_estimate_seconds.items())
    yield f"{estimate} For other plans: {others}." if others else estimate
    if explanation.speed_ups:
        bounds = ", ".join(f"{it.bound:.1f}x with {it.threads}" for it in explanation.speed_ups)
        yield f"More threads can give at most {bounds}. {explanation.speed_ups[-1].kernel} holds that back most."
    yield from size_sentences(placement.dims, placement.open_sizes)
    yield from hints(placement)
    if explanation.measured:
        yield _measurement(explanation.measured)
        for name, kind in zip_longest(explanation.measured.devices, explanation.measured.device_types):
            if kind == "cpu":
                yield "A device was a CPU, so its times say nothing of a GPU's."
            yield f"A device's times are those of {name}."


def _benchmark(benchmark: Benchmark) -> Iterator[str]:
    rows = {heading: text.removesuffix(".") for heading, text in benchmark_rows(benchmark)}
    yield f"Latency: {rows['latency']}. Peak memory: {rows['peak memory']}."
    yield f"That was on {rows['measured on']}. onnxruntime: {rows['onnxruntime']}."
    yield from benchmark.notes


def _measurement(measured: Measurement) -> str:
    mean = f"Measured: {time(measured.seconds)}, the {measured.statistic} of {counted(measured.runs, 'run')}"
    if measured.case is None or measured.threads is None:
        return f"{mean}. The profile does not say on which inputs, or with how many threads."
    threads = counted(measured.threads, "thread") if measured.threads else "a thread for each CPU"
    return f'{mean} with {threads}, on the case "{measured.case}".'


def _contents(region: Region, everything: bool) -> str:
    """Lists the region's operators that have the most work, as many as fit in the column."""
    named, counts = [f"{count} {op}" for op, count in region.ops.items()], list(region.ops.values())
    text = ", ".join(named)
    while len(text) > _CONTENTS_WIDTH and len(named) > 1 and not everything:
        named.pop()
        text = ", ".join([*named, f"{sum(counts[len(named) :])} more"])
    return text


def _copies(copies: Sequence[Copy]) -> Table:
    """Returns the table of copies. Copies inside the model come first, since another plan can avoid them."""
    rows = [
        Row([it.tensor, it.source, it.to, f"{it.bytes:,}", "yes" if it.boundary else "no"])
        for it in sorted(copies, key=lambda it: (it.boundary, -it.bytes))
    ]
    return Table(["COPY OF", "FROM", "TO", "BYTES", "BOUNDARY"], rows)


def _fallbacks(fallbacks: Sequence[Fallback]) -> Table:
    """Returns the table of refusals.

    A node that two backends declined is in two rows, and the rows' shares then do not add up.
    """
    adds_up = len({(it.device, it.by) for it in fallbacks}) == 1
    rows = [
        Row(
            [it.op, str(len(it.names)), percent(it.share), place(it.device, it.by), it.code, it.names[0]],
            [it.reason],
            it.share if adds_up else None,
        )
        for it in fallbacks
    ]
    return Table(["LEFT TO NATIVE", "NODES", "FLOPS", "BY", "CODE", "EXAMPLE"], rows)
