"""A few positions from either end of a sort, as in `np.argsort(-scores)[:, :10]`, need no sort."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from sparcel.graph.ir import Graph, Node, Value, computed, needed_inputs, results
from sparcel.graph.ops.movement import slices
from sparcel.graph.tracer import bind
from sparcel.graph.types import Array
from sparcel.partition.retracing import Copies, is_plain, retraced

_VALUES_FOR_A_RANK = 32  # with fewer, a sort is about as quick


def without_sorts(graph: Graph) -> Graph:
    ranks: dict[Value, tuple[Value, range]] = {}  # the values that were sorted, and which of their ranks it holds
    for node in filter(is_plain, graph.nodes):
        if node.op == "ArgSort" and (x := node.inputs[0]).dtype.kind == "f" and x.shape[-1]:
            ranks[node.outputs[0]] = x, range(x.shape[-1])
        elif node.op == "Slice" and node.inputs[0] in ranks and not any(node.attrs["ranges"][:-1]):
            x, held = ranks[node.inputs[0]]
            if held := held[slices(node.attrs["ranges"])[-1]]:
                ranks[node.outputs[0]] = x, held
    if not ranks:
        return graph
    readers = (node for node in computed(graph) if ranks.keys().isdisjoint(node.outputs))
    used, wanted = {*results(graph), *(y for node in readers for y in needed_inputs(node))}, defaultdict(list)
    for y in filter(used.__contains__, ranks):
        wanted[ranks[y][0]].append(y)
    counts = {x: _count(x, (ranks[y][1] for y in ys)) for x, ys in wanted.items()}

    def replacement(node: Node, copy: Copies) -> Array:
        x, held = ranks[node.outputs[0]]
        if counts[x] > 0:  # float64 has room to put NaN beyond infinity
            wide = np.minimum(copy(x).astype(np.float64), np.finfo(np.float64).max)
            return _at(bind("TopK", np.where(np.isnan(wide), -np.inf, -wide), k=counts[x]), held)
        last = x.shape[-1] - 1  # backwards, since ties go to the lower position
        best = last - bind("TopK", copy(x)[..., ::-1], k=-counts[x])
        return _at(best, range(last - held.start, last - held.stop, -held.step))

    return retraced(graph, {y.node for x, ys in wanted.items() for y in ys if counts[x]}, replacement)


def _count(x: Value, wanted: Iterable[range]) -> int:
    """How many ranks to find: from the start, or if negative, from the end. It is 0 if only a sort will do."""
    ends, size = [end for ranks in wanted for end in (ranks[0], ranks[-1])], int(x.shape[-1])
    if x.dtype != np.float64 and (max(ends) + 1) * _VALUES_FOR_A_RANK <= size:
        return max(ends) + 1
    return min(ends) - size if (size - min(ends)) * _VALUES_FOR_A_RANK <= size else 0


def _at(positions: Array, ranks: range) -> Array:
    return positions[..., ranks.start : ranks.stop if ranks.stop >= 0 else None : ranks.step]
