"""A few positions from either end of a sort, as in `np.argsort(-scores)[:, :10]`, need no sort."""

import numpy as np

from sparcel.graph.ir import Graph, Node, Value
from sparcel.graph.ops.movement import slices
from sparcel.graph.tracer import bind
from sparcel.graph.types import Array
from sparcel.partition.retracing import Copies, is_plain, retraced

_SHORTEST, _SMALL_SHARE = 256, 16  # values; and how many of them for each that is wanted


def without_sorts(graph: Graph) -> Graph:
    ranks: dict[Value, tuple[Value, range]] = {}  # the values that were sorted, and which of their ranks it holds
    found = set()
    for node in filter(is_plain, graph.nodes):
        if node.op == "ArgSort" and (x := node.inputs[0]).dtype.kind == "f" and (x.shape[-1] or 0) >= _SHORTEST:
            ranks[node.outputs[0]] = x, range(x.shape[-1])
        elif node.op == "Slice" and node.inputs[0] in ranks and not any(node.attrs["ranges"][:-1]):
            x, held = ranks[node.inputs[0]]
            ranks[node.outputs[0]] = x, (held := held[slices(node.attrs["ranges"])[-1]])
            if held and (_is_near_start(x, held) or _from_end(x, held) * _SMALL_SHARE <= x.shape[-1]):
                found.add(node)

    def replacement(node: Node, copy: Copies) -> Array:
        x, held = ranks[node.outputs[0]]
        if _is_near_start(x, held):  # float64 has room to put NaN beyond infinity
            wide = np.minimum(copy(x).astype(np.float64), np.finfo(np.float64).max)
            return _at(bind("TopK", np.where(np.isnan(wide), -np.inf, -wide), k=max(held[0], held[-1]) + 1), held)
        last = x.shape[-1] - 1  # backwards, since ties go to the lower position
        best = last - bind("TopK", copy(x)[..., ::-1], k=_from_end(x, held))
        return _at(best, range(last - held.start, last - held.stop, -held.step))

    return retraced(graph, found, replacement)


def _is_near_start(x: Value, ranks: range) -> bool:
    return x.dtype != np.float64 and (max(ranks[0], ranks[-1]) + 1) * _SMALL_SHARE <= x.shape[-1]


def _from_end(x: Value, ranks: range) -> int:
    return int(x.shape[-1] - min(ranks[0], ranks[-1]))


def _at(positions: Array, ranks: range) -> Array:
    return positions[..., ranks.start : ranks.stop if ranks.stop >= 0 else None : ranks.step]
