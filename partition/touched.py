"""Make work on a large table cost only the rows that it touches.

A lookup in `table * scale` becomes a lookup in the table. A write, such as `table[ids] = rows`, is traced on whole
arrays, as `np.where(written, scattered, table)`. All that is computed from a scatter holds one number in the rows that
it misses. If that number leaves the table as it is, the write becomes a sparse update of the other rows. A total, such
as the norm of a sparse gradient, needs only those rows too.
"""

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

import numpy as np

from sparcel.graph.alignment import REDUCTIONS
from sparcel.graph.ir import Graph, Node, Value, computed, needed_inputs, read_inputs
from sparcel.graph.ops.elementwise import broadcast_axes
from sparcel.graph.ops.movement import bounds_along
from sparcel.graph.ops.reduction import limits
from sparcel.graph.registry import OPS
from sparcel.graph.sparse import SparseRows
from sparcel.graph.sparse_apply import SMALLEST_TABLE, kept_sparse, sparse_apply
from sparcel.graph.tracer import asarray, bind, lift
from sparcel.graph.types import Array, type_of
from sparcel.partition.retracing import Copies, is_plain, retraced
from sparcel.partition.row_picking import SCATTERS, Picker, distinct, missed, or_else, row_inputs
from sparcel.partition.sizes import Sizes

_ROWS_FOR_AN_ID = 8  # whole arrays are as quick with more ids
_ELEMENTS_FOR_AN_ID = 128  # a total of the whole array is quicker with fewer
_MOST_SCATTERS = 4  # behind one array, since each lookup in it goes through them all
_LAYERS = (4, 64)  # so does one after a chain of writes, which may be longer in a larger table
_ELEMENTS_FOR_A_LAYER = 1 << 15
_MOST_SLICES = 3  # more share one copy of the table
_DOUBT = 4  # a number of ids that depends on data may be so many times its guess


class _Mostly(NamedTuple):
    """An array that holds `rest` everywhere but in the rows that some `scatters` name."""

    rest: np.ndarray
    scatters: tuple[Node, ...] = ()


class _Write(NamedTuple):
    table: Value
    scatters: tuple[Node, ...] = ()  # none for a slice


def by_touched_rows(graph: Graph) -> Graph:
    found = _Touches(graph)
    return retraced(graph, {*found.writes, *found.totals, *found.lookups()}, found.replacement)


class _Touches:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.mostly: dict[Value, _Mostly] = {}
        self.tables: dict[Value, int] = {}  # variables, and what so many writes make of them
        self.derived: set[Value] = set()  # from tables, row by row
        self.writes: dict[Node, _Write] = {}
        for node in filter(is_plain, graph.nodes):
            if node.op in ("Variable", "SparseApply"):
                self.tables |= dict.fromkeys(node.outputs, 0)
            elif node.op == "Const" and node.attrs["value"].size == 1:
                self.mostly[node.outputs[0]] = _Mostly(node.attrs["value"].reshape(()))
            elif node.outputs and _is_long(node.outputs[0]):
                self._note(node)
        self.totals = {*filter(self._is_light_total, graph.nodes)}
        self.writes = {node: write for node, write in self.writes.items() if node.outputs[0] not in self._read_whole}
        self.totals = {node for node in self.totals if node.inputs[0] not in self._read_whole}

    def lookups(self) -> list[Node]:
        """Those that, with the others in the same array, ask for few of its rows."""
        found = [node for node in self.graph.nodes if _is_lookup(node) and self._gains(*node.inputs)]
        asked = Counter[Value]()
        for x, ids in (node.inputs for node in found):
            asked[x] += self._sizes.count(ids) * (_DOUBT if None in ids.shape and x not in self.mostly else 1)
        return [node for node in found if _are_few(asked[node.inputs[0]], node.inputs[0])]

    @cached_property
    def _sizes(self) -> Sizes:
        return Sizes([self.graph])

    @cached_property
    def _read_whole(self) -> set[Value]:
        """What is computed in full whatever this pass does."""
        found = {*self.graph.outputs, *(new for new in self.graph.updates.values() if new not in self.tables)}
        for node in reversed(computed(self.graph)):
            may_be_spared = node in self.writes or (node.outputs and _is_long(node.outputs[0]) and row_inputs(node))
            if not may_be_spared or node.outputs[0] in found:
                tables = len(node.outputs) if _is_lookup(node) or node.op == "SparseApply" or node in self.totals else 0
                found.update(set(needed_inputs(node)) - set(node.inputs[:tables]))
        return found

    def _note(self, node: Node) -> None:
        y, by_row = node.outputs[0], row_inputs(node)
        if node.op in SCATTERS and not node.attrs.get("batch") and _are_few(self._sizes.count(node.inputs[1]), y):
            self.mostly[y] = _Mostly(missed(node), (node,))
        elif (write := self._write(node, by_row)) and self.tables[write.table] < _most_layers(y):
            self.writes[node], self.tables[y] = write, self.tables[write.table] + 1
        elif by_row:
            spanning = [x for x, has_rows in zip(node.inputs, by_row, strict=True) if has_rows]
            if all(x in self.tables or x in self.derived or x.node.op == "Const" for x in spanning):
                self.derived.add(y)
            known = {
                x: each
                for x in read_inputs(node)
                if (each := self.mostly.get(x)) and (x in spanning or not each.scatters)
            }
            if found := _combined(node, [*map(known.get, read_inputs(node))]):
                self.mostly[y] = found

    def _is_light_total(self, node: Node) -> bool:
        if node.op not in REDUCTIONS or 0 not in node.attrs["axes"] or not is_plain(node):
            return False
        found = self.mostly.get(node.inputs[0])
        if not (found and found.scatters and _keeps(node, found.rest)):
            return False
        return all(
            self._sizes.count(each.inputs[1]) * _ELEMENTS_FOR_AN_ID <= self._sizes.count(each.outputs[0])
            for each in found.scatters
        )

    def _write(self, node: Node, by_row: Sequence[bool]) -> _Write | None:
        y = node.outputs[0]
        if node.op == "Paste" and self.tables.get(node.inputs[1], _MOST_SLICES) < _MOST_SLICES:
            return _Write(node.inputs[1]) if _are_few(_MOST_SLICES * len(bounds_along(node, 0)), y) else None
        for k, (x, has_rows) in enumerate(zip(node.inputs, by_row, strict=False)):
            if has_rows and x in self.mostly and self.mostly[x].scatters:
                table = _passed_on(node, k, self.mostly[x].rest)
                if table and table in self.tables and type_of(table) == type_of(y):
                    return _Write(table, self.mostly[x].scatters)
        return None

    def _gains(self, x: Value, ids: Value) -> bool:
        if ids.shape.count(None) > 1 or 0 in (*x.shape, *ids.shape):
            return False
        is_light = self.mostly[x].scatters if x in self.mostly else x in self.derived
        return bool(is_light) and x not in self._read_whole

    def replacement(self, node: Node, copy: Copies) -> Array:
        if node.op == "Gather":
            x, ids = node.inputs[0], copy(node.inputs[1]).reshape(-1)
            rows = Picker(ids, copy, self.mostly, self.tables).rows(x)
            return or_else(ids, rows, np.zeros((), x.dtype)).reshape(node.outputs[0].shape)
        if node in self.totals:
            return self._total(node, copy)
        table = copy(self.writes[node].table)
        if node.op == "Paste":
            ids, ranges = asarray(np.array(bounds_along(node, 0), np.int64)), (None, *node.attrs["ranges"][1:])
            rows = bind("Paste", copy(node.inputs[0]), bind("Gather", table, ids), **{**node.attrs, "ranges": ranges})
        else:
            whole = bind(node.op, *map(copy, node.inputs), **node.attrs)
            if (added := kept_sparse(lift(table), whole)) is not whole:
                return added
            ids = _named_by(self.writes[node].scatters, copy)
            rows = Picker(ids, copy, self.mostly, self.tables).result(node)
        return sparse_apply(lambda new, old: [new], SparseRows._of([(ids, rows)], table), [table])[0]

    def _total(self, node: Node, copy: Copies) -> Array:
        (x,), (rest, scatters) = node.inputs, self.mostly[node.inputs[0]]
        ids = _named_by(scatters, copy)
        total = bind(node.op, Picker(ids, copy, self.mostly, self.tables).rows(x), **node.attrs)
        if node.op == "Sum":
            return total
        return np.where(ids.size < x.shape[0], bind("Maximum" if node.op == "Max" else "Minimum", total, rest), total)


