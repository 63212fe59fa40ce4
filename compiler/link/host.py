"""Prints the host's part of a run as C, which launches kernels, reads data-dependent sizes, branches and loops."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import groupby

from compiler.codegen.expressions import ExpressionPrinter
from compiler.codegen.helpers import type_name
from compiler.codegen.kernel import task_count
from compiler.codegen.text import Lines, c_comment, c_string
from compiler.ir.expr import HOST, Expr
from compiler.ir.loops import LoopFunction
from compiler.ir.sizes import Dim, Size, bounds, spell, total, variables
from compiler.ir.state import BLOCKS
from compiler.ir.steps import (
    Branch,
    Foreign,
    Launch,
    Overwrite,
    ReadSize,
    Repeat,
    Require,
    Step,
    Steps,
    Transfer,
    launches,
    reads,
)
from compiler.ir.types import Signature
from compiler.link.blocks import Need
from compiler.link.host_memory import HostMemory
from compiler.link.linked import LinkedDevice
from compiler.link.state import StatePlan

_STEPS_PER_FUNCTION = 64  # C compilers take more than linear time in the length of a function.
_PARAMETERS = "(kiln_frame *frame, kiln_size *sizes)"


@dataclass(frozen=True)
class _LaunchBatch:
    """A batch is a sequence of launches on one device with no other step between them. While its `dims` keep their
    values, the launches stay the same, and a driver may replay them in one call."""

    device: LinkedDevice
    launches: Steps

    @property
    def dims(self) -> set[Dim]:
        kernels = {step.kernel for step in self.launches if isinstance(step, Launch)}
        used = {kernel: printed for kernel, printed in self.device.kernels.items() if kernel in kernels}
        counted = (var for kernel in used for var in variables(task_count(kernel)) if isinstance(var, Dim))
        return {*counted, *(dim for printed in used.values() for dim in printed.dims)}


def _in_batches(steps: Steps, devices: Mapping[str, LinkedDevice]) -> Iterator[Step | _LaunchBatch]:
    """Yields the steps, with each sequence of several launches on one device joined into a batch."""

    def device_of(step: Step) -> str:
        return step.device if isinstance(step, Launch) and not isinstance(step.kernel, Transfer) else HOST

    for name, grouped in groupby(steps, device_of):
        group = tuple(grouped)
        yield from [_LaunchBatch(devices[name], group)] if name in devices and len(group) > 1 else group


def _site(step: Step) -> str:
    """Names the step's nodes, for the message of a run that fails there."""
    return ", ".join(map(str, step.origins[:3])) + (", ..." if len(step.origins) > 3 else "") or "the model"


