"""placement.json. It is read off the calls and launches themselves, each of which remembers its nodes."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from compiler.ir.expr import Buffer
from compiler.ir.graph import Call, Function, Module, Origin, origins_of
from compiler.ir.loops import LoopFunction
from compiler.ir.steps import Launch, Program, all_steps
from compiler.lower.work import flops
from compiler.spec import KernelReport, NodeReport, Placement, Range, RegionReport, Summary, TensorReport

HOST = "cpu"


def report_placement(
    module: Module, regions: Sequence[Function], programs: Sequence[Program], fallback: str
) -> Placement:
    """Without `programs`, as when only a plan is wanted, it has no kernels."""
    launches = [step for program in programs for step in all_steps(program.steps) if isinstance(step, Launch)]
    kernels: dict[Origin, dict[str, None]] = defaultdict(dict)
    for launch in launches:
        for origin in origins_of(launch):
            kernels[origin][launch.kernel.name] = None

    placed: dict[Origin, NodeReport] = {}
    work: Counter[bool] = Counter()
    for number, region in enumerate(regions):
        backend = region.get_attr("backend", "")
        for call in region.calls:
            steps = list(all_steps(call.definition.steps))
            work[backend != fallback] += sum(flops(step.body) for step in steps if isinstance(step, LoopFunction))
            for origin in (*call.origins, *(inner for step in steps for inner in origins_of(step))):
                reason = _reason(
                    module, origin, call, backend == fallback, has_no_code=bool(programs) and not kernels[origin]
                )
                where = {"device": HOST, "backend": backend, "region": number, "kernels": list(kernels[origin])}
                placed[origin] = _node(origin, "placed", reason, declined=call.get_attr("declined", ()), **where)

    nodes = [placed.get(o) or _node(o, module.fates[o].kind, module.fates[o].reason) for o in module.nodes]
    fates, signature = Counter(node.fate for node in nodes), module.signature
    ports = dict(zip(module.main.inputs + module.main.outputs, signature.inputs + signature.outputs))

    def names(buffers: Sequence[Buffer]) -> list[str]:
        return [ports[buffer].name if buffer in ports else buffer.name for buffer in buffers]

    return Placement(
        inputs=[TensorReport.of(port) for port in signature.inputs],
        outputs=[TensorReport.of(port) for port in signature.outputs],
        dims={dim.name: Range.of(dim) for dim in signature.dims},
        nodes=nodes,
        regions=[
            RegionReport(
                id=n, device=HOST, backend=r.attrs["backend"], inputs=names(r.inputs), outputs=names(r.outputs)
            )
            for n, r in enumerate(regions)
        ],
        kernels=[_kernel(kernel, count) for kernel, count in Counter(launch.kernel for launch in launches).items()],
        copies=[],
        summary=Summary(
            offload=work[True] / max(work.total(), 1),
            flops=work.total(),
            placed=fates["placed"],
            folded=fates["folded"],
            removed=fates["removed"],
        ),
    )


def _reason(module: Module, origin: Origin, call: Call, is_fallback: bool, has_no_code: bool) -> str:
    backend, fate = call.get_attr("backend", ""), module.fates[origin]
    if not is_fallback:
        sentences = [f"{backend} is the first of the backends to take it."]
    else:
        sentences = [
            "No other backend takes it." if call.get_attr("declined", ()) else "No other backend was asked for."
        ]
    if fate.kind == "placed":
        sentences.append(fate.reason)
    if has_no_code:
        sentences.append("It has no kernel: its result is empty, constant or unused, or the host computes it.")
    return " ".join(sentences)


def _node(origin: Origin, fate: str, reason: str, **placed: object) -> NodeReport:
    fields = {name: getattr(origin, name) for name in ("index", "path", "name", "op", "scope", "outputs")}
    return NodeReport.model_validate({**fields, "fate": fate, "reason": reason, **placed})


def _kernel(kernel: LoopFunction, launches: int) -> KernelReport:
    facts = {name: kernel.attrs[name] for name in ("op_pattern", "schedule", "intrinsics", "flops", "bytes")}
    return KernelReport(name=kernel.name, launches=launches, **facts)
