"""float16 products, sums and large extremes in float32, with one rounding at the end.

So the pieces of a sum neither round nor overflow on their own, whatever the plan. NumPy also has no BLAS for float16.
"""

from collections.abc import Sequence

import numpy as np

from sparcel.graph.alignment import is_large
from sparcel.graph.ir import Graph, Node, Value, copy_node, rebuild, unused
from sparcel.graph.simplify import simplify
from sparcel.graph.types import known_size

_SUMS, _EXTREMES = ("Contract", "Sum"), ("Max", "Min", "TopK")
_MOST_ELEMENTS = 1 << 26  # a larger table may leave no room for its copy
_SINGLE = {"dtype": np.dtype(np.float32)}


def in_singles(graph: Graph) -> Graph:
    def rewrite(new: Graph, node: Node, inputs: list[Value]) -> Sequence[Value] | None:
        def beside(inputs: Sequence[Value], **changes: object) -> Value:
            name = unused(unused(f"{node.name}/wide", graph), new)
            return copy_node(new, node, inputs, name=name, **changes).outputs[0]

        if not _is_widened(node):
            return None
        wide = [beside([x], op="Cast", attrs=_SINGLE) for x in inputs]
        if node.op == "TopK":  # which gives positions
            return copy_node(new, node, wide).outputs
        return copy_node(new, node, [beside(wide)], op="Cast", attrs={"dtype": inputs[0].dtype}).outputs

    return simplify(rebuild(graph, rewrite)) if any(map(_is_widened, graph.nodes)) else graph


def _is_widened(node: Node) -> bool:
    if node.op not in (*_SUMS, *_EXTREMES) or node.inputs[0].dtype != np.float16 or node.control:
        return False
    values = (*node.inputs, *node.outputs)
    is_worth_it = node.op in _SUMS or any(map(is_large, values))
    return is_worth_it and all(known_size(x.shape) <= _MOST_ELEMENTS for x in values)