class HostPrinter(ExpressionPrinter):
    """Prints the `kiln_program` that does the steps. `slots` gives each dimension's index in the array `sizes`,
    and `waits` the devices to wait for before a step."""

    def __init__(
        self,
        steps: Steps,
        slots: Mapping[Dim, int],
        memory: HostMemory,
        devices: Sequence[LinkedDevice],
        waits: Mapping[Step, Sequence[str]],
        state: StatePlan,
    ) -> None:
        super().__init__()
        self._steps, self._slots, self._addresses, self._waits = steps, slots, memory.addresses, waits
        self._memory, self._state = memory, state
        self._devices = {device.name: device for device in devices}
        self._device_numbers = {device.name: n for n, device in enumerate(devices)}
        # Each backend, and after them each launch of a routine, has a `kiln_slot` for its state.
        foreign = {step: step.kernel.backend for step in launches(steps) if isinstance(step.kernel, Foreign)}
        self._state_slots = {owner: n for n, owner in enumerate([*dict.fromkeys(foreign.values()), *foreign])}
        self._timers: dict[tuple[str, int], int] = {}  # Each kernel has a timer in each region.
        self._checks: list[tuple[str, str]] = []  # A fault word of n stands for the nth message and its nodes.
        self._batches: list[_LaunchBatch] = []
        self._batch_functions = Lines()
        self._kernel_numbers = {kernel: n for device in devices for n, kernel in enumerate(device.kernels)}
        self.names.update({dim: f"sizes[{slot}]" for dim, slot in slots.items()})

    def program(self, symbol: str, signature: Signature, has_amx_tiles: bool) -> str:
        """Returns the C that defines the program as `symbol`."""
        lines, plan = self.lines, self._memory.blocks
        arena, scratch = (0, 0) if plan else (self._memory.arena_bytes, self._memory.scratch_bytes)
        parts = self._parts("part", list(_in_batches(self._steps, self._devices)))
        if plan:
            parts.insert(0, "reserve")
            with lines.block(f"static void reserve{_PARAMETERS}"):
                for need, step in plan.at_start.items():
                    self._reserve(need, _site(step))
                for device in self._devices.values():
                    self._fit_arena(device)
            lines.add()
        with lines.block("static void run(kiln_frame *frame)"):
            for part in parts:
                lines.add(f"if (!frame->fault) {part}(frame, frame->sizes);")
        lines.add()
        self._shapes_function(signature)
        lines.add()
        if signature.state_count:
            with lines.block("static void start(kiln_size *sizes)"):
                for dim, size in signature.initial:
                    lines.add(f"{self.size(dim)} = {self.size(size)};")
            lines.add()
        lines.add(f'_Static_assert({max(arena, scratch)} <= PTRDIFF_MAX, "the model needs wider pointers");')
        lines.add()
        self._program_struct(symbol, signature, arena, scratch, has_amx_tiles)
        if self._devices:
            lines.add()
            self._devices_struct()
        return f"{self._batch_functions}{lines}"

    def _shapes_function(self, signature: Signature) -> None:
        with self.lines.block("static void shapes(const kiln_size *sizes, int after_run, int64_t *dimensions)"):
            for port in signature.inputs + signature.outputs:
                for size, bound in zip(port.type.shape, port.type.max_shape):
                    is_known = variables(size) <= set(signature.dims)
                    before = -1 if signature.is_lent(port) else bound
                    extent = self.size(size) if is_known else f"after_run ? {self.size(size)} : {before}"
                    self.lines.add(f"*dimensions++ = {extent};")

    def _program_struct(self, symbol: str, signature: Signature, arena: int, scratch: int, has_amx_tiles: bool) -> None:
        def first_input_axis(dim: Dim) -> tuple[int, int]:
            return next((n, x.type.shape.index(dim)) for n, x in enumerate(signature.inputs) if dim in x.type.shape)

        lines = self.lines
        plan, lent = self._memory.blocks, self._memory.lent
        numbered = enumerate(signature.inputs + signature.outputs, -len(signature.inputs))
        ports = [(c_string(x.name), x.type.dtype.code, x.type.rank, lent.get(n, -1) + 1) for n, x in numbered]
        dims = [(c_string(dim.name), dim.low, dim.high, *first_input_axis(dim)) for dim in signature.dims]
        with lines.block(f"const kiln_program {symbol} =", "};"):
            lines.fields(input_count=len(signature.inputs), output_count=len(signature.outputs))
            lines.fields(dim_count=len(dims), size_count=len(self._slots))
            lines.array_field("ports", "kiln_port", ports)
            lines.array_field("dims", "kiln_dim", dims)
            lines.fields(slot_count=len(self._state_slots), timer_count=len(self._timers))
            lines.array_field("timers", "kiln_timer", [(c_string(name), region) for name, region in self._timers])
            if signature.state_count:
                lines.fields(state_count=signature.state_count, start="start")
                lines.array_field("kept", "kiln_kept", self._state.kept)
                lines.fields(least_blocks=self._state.least_blocks, blocks_slot=self._slots.get(BLOCKS, -1))
            if plan:
                lines.fields(block_count=len(plan.typical_bytes) + 1)
            if has_amx_tiles:  # The macro is 0 where the tiles are built as plain C.
                lines.fields(uses_amx="KILN_USES_AMX")
            lines.fields(arena_bytes=arena, scratch_bytes=scratch, shapes="shapes", run="run")

    def _devices_struct(self) -> None:
        lines = self.lines
        checks = [(c_string(fault), c_string(nodes)) for fault, nodes in self._checks]
        batches = [(self._device_numbers[x.device.name], len(x.dims), f"batch{n}") for n, x in enumerate(self._batches)]
        with lines.block("const kiln_device_program kiln_compiled_devices =", "};"):
            lines.fields(device_count=len(self._devices), devices="kiln_compiled_device_table", check_count=len(checks))
            lines.array_field("checks", "kiln_check", checks)
            lines.fields(batch_count=len(batches))
            lines.array_field("batches", "kiln_batch", batches)
            card = next((device for device in self._devices.values() if device.residents is not None), None)
            lines.fields(card=self._device_numbers[card.name] if card else -1)
            if card and card.residents:
                lines.fields(residents=f"(const bool[]){{{', '.join(str(int(x)) for x in card.residents)}}}")

    def _parts(self, stem: str, steps: Sequence[Step | _LaunchBatch]) -> list[str]:
        """Prints functions that do the steps if they are called in order, and returns their names."""
        names = []
        for part, start in enumerate(range(0, len(steps), _STEPS_PER_FUNCTION)):
            names.append(name := f"{stem}{part}")
            with self.lines.block(f"__attribute__((noinline)) static void {name}{_PARAMETERS}"):
                self._block(steps[start : start + _STEPS_PER_FUNCTION], may_replay=True)
            self.lines.add()
        return names

    def _block(self, steps: Iterable[Step | _LaunchBatch], may_replay: bool) -> None:
        with self.scope():
            for step in steps:
                if isinstance(step, _LaunchBatch):
                    self._batch(step)
                else:
                    self._step(step, may_replay)

    def _batch(self, batch: _LaunchBatch) -> None:
        """Prints the call that queues the batch, and the function with its launches, which a driver may record."""
        number, outer = len(self._batches), self.lines
        self._batches.append(batch)
        dims = sorted(batch.dims, key=self._slots.__getitem__)
        outer.add(f"kiln_enqueue_batch(frame, {number}, {self._sizes(dims)});")
        self.lines = lines = self._batch_functions
        parts = self._parts(f"batch{number}_part", batch.launches)
        with lines.block(f"static void batch{number}{_PARAMETERS}"):
            for part in parts:
                lines.add(f"{part}(frame, sizes);")
        lines.add()
        self.lines = outer

    def _step(self, step: Step, may_replay: bool) -> None:
        lines, nodes = self.lines, _site(step)
        site = c_string(nodes)
        self.fail = lambda message: f"{{ kiln_fail(frame, {c_string(message)}, {site}); return; }}"
        for device in self._waits.get(step, ()):
            lines.add(f"kiln_await(frame, {self._device_numbers[device]});")
        for need in self._memory.blocks.before.get(step, ()) if self._memory.blocks else ():
            self._reserve(need, nodes)
        batched = self._devices if may_replay else {}
        match step:
            case Launch():
                self._launch(step, nodes)
            case Require(value, message):
                lines.add(f"if (!({self._value(step, value)})) {self.fail(message)}")
            case ReadSize(value, dim):
                name = self.fresh("data_size")
                lines.add(f"const i64 {name} = {self._value(step, value)};")
                too_low = f"a size that is read from data is below its range, {dim.low}..{dim.high}"
                too_high = f"a size that depends on data is above its range, {dim.low}..{dim.high}; see `bounds`"
                lines.add(f"if ({name} < {dim.low}) {self.fail(too_low)}")
                lines.add(f"if ({name} > {dim.high}) {self.fail(too_high)}")
                lines.add(f"{self.size(dim)} = (kiln_size){name};")
            case Overwrite(value, state):
                lines.add(f"kiln_overwrite(frame, {self._state.numbers[state]}, {self._value(step, value)}, {site});")
            case Branch(value, then, otherwise):
                with lines.block(f"if ({self._value(step, value)})"):
                    self._block(_in_batches(then, batched), may_replay)
                with lines.block("else"):
                    self._block(_in_batches(otherwise, batched), may_replay)
            case Repeat(value, dim, body, update):
                with lines.block(f"for ({self.size(dim)} = 0;; {self.size(dim)}++)"), self.scope():
                    lines.add(f"if (!({self._value(step, value)})) break;")
                    message = f"a loop runs more than {dim.high} times; see `bounds`"
                    lines.add(f"if ({self.size(dim)} == {dim.high}) {self.fail(message)}")
                    lines.add(f"frame->is_backwards = {self.size(dim)} % 2;")
                    self._block(body + update, may_replay=False)
                lines.add("frame->is_backwards = 0;")
            case _:
                raise TypeError(f"{step} has not been compiled")

    def _reserve(self, need: Need, nodes: str) -> None:
        call = "kiln_reserve_scratch(frame" if need.block is None else f"kiln_reserve(frame, {need.block}"
        self.lines.add(f"if (!{call}, {self._bytes(need)}, {c_string(nodes)})) return;")

    def _fit_arena(self, device: LinkedDevice) -> None:
        assert device.blocks
        lines, count, array = self.lines, len(device.starts) - 1, self.fresh("bytes")
        lines.add(f"double {array}[{count + 1}] = {{0}};")
        for need in device.blocks.at_start:
            lines.add(f"kiln_at_least(&{array}[{need.block}], {self._bytes(need)});")
        number, starts = self._device_numbers[device.name], self.size(device.starts[0])
        lines.add(f"kiln_fit_arena(frame, {number}, {count}, {array}, &{starts});")

    def _bytes(self, need: Need) -> str:
        """The bytes are computed as a double, which cannot wrap round however large the sizes are."""
        return spell(need.bytes, lambda atom: f"(double){self.size(atom)}")

    def _launch(self, step: Launch, nodes: str) -> None:
        lines, kernel = self.lines, step.kernel
        if isinstance(kernel, Transfer):
            self._copy(step)
        elif isinstance(kernel, Foreign):
            written = total(y.size for y in kernel.outputs)
            slots = f"{self._state_slots[kernel.backend]}, {self._state_slots[step]}"
            with lines.block(f"if ({self.size(written)} > 0)") if bounds(written)[0] <= 0 else nullcontext():
                lines.add(f"kiln_invoke(frame, {kernel.name}, {slots}, {self._args(step)},")
                lines.add(f"            {self._sizes(kernel.sizes)}, {c_string(f'{nodes}, on {kernel.backend}')});")
        elif step.device != HOST:
            self._enqueue(step, kernel, nodes)
        else:
            lines.add(f"kiln_launch(frame, {kernel.name}, {self.size(task_count(kernel))}, {self._args(step)},")
            lines.add(f"            {c_string(nodes)});")
        timer = self._timers.setdefault((kernel.name, step.region), len(self._timers))
        lines.add(f"kiln_lap(frame, {timer});")

    def _copy(self, step: Launch) -> None:
        device = self._devices[step.device]
        way, (host, remote) = ("in", step.args) if step.args[0].device == HOST else ("out", step.args[::-1])
        offset = self.size(device.offsets[remote.name])
        places = f"{self._device_numbers[device.name]}, {offset}, {self._addresses[host.name]}"
        self.lines.add(f"kiln_copy_{way}(frame, {places}, {self.size(host.size * host.dtype.bytes)});")

    def _enqueue(self, step: Launch, kernel: LoopFunction, nodes: str) -> None:
        device = self._devices[step.device]
        printed = device.kernels[kernel]
        numbers: list[Size] = [len(self._checks) + 1, *(device.offsets[x.name] for x in step.args), *printed.dims]
        self._checks += [(fault, nodes) for fault in printed.faults]
        which = f"{self._device_numbers[device.name]}, {self._kernel_numbers[kernel]} {c_comment(kernel.name)}"
        self.lines.add(f"kiln_enqueue(frame, {which}, {self.size(task_count(kernel))},")
        self.lines.add(f"             (const int64_t[]){{{', '.join(map(self.size, numbers))}}});")

    def _args(self, step: Launch) -> str:
        return f"(void *[]){{{', '.join(self._addresses[x.name] for x in step.args)}}}"

    def _sizes(self, sizes: Sequence[Size]) -> str:
        return f"(kiln_size[]){{{', '.join(map(self.size, sizes))}}}" if sizes else "NULL"

    def _value(self, step: Step, value: Expr) -> str:
        """Prints a value that the host reads. After a fault no kernel has written it, so the run returns first."""
        self.lines.add("if (frame->fault) return;")
        self.names.update({x: f"((const {type_name(x.dtype)} *)({self._addresses[x.name]}))" for x in reads(step)})
        with self.statement(value):
            return self.bare(value)
