"""Working out only some rows of a large array, from those rows of what it is made of."""

from collections.abc import Collection, Sequence

import numpy as np

from sparcel.graph.alignment import REDUCTIONS
from sparcel.graph.ir import Node, Value
from sparcel.graph.ops.elementwise import broadcast_axes
from sparcel.graph.ops.reduction import limits
from sparcel.graph.registry import OPS
from sparcel.graph.tracer import bind
from sparcel.graph.types import Array
from sparcel.partition.retracing import Copies, is_plain

SCATTERS = ("Scatter", "ScatterMax")
_BY_LABELS = (*REDUCTIONS, "Contract", "Slice", "Paste", "Concat")  # besides the element-wise ops
_DEEPEST = 32  # ops; earlier ones stay whole


def row_inputs(node: Node) -> list[bool]:
    """If each row of its result follows from that row of some inputs, and from all of the others: which. Or else []."""
    is_known = node.op in (*_BY_LABELS, "Reshape") or OPS[node.op].axes is broadcast_axes
    may_fail = node.op == "Require" or (node.op == "Pow" and node.outputs[0].dtype.kind != "f")  # in any row
    if not is_known or may_fail or not is_plain(node):
        return []
    (y,), rule = node.outputs, OPS[node.op].axes
    if not (rule and y.shape) or any(None in x.shape for x in (*node.inputs, y)):
        return []
    if node.op == "Reshape":
        return [True] * (node.inputs[0].shape[:1] == y.shape[:1])
    axes = rule(*node.inputs, **node.attrs)
    label = axes.outputs[0][0]
    if label is None or any(label in labels[1:] for labels in axes.inputs):
        return []
    return [label in labels for labels in axes.inputs]


def missed(scatter: Node) -> np.ndarray:
    """What it leaves in the rows that no id names."""
    dtype = scatter.outputs[0].dtype
    return np.array(0 if scatter.op == "Scatter" else limits(dtype)[0], dtype)


def distinct(*ids: Array) -> Array:
    return bind("MergeRows", *(part for each in ids for part in (each, np.zeros_like(each, np.float32))))[0]


class Picker:
    """The rows at a vector of `ids`. The `small` scatters have few ids, and the `tables` are to be looked up."""

    def __init__(self, ids: Array, copy: Copies, small: Collection[Value], tables: Collection[Value]) -> None:
        self._ids, self._copy, self._small, self._tables = ids, copy, small, tables
        self._known: dict[Value, Array] = {}

    def result(self, node: Node, depth: int = 0) -> Array:
        pairs = zip(node.inputs, row_inputs(node), strict=True)
        inputs = [self.rows(x, depth + 1) if has_rows else self._copy(x) for x, has_rows in pairs]
        if node.op == "Reshape":
            return inputs[0].reshape(-1, *node.outputs[0].shape[1:])
        return bind(node.op, *inputs, **node.attrs)

    def rows(self, x: Value, depth: int = 0) -> Array:
        if x not in self._known:
            if x.node.op == "Const" and x.node.attrs["value"].size == 1:
                self._known[x] = _filled(x.node.attrs["value"].reshape(()), self._ids, x.shape[1:])
            elif x.node.op in SCATTERS and x in self._small:
                self._known[x] = self._scattered(x.node)
            elif depth < _DEEPEST and x not in self._tables and row_inputs(x.node):
                self._known[x] = self.result(x.node, depth)
            else:
                self._known[x] = bind("Gather", self._copy(x), self._ids)
        return self._known[x]

    def _scattered(self, node: Node) -> Array:
        """From a scatter into one row for each of its distinct ids."""
        (ids, rows), rest, row = map(self._copy, node.inputs[1:]), missed(node), node.outputs[0].shape[1:]
        own = distinct(ids)
        compact = bind(node.op, _filled(rest, own, row), bind("Find", own, ids), rows)
        places = bind("Find", own, self._ids)
        return or_else(places, bind("Gather", compact, places), rest) if rest else bind("Gather", compact, places)


def or_else(ids: Array, rows: Array, number: np.ndarray) -> Array:
    """`rows`, with the number in those for the id of no row."""
    return np.where(ids.reshape(-1, *[1] * (rows.ndim - 1)) >= 0, rows, number)


def _filled(number: np.ndarray, ids: Array, row: Sequence[int]) -> Array:
    return bind("Broadcast", np.broadcast_to(number, row), ids.reshape(-1, *[1] * len(row)))
