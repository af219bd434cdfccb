"""What a device holds at its peak: variables, slots, constants and its program, live values and channel buffers."""

import heapq
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from sparcel.graph.by_address import gives_rows
from sparcel.graph.ir import Graph, Node, Value, results
from sparcel.graph.memory import MOST_IDS_AT_ONCE, last_uses
from sparcel.graph.registry import OPS
from sparcel.graph.types import shard_shape
from sparcel.partition.costs import Costs
from sparcel.partition.sizes import is_collected
from sparcel.partition.strategy import Home

_LARGEST = 4
_KEPT_ALIVE = 64  # more owners than this are not followed, so that a long chain of values takes linear time
_ADDRESS_BYTES = 8
_REGROWN = 2  # what a loop collects is copied to a larger buffer whenever that is full
_NODE_BYTES = 3 << 10  # its objects, its kernel and its share of compiled code
_COMPILING_BYTES = 2 << 20  # for the code of a matrix product, which is made in the middle of the first step
_MERGING_BYTES = 60  # for each id of the gradients that are merged together
_TOY_BYTES = 4 << 20  # no process is this small, so a lower limit is a trial, and is meant for the arrays alone
_LOADING_BYTES = 8 << 20  # first values arrive in blocks, whose buffers a device keeps
PARTS = ("variables", "slots", "constants", "values", "buffers")
_HELD_ELSEWHERE = ("Variable", "Const", "Input", "Recv")


class Item(NamedTuple):
    nbytes: int
    kind: str
    name: str
    source: str | None = None


@dataclass(frozen=True)
class Footprint:
    """`parts` has the bytes of each kind."""

    parts: Mapping[str, int]
    largest: Sequence[Item]

    @property
    def total(self) -> int:
        return sum(self.parts.values())


def residents(variables: Mapping[str, Node], homes: Mapping[str, Home], devices: int) -> list[list[Item]]:
    """The pieces of variables on each device, whether or not a step reads them."""
    found: list[list[Item]] = [[] for _ in range(devices)]
    for name, home in homes.items():
        if node := variables.get(name):
            value, shards = node.outputs[0], home.shards
            kind = "slots" if "follows" in node.attrs else "variables"
            for piece, device in enumerate(home.devices):
                count = math.prod(shard_shape(value.shape, piece % shards, shards))
                found[device].append(Item(count * value.dtype.itemsize, kind, name))
    return found


def footprint(graph: Graph, costs: Costs, resident: Sequence[Item]) -> Footprint:
    nbytes = costs.sizes.nbytes
    items = [*resident, *(Item(n, "values", v.name, v.node.source) for v, n in live_at_peak(graph, costs).items())]
    for node in graph.nodes:
        if node.op == "Const":
            items.append(Item(node.attrs["value"].nbytes, "constants", node.name, node.source))
        elif node.op in ("Send", "Recv"):
            items.append(Item(sum(map(nbytes, node.inputs or node.outputs)), "buffers", node.name))
    items.append(Item(2 * sum(map(nbytes, graph.inputs)), "buffers", "two batches"))
    items.append(Item(sum(map(nbytes, graph.outputs)), "buffers", "outputs"))
    items.append(Item(min(_LOADING_BYTES, sum(item.nbytes for item in resident) // 32), "buffers", "loading"))
    ids = [*map(costs.merged_ids, graph.nodes)]
    merging = _MERGING_BYTES * max([min(sum(ids), MOST_IDS_AT_ONCE), *ids])
    beyond_toy = max(0, sum(item.nbytes for item in items) + merging - _TOY_BYTES)
    has_products = any(node.op == "Contract" and node not in costs.loops for node in graph.nodes)
    program = _NODE_BYTES * len(graph.nodes) + _COMPILING_BYTES * has_products
    items.append(Item(min(program, beyond_toy), "constants", "program"))
    items.append(Item(min(merging, beyond_toy), "buffers", "merging ids"))
    parts = dict.fromkeys(PARTS, 0)
    for item in items:
        parts[item.kind] += item.nbytes
    return Footprint(parts, heapq.nlargest(_LARGEST, items, key=lambda item: item.nbytes))


def live_at_peak(graph: Graph, costs: Costs) -> dict[Value, int]:
    """The computed values that are alive when they take most room, with their bytes."""
    own, borrowed = _memory_of(graph, costs)

    def held(values: Sequence[Value]) -> list[Value]:
        return [owner for value in values for owner in borrowed.get(value, (value,))]

    steps = [(held(node.inputs), node.outputs) for node in graph.nodes]
    dying = last_uses(steps, held(results(graph)))
    live = peak = when = 0
    for step, (node, dead) in enumerate(zip(graph.nodes, dying, strict=True)):
        for value in node.outputs:
            live += own.get(value, 0)
        if live > peak:
            peak, when = live, step
        for value in dead:
            live -= own.get(value, 0)
    gone = {value for dead in dying[:when] for value in dead}
    return {v: own[v] for node in graph.nodes[: when + 1] for v in node.outputs if v in own and v not in gone}


def _memory_of(graph: Graph, costs: Costs) -> tuple[dict[Value, int], dict[Value, Sequence[Value]]]:
    """Each value's own bytes, and for one that points into others, all the values that it keeps alive."""
    own: dict[Value, int] = {}
    borrowed: dict[Value, Sequence[Value]] = {}
    for node in graph.nodes:
        if node.op in _HELD_ELSEWHERE or not node.outputs:
            continue
        if is_collected(node):
            own[node.outputs[0]] = _REGROWN * costs.sizes.nbytes(node.outputs[0])
            continue
        by_address = node.op == "SparseApply" or gives_rows(node)
        sources = node.inputs[:1] if OPS[node.op].view else node.inputs
        is_view = OPS[node.op].view and not (node.op == "Reshape" and node in costs.copied)
        if not (by_address or is_view or node.outputs[0] in costs.unwritten):
            for value in node.outputs:
                own[value] = costs.sizes.nbytes(value)
            continue
        kept = [*dict.fromkeys(v for value in sources for v in borrowed.get(value, (value,)) if v in own)]
        for value in node.outputs:
            if by_address:
                own[value] = costs.sizes.nbytes(value) * (value in costs.written_out) + _addresses(node, value, costs)
            elif node in costs.copied:  # by the loop that reads it, so what it views is still alive
                own[value] = costs.sizes.nbytes(value)
            if node.op == "Repeat" and node.attrs.get("mean"):  # its rows lie in a divided copy
                own[value] += costs.sizes.nbytes(node.inputs[0])
            else:
                borrowed[value] = [value, *kept[-_KEPT_ALIVE:]]
    return own, borrowed


def _addresses(node: Node, value: Value, costs: Costs) -> int:
    shape = costs.sizes.shape(value)
    return _ADDRESS_BYTES * (costs.merged_ids(node) if node.op == "SparseApply" else math.prod(shape[:-1] or shape))
