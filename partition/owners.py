"""Ids that name the example of each ragged value, `np.repeat(np.arange(batch), lengths)`, only mark its runs.

To read or to sum by them is to repeat or to sum by run, which each replica can do for its own examples alone.
"""

from collections.abc import Sequence

import numpy as np

from sparcel.graph.ir import Graph, Node, Value, copy_node, rebuild
from sparcel.graph.simplify import constant, simplify

_BY_RUN = {"Gather": ("Repeat", 0), "Scatter": ("SegmentSum", 2), "ScatterMax": ("SegmentMax", 2)}  # and the operand


def by_runs(graph: Graph) -> Graph:
    checks = (node for node in graph.nodes if node.op == "CheckIds" and node.attrs.get("padding") is None)
    lengths = {node.outputs[0]: ids.inputs[1] for node in checks if _repeats_positions(ids := node.inputs[0].node)}
    found = {node for node in graph.nodes if node.op in _BY_RUN and _is_by_example(node, lengths.get(node.inputs[1]))}

    def rewrite(new: Graph, node: Node, inputs: list[Value]) -> Sequence[Value] | None:
        if node not in found:
            return None
        (op, rows), counts = _BY_RUN[node.op], new[lengths[node.inputs[1]].node.name].outputs[0]
        return copy_node(new, node, [inputs[rows], counts], op=op, attrs={}).outputs

    return simplify(rebuild(graph, rewrite)) if found else graph


def _is_by_example(node: Node, counts: Value | None) -> bool:
    is_plain = not (node.attrs.get("batch") or node.control)
    return is_plain and counts is not None and node.inputs[0].shape[:1] == counts.shape


def _repeats_positions(node: Node) -> bool:
    if node.op != "Repeat":
        return False
    positions, counts = constant(node.inputs[0]), node.inputs[1]
    is_of_a_ragged = counts.shape == (counts.node.attrs.get("examples", -1),)
    return is_of_a_ragged and positions is not None and np.array_equal(positions, range(counts.shape[0]))
