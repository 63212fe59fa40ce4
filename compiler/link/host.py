"""The host's part of a run as C: it launches kernels, learns sizes, branches and repeats."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext

from compiler.codegen.expressions import ExpressionPrinter
from compiler.codegen.helpers import Uses, type_name
from compiler.codegen.kernel import task_count
from compiler.codegen.text import Lines, c_comment, c_string
from compiler.ir.expr import HOST, Buffer, Expr
from compiler.ir.loops import LoopFunction
from compiler.ir.sizes import Dim, Size, bounds, total, variables
from compiler.ir.steps import Branch, Foreign, Launch, ReadSize, Repeat, Require, Step, Steps, Transfer, launches, reads
from compiler.ir.types import Signature
from compiler.link.queues import DeviceQueue, LaunchBatch, in_batches

_STEPS_PER_FUNCTION = 64  # C compilers take more than linear time in the length of a function.
_PARAMETERS = "(kiln_frame *frame, kiln_size *sizes)"

Address = Callable[[Buffer], str]


def print_host(
    steps: Steps,
    signature: Signature,
    slots: Mapping[Dim, int],
    address: Address,
    arena_bytes: int,
    scratch_bytes: int,
    queues: Mapping[str, DeviceQueue],
    waits: Mapping[Step, Sequence[str]],
    symbol: str,
) -> tuple[str, Uses]:
    """Defines the `kiln_program`. `address` gives the C for the first byte of a buffer of the host's, and `waits`
    the devices that must be done before a step."""
    printer = _HostPrinter(steps, slots, address, queues, waits)
    lines = printer.lines
    parts = printer.parts("part", list(in_batches(steps, queues)))
    with lines.block("static void run(kiln_frame *frame)"):
        for part in parts:
            lines.add(f"if (!frame->fault) {part}(frame, frame->sizes);")
    lines.add()
    printer.shapes(signature)
    lines.add()
    lines.add(f'_Static_assert({max(arena_bytes, scratch_bytes)} <= PTRDIFF_MAX, "the model needs wider pointers");')
    lines.add()
    _print_program(printer, symbol, signature, len(slots), arena_bytes, scratch_bytes)
    if queues:
        lines.add()
        _print_devices(printer, len(queues))
    return f"{printer.functions}{lines}", printer.uses


def _print_program(
    printer: "_HostPrinter", symbol: str, signature: Signature, size_count: int, arena_bytes: int, scratch_bytes: int
) -> None:
    lines = printer.lines
    with lines.block(f"const kiln_program {symbol} =", "};"):
        lines.add(f".input_count = {len(signature.inputs)},")
        lines.add(f".output_count = {len(signature.outputs)},")
        lines.add(f".dim_count = {len(signature.dims)},")
        lines.add(f".size_count = {size_count},")
        with lines.block(".ports = (const kiln_port[])", "},"):
            for port in signature.inputs + signature.outputs:
                lines.add(f"{{{c_string(port.name)}, {port.type.dtype.code}, {port.type.rank}}},")
        if signature.dims:
            with lines.block(".dims = (const kiln_dim[])", "},"):
                for dim in signature.dims:
                    shapes = [port.type.shape for port in signature.inputs]
                    position, axis = next((n, shape.index(dim)) for n, shape in enumerate(shapes) if dim in shape)
                    lines.add(f"{{{c_string(dim.name)}, {dim.low}, {dim.high}, {position}, {axis}}},")
        lines.add(f".slot_count = {len(printer.keepers)},")
        lines.add(f".timer_count = {len(printer.timers)},")
        if printer.timers:
            with lines.block(".timers = (const kiln_timer[])", "},"):
                for name, region in printer.timers:
                    lines.add(f"{{{c_string(name)}, {region}}},")
        lines.add(f".arena_bytes = {arena_bytes},")
        lines.add(f".scratch_bytes = {scratch_bytes},")
        lines.add(".shapes = shapes,")
        lines.add(".run = run,")


def _print_devices(printer: "_HostPrinter", device_count: int) -> None:
    lines = printer.lines
    with lines.block("const kiln_device_program kiln_compiled_devices =", "};"):
        lines.add(f".device_count = {device_count},")
        lines.add(".devices = kiln_compiled_device_table,")
        lines.add(f".check_count = {len(printer.checks)},")
        if printer.checks:
            with lines.block(".checks = (const kiln_check[])", "},"):
                for fault, nodes in printer.checks:
                    lines.add(f"{{{c_string(fault)}, {c_string(nodes)}}},")
        lines.add(f".batch_count = {len(printer.batches)},")
        if printer.batches:
            with lines.block(".batches = (const kiln_batch[])", "},"):
                for number, batch in enumerate(printer.batches):
                    lines.add(f"{{{batch.queue.number}, {len(batch.dims)}, batch{number}}},")


class _HostPrinter(ExpressionPrinter):
    """`keepers` numbers the backends and then their launches, which have a slot each. `timers` numbers each kernel
    within each region. `checks` has the message and the nodes for each value of a device's fault word, from 1."""

    def __init__(
        self,
        steps: Steps,
        slots: Mapping[Dim, int],
        address: Address,
        queues: Mapping[str, DeviceQueue],
        waits: Mapping[Step, Sequence[str]],
    ) -> None:
        super().__init__()
        foreign = {step: step.kernel.backend for step in launches(steps) if isinstance(step.kernel, Foreign)}
        self.keepers = {keeper: n for n, keeper in enumerate([*dict.fromkeys(foreign.values()), *foreign])}
        self.timers: dict[tuple[str, int], int] = {}
        self.checks: list[tuple[str, str]] = []
        self.batches: list[LaunchBatch] = []
        self.functions = Lines()
        self._slots, self._address, self._queues, self._waits = slots, address, queues, waits
        self._kernel_numbers = {kernel: n for queue in queues.values() for n, kernel in enumerate(queue.kernels)}
        self.names.update({dim: f"sizes[{slot}]" for dim, slot in slots.items()})

    def shapes(self, signature: Signature) -> None:
        def extent(size: Size, bound: int) -> str:
            return (
                self.size(size) if variables(size) <= set(signature.dims) else f"learnt ? {self.size(size)} : {bound}"
            )

        with self.lines.block("static void shapes(const kiln_size *sizes, int learnt, int64_t *dimensions)"):
            for port in signature.inputs + signature.outputs:
                for size, bound in zip(port.type.shape, port.type.max_shape):
                    self.lines.add(f"*dimensions++ = {extent(size, bound)};")

    def parts(self, stem: str, steps: Sequence[Step | LaunchBatch]) -> list[str]:
        """Prints functions that do the steps if they are called in order, and returns their names."""
        names = []
        for part, start in enumerate(range(0, len(steps), _STEPS_PER_FUNCTION)):
            names.append(name := f"{stem}{part}")
            with self.lines.block(f"__attribute__((noinline)) static void {name}{_PARAMETERS}"):
                self._block(steps[start : start + _STEPS_PER_FUNCTION], may_replay=True)
            self.lines.add()
        return names

    def _block(self, steps: Iterable[Step | LaunchBatch], may_replay: bool) -> None:
        with self.scope():
            for step in steps:
                if isinstance(step, LaunchBatch):
                    self._batch(step)
                else:
                    self._step(step, may_replay)

    def _batch(self, batch: LaunchBatch) -> None:
        number, outer = len(self.batches), self.lines
        self.batches.append(batch)
        outer.add(
            f"kiln_enqueue_batch(frame, {number}, {self._sizes(sorted(batch.dims, key=self._slots.__getitem__))});"
        )
        self.lines = lines = self.functions
        parts = self.parts(f"batch{number}_part", batch.launches)
        with lines.block(f"static void batch{number}{_PARAMETERS}"):
            for part in parts:
                lines.add(f"{part}(frame, sizes);")
        lines.add()
        self.lines = outer

    def _step(self, step: Step, may_replay: bool) -> None:
        lines, origins = self.lines, step.origins
        nodes = ", ".join(map(str, origins[:3])) + ", ..." * (len(origins) > 3) or "the model"
        site = c_string(nodes)
        self.fail = lambda message: f"{{ kiln_fail(frame, {c_string(message)}, {site}); return; }}"
        for device in self._waits.get(step, ()):
            lines.add(f"kiln_await(frame, {self._queues[device].number});")
        queues = self._queues if may_replay else {}
        match step:
            case Launch():
                self._launch(step, nodes)
            case Require(value, message):
                lines.add(f"if (!({self._value(step, value)})) {self.fail(message)}")
            case ReadSize(value, dim):
                name = self.fresh("learnt")
                lines.add(f"const i64 {name} = {self._value(step, value)};")
                too_low = f"a size that is read from data is below its range, {dim.low}..{dim.high}"
                too_high = f"a size that depends on data is above its range, {dim.low}..{dim.high}; see `bounds`"
                lines.add(f"if ({name} < {dim.low}) {self.fail(too_low)}")
                lines.add(f"if ({name} > {dim.high}) {self.fail(too_high)}")
                lines.add(f"{self.size(dim)} = (kiln_size){name};")
            case Branch(value, then, otherwise):
                with lines.block(f"if ({self._value(step, value)})"):
                    self._block(in_batches(then, queues), may_replay)
                with lines.block("else"):
                    self._block(in_batches(otherwise, queues), may_replay)
            case Repeat(value, dim, body, update):
                with lines.block(f"for ({self.size(dim)} = 0;; {self.size(dim)}++)"), self.scope():
                    lines.add(f"if (!({self._value(step, value)})) break;")
                    message = f"a loop runs more than {dim.high} times; see `bounds`"
                    lines.add(f"if ({self.size(dim)} == {dim.high}) {self.fail(message)}")
                    self._block(body + update, may_replay=False)
            case _:
                raise TypeError(f"{step} has not been compiled")

    def _launch(self, step: Launch, nodes: str) -> None:
        lines, kernel = self.lines, step.kernel
        if isinstance(kernel, Transfer):
            self._copy(step)
        elif isinstance(kernel, Foreign):
            written = total(y.size for y in kernel.outputs)
            slots = f"{self.keepers[kernel.backend]}, {self.keepers[step]}"
            with lines.block(f"if ({self.size(written)} > 0)") if bounds(written)[0] <= 0 else nullcontext():
                lines.add(f"kiln_invoke(frame, {kernel.name}, {slots}, {self._args(step)},")
                lines.add(f"            {self._sizes(kernel.sizes)}, {c_string(f'{nodes}, on {kernel.backend}')});")
        elif step.device != HOST:
            self._enqueue(step, kernel, nodes)
        else:
            lines.add(f"kiln_launch(frame, {kernel.name}, {self.size(task_count(kernel))}, {self._args(step)},")
            lines.add(f"            {c_string(nodes)});")
        timer = self.timers.setdefault((kernel.name, step.region), len(self.timers))
        lines.add(f"kiln_lap(frame, {timer});")

    def _copy(self, step: Launch) -> None:
        queue = self._queues[step.device]
        way, (here, there) = ("in", step.args) if step.args[0].device == HOST else ("out", step.args[::-1])
        places = f"{queue.number}, {queue.offsets[there.name]}, {self._address(here)}"
        self.lines.add(f"kiln_copy_{way}(frame, {places}, {self.size(here.size * here.dtype.bytes)});")

    def _enqueue(self, step: Launch, kernel: LoopFunction, nodes: str) -> None:
        queue = self._queues[step.device]
        printed = queue.kernels[kernel]
        numbers: list[Size] = [len(self.checks) + 1, *(queue.offsets[x.name] for x in step.args), *printed.dims]
        self.checks += [(fault, nodes) for fault in printed.faults]
        which = f"{queue.number}, {self._kernel_numbers[kernel]} {c_comment(kernel.name)}"
        self.lines.add(f"kiln_enqueue(frame, {which}, {self.size(task_count(kernel))},")
        self.lines.add(f"             (const int64_t[]){{{', '.join(map(self.size, numbers))}}});")

    def _args(self, step: Launch) -> str:
        return f"(void *[]){{{', '.join(map(self._address, step.args))}}}"

    def _sizes(self, sizes: Sequence[Size]) -> str:
        return f"(kiln_size[]){{{', '.join(map(self.size, sizes))}}}" if sizes else "NULL"

    def _value(self, step: Step, value: Expr) -> str:
        """After a fault the kernels have not run, so what they would have written is not read."""
        self.lines.add("if (frame->fault) return;")
        self.names.update({x: f"((const {type_name(x.dtype)} *)({self._address(x)}))" for x in reads(step)})
        with self.statement(value):
            return self.bare(value)
