"""Reads the two forms in which ONNX's attributes describe a forest, and checks that they describe one."""

from collections.abc import Sequence, Sized
from dataclasses import dataclass

import numpy as np

from compiler.ir.dtypes import Array, DType
from compiler.ir.tensor import require
from compiler.ops.common import one_of
from compiler.ops.ml.forest import Branches, Forest, Mode, Weights

_LEAF = -1
_MODES = {"LEAF": _LEAF, **{mode.name: mode.value for mode in Mode if mode != Mode.BRANCH_MEMBER}}
_ID_LIMIT = 1 << 31


def floats_of(name: str, listed: Sequence[float], tensor: Array | None, dtype: DType) -> Array:
    """Returns the values of an attribute that may be a list, or else a tensor under the name `..._as_tensor`."""
    require(not (listed and tensor is not None), f"it has both {name} and {name}_as_tensor")
    return np.asarray(listed if tensor is None else tensor, dtype.numpy).ravel()


@dataclass(frozen=True, kw_only=True)
class NumberedNodes:
    """The form of TreeEnsembleRegressor and TreeEnsembleClassifier. A node is known by its tree's id and its own.

    Each tree's nodes are listed together, with its root first. The hit rates are hints, and are not used."""

    nodes_treeids: Sequence[int]
    nodes_nodeids: Sequence[int]
    nodes_modes: Sequence[str]
    nodes_featureids: Sequence[int]
    nodes_truenodeids: Sequence[int]
    nodes_falsenodeids: Sequence[int]
    nodes_values: Sequence[float] = ()
    nodes_values_as_tensor: np.ndarray | None = None
    nodes_missing_value_tracks_true: Sequence[int] = ()
    nodes_hitrates: Sequence[float] = ()
    nodes_hitrates_as_tensor: np.ndarray | None = None

    def working_type(self, features: DType) -> DType:
        """Returns the type of the comparisons and the scores. As in onnxruntime, integers are compared as float32."""
        thresholds = self.nodes_values_as_tensor
        is_double = features == DType.FLOAT64 or (thresholds is not None and thresholds.dtype == np.float64)
        return DType.FLOAT64 if is_double else DType.FLOAT32

    def forest(
        self, tree_ids: Sequence[int], node_ids: Sequence[int], targets: Sequence[int], values: Array
    ) -> tuple[Forest, Array]:
        """Returns the forest whose weights the arguments list, and the id of each leaf's tree."""
        thresholds = floats_of("nodes_values", self.nodes_values, self.nodes_values_as_tensor, DType(values.dtype.name))
        lists = self.nodes_nodeids, self.nodes_featureids, self.nodes_truenodeids, self.nodes_falsenodeids
        _require_one_length("nodes", self.nodes_treeids, self.nodes_modes, thresholds, *lists)
        _require_one_length("weights", tree_ids, node_ids, targets, values)
        require(len(thresholds) > 0, "it needs at least one tree")
        for name in set(self.nodes_modes):
            one_of("a node's mode", name, _MODES)
        modes = np.fromiter(map(_MODES.__getitem__, self.nodes_modes), np.int8)
        trees, (nodes, features, *children) = _integers(self.nodes_treeids), map(_integers, lists)

        is_branch = modes != _LEAF
        references = np.where(is_branch, np.cumsum(is_branch) - 1, ~(np.cumsum(~is_branch) - 1))
        directory = _Directory(trees, nodes, references)
        branches = _checked(
            Branches(
                features[is_branch],
                modes[is_branch],
                thresholds[is_branch],
                _flags(self.nodes_missing_value_tracks_true, len(modes))[is_branch],
                np.stack([directory.find(trees[is_branch], ids[is_branch]) for ids in children], axis=1),
            )
        )
        # Old converters also gave weights to branches, which onnxruntime ignores.
        weighted = directory.find(_integers(tree_ids), _integers(node_ids))
        weights = Weights(~weighted[weighted < 0], _integers(targets)[weighted < 0], values[weighted < 0])
        roots = references[np.diff(trees, prepend=-1) != 0]
        return Forest(roots, branches, int((~is_branch).sum()), weights), trees[~is_branch]


