"""Ids that name the example of each ragged value, `np.repeat(np.arange(batch), lengths)`, only mark its runs.

To read or to sum by them is to repeat or to sum by run, which each replica can do for its own examples alone.
"""

import numpy as np

from sparcel.graph.ir import Graph, Node
from sparcel.graph.simplify import constant
from sparcel.graph.tracer import bind
from sparcel.graph.types import Array
from sparcel.partition.retracing import Copies, is_plain, retraced

_BY_RUN = {"Gather": ("Repeat", 0), "Scatter": ("SegmentSum", 2), "ScatterMax": ("SegmentMax", 2)}  # and the operand


def by_runs(graph: Graph) -> Graph:
    checks = (node for node in graph.nodes if node.op == "CheckIds" and node.attrs.get("padding") is None)
    lengths = {node.outputs[0]: ids.inputs[1] for node in checks if _repeats_positions(ids := node.inputs[0].node)}

    def is_by_example(node: Node) -> bool:
        counts = lengths.get(node.inputs[1])
        return counts is not None and node.inputs[0].shape[:1] == counts.shape and not node.attrs.get("batch")

    def replacement(node: Node, copy: Copies) -> Array:
        op, rows = _BY_RUN[node.op]
        return bind(op, copy(node.inputs[rows]), copy(lengths[node.inputs[1]]))

    found = {node for node in graph.nodes if node.op in _BY_RUN and is_plain(node) and is_by_example(node)}
    return retraced(graph, found, replacement)


def _repeats_positions(node: Node) -> bool:
    if node.op != "Repeat":
        return False
    positions, counts = constant(node.inputs[0]), node.inputs[1]
    is_of_a_ragged = counts.shape == (counts.node.attrs.get("examples", -1),)
    return is_of_a_ragged and positions is not None and np.array_equal(positions, range(counts.shape[0]))
