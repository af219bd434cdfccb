"""Make a write to a few rows of a variable, as `table[ids] = rows` is, cost only what those rows do.

It is traced on whole arrays, as `np.where(written, scattered, table)`. All that is computed from a Scatter holds one
number in the rows that it misses. If that number leaves the table as it is, only the other rows are worked out.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

import numpy as np

from sparcel.graph.ir import Graph, Node, Value, copy_node, read_inputs, rebuild
from sparcel.graph.ops.elementwise import broadcast_axes
from sparcel.graph.ops.reduction import limits
from sparcel.graph.recorder import Recorder, recording, scope
from sparcel.graph.registry import OPS
from sparcel.graph.simplify import simplify
from sparcel.graph.sparse import SparseRows
from sparcel.graph.sparse_apply import kept_sparse, sparse_apply
from sparcel.graph.tracer import bind, dims, lift, traced
from sparcel.graph.types import Array, type_of
from sparcel.partition.sizes import Sizes

SMALLEST = 1 << 14  # rows; whole arrays are as quick with fewer
ROWS_FOR_AN_ID = 8  # and with more ids
_DEEPEST = 32  # ops before a write; earlier ones stay whole
_SCATTERS = ("Scatter", "ScatterMax")


class _Mostly(NamedTuple):
    """An array that holds `rest` everywhere but in the rows at the `ids`."""

    rest: np.ndarray
    ids: tuple[Value, ...] = ()


class _Write(NamedTuple):
    table: Value
    ids: tuple[Value, ...]


def sparse_writes(graph: Graph) -> Graph:
    mostly = _mostly_constant(graph)
    writes = _writes(graph, mostly)
    lookups = {node for node in graph.nodes if _is_plain(node, "Gather") and _ids_of(node.inputs[0], mostly)}
    rows = _Rows(mostly, writes)

    def rewrite(new: Graph, node: Node, inputs: list[Value]) -> Sequence[Value] | None:
        rows.copies.update(zip(node.inputs, inputs, strict=True))
        if node not in writes and node not in lookups:
            return None
        with recording(Recorder(new)), scope(prefix=f"{node.name}/", source=node.source):
            if node in lookups:
                return [lift(rows.looked_up(*node.inputs))]
            whole = traced(copy_node(new, node, inputs).outputs[0])
            added = kept_sparse(rows.copies[writes[node].table], whole)
            return [lift(rows.written(node) if added is whole else added)]

    return simplify(rebuild(graph, rewrite)) if writes or lookups else graph


def _is_plain(node: Node, *ops: str) -> bool:
    return node.op in ops and not (node.attrs.get("batch") or node.device or node.region or node.control)


def _is_by_row(node: Node) -> bool:
    """Whether each row of its result follows from the same row of each input."""
    if not _is_plain(node, node.op) or not node.inputs or any(None in x.shape for x in (*node.inputs, *node.outputs)):
        return False
    if node.op != "Reshape":
        return OPS[node.op].axes is broadcast_axes and node.op != "Require"  # which must see every row
    (x,), (y,) = node.inputs, node.outputs
    return x.shape[:1] == y.shape[:1] and [n for n in x.shape if n != 1] == [n for n in y.shape if n != 1]


def _spans(x: Value, node: Node) -> bool:
    """Whether an input has a row for each of the result's, or else is the same for all."""
    (y,) = node.outputs
    return node.op == "Reshape" or (len(x.shape) == len(y.shape) and x.shape[:1] == y.shape[:1])


def _ids_of(value: Value, mostly: Mapping[Value, _Mostly]) -> tuple[Value, ...]:
    return mostly[value].ids if value in mostly else ()


def _mostly_constant(graph: Graph) -> dict[Value, _Mostly]:
    sizes, found = cache(lambda: Sizes([graph])), dict[Value, _Mostly]()
    for node in graph.nodes:
        if node.op == "Const" and node.attrs["value"].size == 1:
            found[node.outputs[0]] = _Mostly(node.attrs["value"].reshape(()))
        elif _is_plain(node, *_SCATTERS):
            (y,), ids = node.outputs, node.inputs[1]
            if None not in y.shape and y.shape[0] >= SMALLEST and y.shape[0] >= ROWS_FOR_AN_ID * sizes().count(ids):
                found[y] = _Mostly(np.array(0 if node.op == "Scatter" else limits(y.dtype)[0], y.dtype), (ids,))
        elif node.inputs and node.inputs[0] in found and _is_by_row(node):
            read = read_inputs(node)
            if all(x in found and (_spans(x, node) or not found[x].ids) for x in read):
                with np.errstate(all="ignore"), suppress(ValueError):  # the step reports it, with the user's line
                    found[node.outputs[0]] = _combined(node, [found[x] for x in read])
    return found


