"""Finds the values that matter in each column of a table: its categories, or the thresholds that trees hold it against.

Standard normal values would be refused by an encoder, and would all take one path through a tree. So each column is
filled with a number of its own, and the oracle runs as far as such a node. The numbers that arrive there say which
columns the node reads.
"""

from collections.abc import Callable, Mapping

import numpy as np
from onnx import numpy_helper

from compiler.frontend.nodes import attributes_of
from compiler.ir.dtypes import Array
from compiler.verify.oracle.answers import Refused, Tensors
from compiler.verify.oracle.graphs import Node
from compiler.verify.oracle.nodewise import Nodewise, Run

Columns = Mapping[tuple[str, int], Array]
"""The values to draw a column from, by the input's name and the column's position along its last axis."""

_ENCODER = "ai.onnx.ml.OneHotEncoder"
_FIRST_MARK = 1_000_003  # No node is likely to compute such a number, and float32 holds it exactly.


def reads_columns(op: str) -> bool:
    return op == _ENCODER or op.startswith("ai.onnx.ml.TreeEnsemble")


def find_columns(oracle: Nodewise, feeds: Tensors) -> Columns:
    places: dict[int, tuple[str, int]] = {}
    marked = dict(feeds)
    for name, x in feeds.items():
        if x.size and x.ndim and x.dtype.itemsize >= 4:
            marks = _FIRST_MARK + len(places) + np.arange(x.shape[-1])
            places |= {mark: (name, column) for column, mark in enumerate(marks.tolist())}
            marked[name] = np.broadcast_to(marks, x.shape).astype(x.dtype)
    found: dict[tuple[str, int], Array] = {}
    for node in (node for node in oracle.nodes if reads_columns(node.origin.op)):
        try:
            (arrived,) = oracle.outputs(marked, node.origin.inputs[:1], Run(is_precise=False)).values()
        except Refused:
            continue  # An encoder before this node has refused the marks.
        values_of = _values_by_feature(node)
        for feature, mark in enumerate(np.atleast_1d(arrived)[(0,) * (arrived.ndim - 1)].tolist()):
            if mark in places and (values := values_of(feature)).size:
                found.setdefault(places[mark], values)
    return found


def _values_by_feature(node: Node) -> Callable[[int], Array]:
    """A threshold comes with its neighbours on either side, so that a wrong turn at a tie shows."""
    given = attributes_of(node.proto)
    if node.origin.op == _ENCODER:
        return lambda _: np.array(given.get("cats_int64s", []))
    tensor = given.get("nodes_values_as_tensor") or given.get("nodes_splits")
    listed = given.get("nodes_values", []) if tensor is None else numpy_helper.to_array(tensor)
    thresholds = np.array(listed, np.float32)
    features = np.array(given.get("nodes_featureids", []))

    def around(feature: int) -> Array:
        own = np.unique(thresholds[(features == feature) & (np.abs(thresholds) < 1e9)])
        return np.concatenate([own, *(np.nextafter(own, np.float32(end)) for end in (-np.inf, np.inf))])

    return around
