"""Slices that are pasted into zeros until they fill an axis, as the gradient of a split is, become one Concat.

This comes after duplication, because a Paste can stay in pieces along that axis where a Concat cannot.
"""

from collections.abc import Sequence
from dataclasses import replace

from sparcel.graph.ir import Graph, Node, Value, copy_node, rebuild
from sparcel.graph.ops.movement import bounds_along
from sparcel.partition.emitter import Duplicated


def join(duplicated: Duplicated) -> Duplicated:
    """It leaves the nodes that it replaces for `aggregate` to drop."""
    pastes = [node for node in duplicated.graph.nodes if node.op == "Paste"]
    last = set(pastes) - {node.inputs[1].node for node in pastes}
    fills = {node: fill for node in last if (fill := _fill(node))}

    def rewrite(new: Graph, node: Node, inputs: list[Value]) -> Sequence[Value] | None:
        if node not in fills:
            return None
        axis, writes = fills[node]
        parts = [inputs[0] if write is node else new[write.name].inputs[0] for write in writes]
        return copy_node(new, node, parts, op="Concat", attrs={"axis": axis}).outputs

    return replace(duplicated, graph=rebuild(duplicated.graph, rewrite)) if fills else duplicated


def _fill(last: Node) -> tuple[int, list[Node]] | None:
    """The axis that the writes up to this one fill, each element once, and the writes in their order along it."""
    writes = [last]
    while writes[-1].op == "Paste":
        writes.append(writes[-1].inputs[1].node)
    if writes[-1].op != "Unslice" or any(node.control or None in v.shape for node in writes for v in node.inputs):
        return None
    axes = {axis for node in writes for axis, bounds in enumerate(node.attrs["ranges"]) if bounds}
    if len(axes) != 1:
        return None
    (axis,) = axes
    writes.sort(key=lambda node: bounds_along(node, axis).start)
    spans = [bounds_along(node, axis) for node in writes]
    meet = [0, *(span.stop for span in spans)] == [*(span.start for span in spans), last.outputs[0].shape[axis]]
    return (axis, writes) if meet and all(span.step == 1 for span in spans) else None