@dataclass(frozen=True, kw_only=True)
class IndexedNodes:
    """The form of TreeEnsemble. Branches and leaves are listed apart, and are known by their positions."""

    tree_roots: Sequence[int]
    nodes_modes: np.ndarray
    nodes_featureids: Sequence[int]
    nodes_splits: np.ndarray
    nodes_truenodeids: Sequence[int]
    nodes_trueleafs: Sequence[int]
    nodes_falsenodeids: Sequence[int]
    nodes_falseleafs: Sequence[int]
    leaf_targetids: Sequence[int]
    leaf_weights: np.ndarray
    nodes_missing_value_tracks_true: Sequence[int] = ()
    nodes_hitrates: np.ndarray | None = None
    membership_values: np.ndarray | None = None

    def forest(self, dtype: DType) -> Forest:
        modes, thresholds = self.nodes_modes.ravel(), self.nodes_splits.ravel().astype(dtype.numpy)
        values = self.leaf_weights.ravel().astype(dtype.numpy)
        ids, are_leaves = (
            (self.nodes_truenodeids, self.nodes_falsenodeids),
            (self.nodes_trueleafs, self.nodes_falseleafs),
        )
        _require_one_length("nodes", modes, thresholds, self.nodes_featureids, *ids, *are_leaves)
        _require_one_length("leaves", self.leaf_targetids, values)
        require(bool(np.isin(modes, list(Mode)).all()), f"a node's mode must be from 0 to {max(Mode):d}")
        roots, children, is_leaf = _integers(self.tree_roots), np.array(ids, np.int64).T, np.array(are_leaves, bool).T
        require(roots.size > 0, "it needs at least one tree")
        require(_are_below(roots, len(modes)), "a root is not among the nodes")
        require(_are_below(children, np.where(is_leaf, len(values), len(modes))), "a child is not among the nodes")

        is_nan_true = _flags(self.nodes_missing_value_tracks_true, len(modes))
        children = np.where(is_leaf, ~children, children)
        branches = _checked(Branches(_integers(self.nodes_featureids), modes, thresholds, is_nan_true, children))
        weights = Weights(np.arange(len(values)), _integers(self.leaf_targetids), values)
        return Forest(roots, branches, len(values), weights, self._members(modes, dtype))

    def _members(self, modes: Array, dtype: DType) -> dict[int, Array]:
        """The sets are listed in the order of their nodes, and NaN ends each one."""
        nodes = np.flatnonzero(modes == Mode.BRANCH_MEMBER)
        values = np.ravel([] if self.membership_values is None else self.membership_values).astype(dtype.numpy)
        sets = [each for each in np.split(values, np.flatnonzero(np.isnan(values)) + 1) if each.size]
        require(len(sets) == len(nodes), f"membership_values has {len(sets)} sets for {len(nodes)} nodes")
        return dict(zip(nodes.tolist(), sets))


class _Directory:
    """Finds nodes by their ids, and returns their `references`."""

    def __init__(self, trees: Array, nodes: Array, references: Array) -> None:
        self._keys, firsts = np.unique(self._keys_of(trees, nodes), return_index=True)
        require(len(firsts) == len(nodes), "two nodes of one tree have the same id")
        self._references = references[firsts]

    def find(self, trees: Array, nodes: Array) -> Array:
        keys = self._keys_of(trees, nodes)
        places = np.minimum(np.searchsorted(self._keys, keys), len(self._keys) - 1)
        for missing in np.flatnonzero(self._keys[places] != keys)[:1]:
            require(False, f"tree {trees[missing]} has no node {nodes[missing]}")
        found: Array = self._references[places]
        return found

    @staticmethod
    def _keys_of(trees: Array, nodes: Array) -> Array:
        fits = _are_below(trees, _ID_LIMIT) and _are_below(nodes, _ID_LIMIT)
        require(fits, f"the ids of trees and nodes must be from 0 to {_ID_LIMIT - 1}")
        return np.asarray(trees * _ID_LIMIT + nodes)


def require_targets(forest: Forest, count: int) -> None:
    require(count > 0, f"it needs at least one target, but has {count}")
    require(_are_below(forest.weights.targets, count), f"the id of a leaf's target must be from 0 to {count - 1}")


def _checked(branches: Branches) -> Branches:
    require(_are_below(branches.features, _ID_LIMIT), f"the id of a feature must be from 0 to {_ID_LIMIT - 1}")
    return branches


def _integers(values: Sequence[int]) -> Array:
    return np.fromiter(values, np.int64, len(values))


def _flags(values: Sequence[int], length: int) -> Array:
    """Returns an optional list of flags as `length` bools. Those that it leaves out are false."""
    flags = np.zeros(length, bool)
    flags[: len(values)] = _integers(values[:length])
    return flags


def _are_below(values: Array, limit: int | Array) -> bool:
    return bool(((values >= 0) & (values < limit)).all())


def _require_one_length(what: str, *lists: Sized) -> None:
    lengths = sorted({len(each) for each in lists})
    require(len(lengths) == 1, f"the lists that describe its {what} must have one length, but have {lengths}")
