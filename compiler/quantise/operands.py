"""The constants of the quantised graph. Each is computed when it is first asked for, and then serves every graph."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cache, partial
from itertools import count
from typing import NamedTuple

import numpy as np
import onnx

from compiler.ir.dtypes import Array
from compiler.quantise import int4, int8
from compiler.quantise.calibration import Activation, Statistics
from compiler.quantise.layers import Layer, Use
from compiler.quantise.model_files import ModelFolder, all_graphs


class _Scaling(NamedTuple):
    balance: Array | None
    by_row: bool


class Operands:
    """`seen` has what calibration found, and `constants` the tensors that have been made so far. Without
    `has_ranges`, no activation will be given a calibrated range."""

    def __init__(
        self, folder: ModelFolder, layers: Sequence[Layer], seen: Mapping[Activation, Statistics], *, has_ranges: bool
    ) -> None:
        self.folder, self.seen, self._has_ranges = folder, seen, has_ranges
        self._scalings: dict[Activation, _Scaling] = {}
        self.constants: dict[Hashable, onnx.TensorProto] = {}
        self._prefix, self._numbers = _unused_prefix(folder.model.graph), count()
        self._weights_of: dict[Activation, list[Array]] = {}
        for layer in layers:
            if (activation := layer.uses[0].activation) and activation in seen and layer.can_balance:
                self._weights_of.setdefault(activation, []).append(layer.weight)

    def name(self, stem: str) -> str:
        """Returns a name that the model does not have."""
        return f"{self._prefix}{next(self._numbers)}/{stem}"

    def constant(self, key: Hashable, stem: str, make: Callable[[], Array]) -> str:
        if key not in self.constants:
            self.constants[key] = self.folder.stored(self.name(stem), make())
        return str(self.constants[key].name)

    def balance(self, layer: Layer) -> Array | None:
        """Layers that multiply the same activation share a balance, and so share its rounding."""
        return self._scaling(layer, layer.uses[0]).balance

    def prefers_rows(self, layer: Layer) -> bool:
        """Whether a product of the layer is better off with a scale for each row than with a calibrated range."""
        return any(self._scaling(layer, use).by_row for use in layer.uses)

    def _scaling(self, layer: Layer, use: Use) -> _Scaling:
        if not (activation := use.activation) or not (seen := self.seen.get(activation)):
            return _Scaling(None, by_row=False)
        has_rows = use.operator.kind == "product"
        if not layer.can_balance:
            return _Scaling(None, has_rows and int8.is_coarse(seen, None))
        if activation not in self._scalings:
            best = partial(int8.best_balance, seen, self._weights_of[activation])
            by_row = has_rows and not self._has_ranges
            balance = best(by_row=by_row)
            if has_rows and not by_row and int8.is_coarse(seen, balance):
                balance, by_row = best(by_row=True), True
            self._scalings[activation] = _Scaling(balance, by_row)
        return self._scalings[activation]

    def in_int8(self, layer: Layer) -> tuple[str, str]:
        """Returns the names of the weight and of its scales. It is stored as the layer's first node takes it."""
        rounded = cache(lambda: int8.round_weight(layer.weight, self.balance(layer)))
        turned = np.transpose if layer.uses[0].is_transposed else np.asarray
        levels = self.constant((layer, "int8"), layer.name, lambda: turned(rounded()[0]))
        return levels, self.constant((layer, "int8 scales"), "scales", lambda: rounded()[1])

    def in_int4(self, layer: Layer) -> tuple[str, str]:
        """The rounding makes use of the activation's statistics, if the weight multiplies just one."""
        products = [use for use in layer.uses if use.operator.kind != "table"]
        activation = products[0].activation if len(products) == 1 else None
        seen, is_table = self.seen.get(activation) if activation else None, len(products) < len(layer.uses)
        rounded = cache(lambda: int4.round_in_blocks(layer.weight, seen, is_table=is_table))
        codes = self.constant((layer, "int4"), layer.name, lambda: rounded().codes)
        return codes, self.constant((layer, "int4 scales"), "scales", lambda: rounded().scales)


def _unused_prefix(main: onnx.GraphProto) -> str:
    graphs = [graph for _, graph in all_graphs(main)]
    names = [x.name for graph in graphs for x in (*graph.input, *graph.initializer, *graph.node)]
    names += [name for graph in graphs for node in graph.node for name in node.output]
    prefixes = (f"quantised{number or ''}/" for number in count())
    return next(prefix for prefix in prefixes if not any(name.startswith(prefix) for name in names))