def _combined(node: Node, inputs: Sequence[_Mostly]) -> _Mostly:
    rests = [each.rest for each in inputs]
    rest = rests[0] if node.op in ("Broadcast", "Reshape") else np.asarray(bind(node.op, *rests, **node.attrs))
    return _Mostly(rest, tuple(dict.fromkeys(ids for each in inputs for ids in each.ids)))


def _writes(graph: Graph, mostly: Mapping[Value, _Mostly]) -> dict[Node, _Write]:
    found: dict[Node, _Write] = {}
    for node in graph.nodes:
        for k, x in enumerate(node.inputs):
            if _ids_of(x, mostly) and _is_by_row(node) and _spans(x, node):
                table = _passed_on(node, k, mostly[x].rest)
                if table and _is_table(table, found) and type_of(table) == type_of(node.outputs[0]):
                    found[node] = _Write(table, mostly[x].ids)
    return found


def _is_table(value: Value, writes: Mapping[Node, _Write]) -> bool:
    return value.node.op in ("Variable", "SparseApply") or value.node in writes


def _passed_on(node: Node, k: int, number: np.ndarray) -> Value | None:
    """The input that the node gives unchanged, if its input `k` is this number."""
    if node.op == "Where":
        return node.inputs[1 if number else 2] if k == 0 else None
    lowest, highest = limits(number.dtype)
    neutral = {"Add": 0, "Sub": 0 if k else None, "Maximum": lowest, "Minimum": highest}.get(node.op)
    return node.inputs[1 - k] if neutral is not None and number == neutral else None


@dataclass
class _Rows:
    """Records some rows of the old graph's values, in the new graph, which holds their `copies`."""

    mostly: Mapping[Value, _Mostly]
    writes: Mapping[Node, _Write]
    copies: dict[Value, Value] = field(default_factory=dict)

    def looked_up(self, x: Value, ids: Value) -> Array:
        asked = traced(self.copies[ids])
        return np.where(_with_row_axes(asked, x) >= 0, self._at(x, asked, {}, 0), np.zeros((), x.dtype))

    def written(self, node: Node) -> Array:
        table, ids = traced(self.copies[self.writes[node].table]), self._distinct(self.writes[node].ids)
        rows = SparseRows._of([(ids, self._op(node, ids, {}, 0))], table)
        return sparse_apply(lambda new, old: [new], rows, [table])[0]

    def _distinct(self, ids: Sequence[Value]) -> Array:
        given = [traced(self.copies[each]) for each in ids]
        return bind("MergeRows", *(part for each in given for part in (each, np.zeros_like(each, np.float32))))[0]

    def _at(self, x: Value, ids: Array, known: dict[Value, Array], depth: int) -> Array:
        if x not in known:
            if x in self.mostly and not self.mostly[x].ids:
                known[x] = _filled(self.mostly[x].rest, ids, x)
            elif x in self.mostly and x.node.op in _SCATTERS:
                known[x] = self._scattered(x, ids)
            elif depth < _DEEPEST and _is_by_row(x.node) and x.node not in self.writes:
                known[x] = self._op(x.node, ids, known, depth + 1)
            else:
                known[x] = bind("Gather", traced(self.copies[x]), ids)
        return known[x]

    def _op(self, node: Node, ids: Array, known: dict[Value, Array], depth: int) -> Array:
        def operand(x: Value) -> Array:
            if _spans(x, node):
                return self._at(x, ids, known, depth)
            return traced(self.copies[x])[0] if len(x.shape) == len(y.shape) else traced(self.copies[x])

        (y,), operands = node.outputs, map(operand, node.inputs)
        if node.op == "Reshape":
            return next(operands).reshape(dims(ids) + y.shape[1:])
        return bind(node.op, *operands, **node.attrs)

    def _scattered(self, x: Value, ids: Array) -> Array:
        """From a Scatter into one row for each of its distinct ids."""
        (_, own, rows), rest = (traced(self.copies[each]) for each in x.node.inputs), self.mostly[x].rest
        distinct = self._distinct(x.node.inputs[1:2])
        compact = bind(x.node.op, _filled(rest, distinct, x), bind("Find", distinct, own), rows)
        places = bind("Find", distinct, ids)
        found = bind("Gather", compact, places)
        return np.where(_with_row_axes(places, x) >= 0, found, rest) if rest else found


def _with_row_axes(ids: Array, x: Value) -> Array:
    return ids.reshape(dims(ids) + (1,) * (len(x.shape) - 1))


def _filled(number: np.ndarray, ids: Array, x: Value) -> Array:
    """A row like those of `x` for each id."""
    return bind("Broadcast", np.broadcast_to(number, x.shape[1:]), _with_row_axes(ids, x))
