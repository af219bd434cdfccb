"""Pool rows beside a table that lives on one device, so that a bag travels as one row, and so does its gradient.

the table's device:   CheckIds -> Gather -> Mul -> Sum               Broadcast -> Mul -> Deal -> SparseApply
                                                    |                    ^
a replica:                                          +--> the model ------+
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from sparcel.graph.alignment import REDUCTIONS
from sparcel.graph.ir import Graph, Node, Value, needed_inputs, results
from sparcel.graph.ops.elementwise import broadcast_axes
from sparcel.graph.ops.lookup import SEGMENTS
from sparcel.graph.ops.update import merged_for
from sparcel.graph.registry import OPS
from sparcel.partition.emitter import Duplicated
from sparcel.partition.sizes import Sizes

_WORTH_MOVING = 2  # how many times fewer bytes must travel, since the table's device then works for every replica
_LIGHT = (*REDUCTIONS, *SEGMENTS, "Repeat", "Reshape", "Broadcast")
_Way = Iterator[tuple[Node, Value, Sequence[Value]]]  # each node, the value beyond it, and its other operands


class Pool(NamedTuple):
    """If the `nodes` run on the table's device, `nbytes` travel."""

    nodes: Sequence[Node]
    nbytes: float


class Pools:
    """The nodes named in `fixed` stay where they are."""

    def __init__(self, graph: Graph, sizes: Sizes, fixed: Collection[str] = ()) -> None:
        self.sizes, self._fixed = sizes, fixed
        self._readers: dict[Value, list[Node | None]] = defaultdict(list, {value: [None] for value in results(graph)})
        merges = merged_for(graph)  # each reads what its update does, and where that runs
        for node in graph.nodes:
            for value in () if node in merges else needed_inputs(node):
                self._readers[value].append(node)

    def after(self, rows: Value) -> Pool:
        """What shrinks the rows that were looked up."""
        return self._pool(rows, self._onwards(rows))

    def before(self, gradients: Sequence[Value], merged: float) -> Pool | None:
        """What spreads these gradients over their rows, unless it is better to send so many `merged` bytes."""
        parts = [self._pool(rows, self._backwards(rows)) for rows in gradients]
        pool = Pool([node for part in parts for node in part.nodes], sum(part.nbytes for part in parts))
        return pool if pool.nodes and pool.nbytes * _WORTH_MOVING <= merged else None

    def _only_reader(self, value: Value) -> Node | None:
        return self._readers[value][0] if len(self._readers[value]) == 1 else None

    def _may_move(self, node: Node) -> bool:
        return not node.device and node.name not in self._fixed

    def _onwards(self, value: Value) -> _Way:
        while (node := self._only_reader(value)) and _is_light(node):
            others, value = [other for other in needed_inputs(node) if other is not value], node.outputs[0]
            yield node, value, others

    def _backwards(self, value: Value) -> _Way:
        while self._only_reader(value) and _is_light(node := value.node):
            value, *others = sorted(needed_inputs(node), key=self._travels, reverse=True)
            yield node, value, others

    def _pool(self, rows: Value, way: _Way) -> Pool:
        """As few nodes along the way as will do."""
        nodes, aside, most = [], 0, self._travels(rows) / _WORTH_MOVING
        for node, beyond, others in way:
            nodes.append(node)
            aside += sum(map(self._travels, others))
            if aside >= most or not self._may_move(node) or node.region != rows.node.region:
                break
            if aside + self._travels(beyond) <= most:
                return Pool(nodes, aside + self._travels(beyond))
        return Pool((), self._travels(rows))

    def _travels(self, value: Value) -> int:
        return self.sizes.nbytes(value) * (value.node.op not in ("Const", "Iota"))


def pool(duplicated: Duplicated) -> Duplicated:
    graph, lanes, tied = duplicated.graph, duplicated.lanes, {name for tie in duplicated.ties for name in tie}
    tables = defaultdict[Value, list[Node]](list)  # with their lookups and updates
    for node in graph.nodes:
        serves_every_replica = node.name in tied and node.name not in lanes
        if serves_every_replica and node.op in ("Gather", "SparseApply"):
            tables[node.inputs[0]].append(node)
    if not tables:
        return duplicated
    pools, moved = Pools(graph, Sizes([graph]), tied), dict[str, str]()
    for served in tables.values():
        moved |= {other.name: served[0].name for node in served for other in _pooled_for(node, pools)}
    left = {name: lane for name, lane in lanes.items() if name not in moved}
    return replace(duplicated, lanes=left, ties=[*duplicated.ties, *moved.items()])


def _pooled_for(node: Node, pools: Pools) -> Iterator[Node]:
    if node.op == "Gather":
        yield from pools.after(node.outputs[0]).nodes
        return
    parts = node.inputs[-1].node.inputs  # of its `aggr_concat`
    for part in parts[0].node.inputs[1::2] if parts[0].node.op == "MergeRows" else parts:
        if part.node.op == "Deal" and (found := pools.before(part.node.inputs[1::2], pools.sizes.nbytes(part))):
            yield from (part.node, *found.nodes)


def _is_light(node: Node) -> bool:
    """Whether it is no more work than copying the rows would be."""
    if node.op == "Contract":
        most_axes = max(len(value.shape) for value in (*node.inputs, *node.outputs))
        return len({*node.attrs["left"], *node.attrs["right"]}) == most_axes
    return node.op in _LIGHT or (OPS[node.op].axes is broadcast_axes and OPS[node.op].exact)
