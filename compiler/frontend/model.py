"""Imports a model's file as a module, or lists every node that cannot be compiled."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import onnx

from compiler.errors import InvalidSpec, KilnError, LimitExceeded, UnsupportedOps, did_you_mean
from compiler.frontend.constant_limits import require_modest_constants
from compiler.frontend.expansion import Expansion
from compiler.frontend.external import DataFiles
from compiler.frontend.files import read_model
from compiler.frontend.importer import Importer, Model
from compiler.frontend.nodes import all_origins, qualified
from compiler.frontend.pins import PinsByPlace, resolve_pins, with_pins
from compiler.frontend.ports.decoder import Generator, make_generator
from compiler.frontend.ports.inputs import Inputs, bind_inputs
from compiler.frontend.ports.labels import number_labels
from compiler.frontend.ports.relations import ImportAgain, Relations
from compiler.frontend.ports.state import move_state_last, pair_state, with_state
from compiler.frontend.refusals import refusal_error, refuse_unknown_operators
from compiler.frontend.schemas import opset_versions
from compiler.frontend.site import Skipped, Value, described
from compiler.ir.expr import Buffer
from compiler.ir.graph import Function, Module
from compiler.ir.sizes import is_unbounded
from compiler.ir.tensor import Unsupported
from compiler.ir.types import Labels, Port, Signature
from compiler.limits import PORT_RANK, TENSOR_BYTES, VARYING_SIZE
from compiler.spec import Spec
from compiler.transform import GraphBuilder
from compiler.transform.dead_code import UNUSED


def import_model(path: Path, spec: Spec, given_pins: PinsByPlace | None = None) -> Module:
    """`given_pins` replace the spec's, for a graph that was made from the one whose nodes the spec names."""
    proto, files = read_model(path), DataFiles(path)
    generator = make_generator(proto, spec) if spec.generate else None
    spec = generator.spec if generator else spec
    state = pair_state(proto.graph, spec.state, spec.constants)
    move_state_last(proto.graph, state)
    functions = {(qualified(each.domain, each.name), each.overload): each for each in proto.functions}
    Expansion(functions).check_inlined(proto.graph.node)
    locations = files.require(proto)
    opsets = opset_versions(proto.opset_import)
    origins = tuple(all_origins(proto.graph))
    labels = number_labels(proto)
    refuse_unknown_operators(proto, origins)
    tensors = {name: None for origin in origins for name in origin.outputs}
    if unknown := [name for name in spec.bounds if name not in tensors]:
        raise InvalidSpec(f"bounds: no node gives {unknown[0]!r}. {did_you_mean(unknown[0], tensors)}")
    for name, bound in spec.bounds.items():
        VARYING_SIZE.require(bound, f"By `bounds`, a size of {name!r} can be")
    places = {origin.place: origin for origin in origins}
    if given_pins is None:
        pins = resolve_pins(origins, spec.on_device)
    else:
        pins = {places[place]: pin for place, pin in given_pins.items()}

    inputs = bind_inputs(proto.graph, spec)
    while True:  # Each round replaces a dimension of the inputs or narrows its range, as `relations` describes.
        relations, files.weights.total = Relations(inputs), 0
        model = Model(files, functions, Expansion(functions), places, spec.bounds, frozenset(inputs.dims), relations)
        importer = Importer(model, GraphBuilder(pins=pins, weights_bytes=files.stored_bytes), opsets)
        try:
            module = _import_graph(proto, importer, inputs, labels, generator)
            relations.adopt_bound_formulas()
        except (ImportAgain, KilnError):
            if not relations.found:
                raise
        if not relations.found:
            break
        inputs = inputs.with_sizes(relations.found)
    signature = replace(module.signature, context=generator.most_tokens(module.signature) if generator else None)
    module = replace(module, signature=signature, main=with_pins(module.main, pins), pins=pins, data_files=locations)
    return with_state(module, proto.graph, state)


def _import_graph(
    proto: onnx.ModelProto,
    importer: Importer,
    inputs: Inputs,
    labels: Mapping[str, Labels],
    generator: Generator | None,
) -> Module:
    model, graph, origins = importer.model, importer.graph, tuple(importer.model.origins.values())
    importer.values.update({name: Unsupported(reason) for name, reason in inputs.refused.items()})
    params = [Buffer(importer.name(port.name), port.type.dtype, port.type.shape) for port in inputs.ports]
    given = {port.name: param for port, param in zip(inputs.ports, params)}
    importer.values.update(given)
    importer.values.update({name: graph.constant(importer.name(name), data) for name, data in inputs.constants.items()})
    if generator:
        checks, ids = generator.checks({name: x.shape for name, x in given.items()}), given[generator.ids]
        importer.values[generator.ids] = importer.checked(ids, checks, f"{ids.name}~fitting", ())
    try:
        results = importer.run(proto.graph)
    except Skipped:
        raise refusal_error(model.refusals) from None
    except LimitExceeded:
        if model.refusals:  # Refused nodes are reported first, since no change to the spec would mend them.
            raise refusal_error(model.refusals) from None
        raise
    except Unsupported as error:
        raise UnsupportedOps(f"An output cannot be compiled: {error}.", nodes=[]) from None
    if inputs.refused:
        raise UnsupportedOps(f"An input cannot be compiled: {'; '.join(inputs.refused.values())}. Remove it.", nodes=[])

    # An output that is listed twice is given twice, as by onnxruntime.
    outputs = [(str(each.name), _output_tensor(each.name, y)) for each, y in zip(proto.graph.output, results)]
    copies = [(f"{importer.name(name)}~copy{position}", value) for position, (name, value) in enumerate(outputs)]
    main = graph.finish("main", params, copies)
    ports = tuple(Port(name, value.type, labels.get(name)) for name, value in outputs)
    for port in (*inputs.ports, *ports):
        PORT_RANK.require(port.type.rank, f"The input or output {port.name!r} has")
    require_modest_constants(main, model.files.stored_bytes)
    data_dims = tuple(dict.fromkeys(dim for call in main.calls for dim in call.definition.data_dims))
    presumed = tuple(inputs.by_labels(inputs.dims).items())
    signature = Signature(inputs.ports, ports, inputs.dims, data_dims, _is_open(main), presumed)
    fates = dict.fromkeys(origins, UNUSED) | graph.fates
    return Module(signature, main, origins, fates, fixed_inputs=inputs.constants)


def _is_open(main: Function) -> bool:
    """Whether memory must follow the run. An open size that the model limits, such as a Slice's end, is planned for."""
    types = {x.type for call in main.calls for x in (*call.results, *call.definition.buffers) if x.type.is_open}
    is_large = any(any(map(is_unbounded, each.shape)) or each.max_bytes > TENSOR_BYTES.most for each in types)
    return is_large or any(x.type.is_open for x in main.inputs)


def _output_tensor(name: str, value: Value) -> Buffer:
    if not isinstance(value, Buffer):
        raise UnsupportedOps(f"The output {name!r} is {described(value)}, and a library gives only tensors.", nodes=[])
    return value
