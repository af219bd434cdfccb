"""Slices that are pasted into zeros until they fill an axis, as the gradient of a split is, become one Concat.

This comes after duplication, because a Paste can stay in pieces along that axis where a Concat cannot.
"""

from collections.abc import Sequence
from dataclasses import replace

from sparcel.graph.ir import Graph, Node, Value, copy_node, rebuild
from sparcel.graph.pastes import filled_axis
from sparcel.partition.emitter import Duplicated


def join(duplicated: Duplicated) -> Duplicated:
    """It leaves the nodes that it replaces for `aggregate` to drop."""
    pastes = [node for node in duplicated.graph.nodes if node.op == "Paste"]
    last = set(pastes) - {node.inputs[1].node for node in pastes}
    fills = {node: fill for node in last if (fill := filled_axis(node))}

    def rewrite(new: Graph, node: Node, inputs: list[Value]) -> Sequence[Value] | None:
        if node not in fills:
            return None
        axis, writes = fills[node]
        parts = [inputs[0] if write is node else new[write.name].inputs[0] for write in writes]
        return copy_node(new, node, parts, op="Concat", attrs={"axis": axis}).outputs

    return replace(duplicated, graph=rebuild(duplicated.graph, rewrite)) if fills else duplicated