def _named_by(scatters: Sequence[Node], copy: Copies) -> Array:
    return distinct(*map(copy, dict.fromkeys(scatter.inputs[1] for scatter in scatters)))


def _is_long(x: Value) -> bool:
    return bool(x.shape) and all(x.shape) and x.shape[0] >= SMALLEST_TABLE


def _are_few(ids: int, x: Value) -> bool:
    return bool(ids * _ROWS_FOR_AN_ID <= x.shape[0])


def _most_layers(table: Value) -> int:
    return int(np.clip(math.prod(table.shape) // _ELEMENTS_FOR_A_LAYER, *_LAYERS))


def _is_lookup(node: Node) -> bool:
    return node.op == "Gather" and not node.attrs.get("batch") and is_plain(node)


def _keeps(node: Node, number: np.ndarray) -> bool:
    """Whether the node gives the number back, when it is all that an array holds."""
    return node.op in ("Broadcast", "Reshape", "Max", "Min") or (node.op == "Sum" and bool(number == 0))


def _combined(node: Node, inputs: Sequence[_Mostly | None]) -> _Mostly | None:
    known = [*filter(None, inputs)]
    scatters = tuple(dict.fromkeys(scatter for each in known for scatter in each.scatters))
    if len(scatters) > _MOST_SCATTERS:
        return None
    if node.op == "Where" and not inputs[0] and len(known) == 2 and known[0].rest.tobytes() == known[1].rest.tobytes():
        return _Mostly(known[0].rest, scatters) if scatters else None
    if len(known) < len(inputs):
        return None
    if _keeps(node, known[0].rest):
        return _Mostly(known[0].rest, scatters)
    if OPS[node.op].axes is broadcast_axes:
        with np.errstate(all="ignore"), suppress(ValueError):  # the step reports it, with the user's line
            return _Mostly(np.asarray(bind(node.op, *(each.rest for each in known), **node.attrs)), scatters)
    return None


def _passed_on(node: Node, k: int, number: np.ndarray) -> Value | None:
    """The input that the node gives unchanged, if its input `k` is this number."""
    if node.op == "Where":
        return node.inputs[1 if number else 2] if k == 0 else None
    lowest, highest = limits(number.dtype)
    neutral = {"Add": 0, "Sub": 0 if k else None, "Maximum": lowest, "Minimum": highest}.get(node.op)
    return node.inputs[1 - k] if neutral is not None and number == neutral else None
