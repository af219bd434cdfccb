"""Compute a product only as far as its slices reach, such as the gradient of embeddings joined with plain inputs.

This comes after duplication, because a slice of an operand would keep it from being split along that axis.
"""

from collections.abc import Sequence
from dataclasses import replace

from sparcel.graph.ir import Graph, Node, Value, copy_node, rebuild, results, unused
from sparcel.graph.ops.movement import along, bounds_along
from sparcel.partition.emitter import Duplicated


def narrow(duplicated: Duplicated) -> Duplicated:
    graph, origins, ties = duplicated.graph, dict(duplicated.origins), list(duplicated.ties)
    readers: dict[Node, list[Node]] = {node: [] for node in graph.nodes if node.op == "Contract"}
    for node in graph.nodes:
        for value in node.inputs:
            readers.get(value.node, []).append(node)
    whole = {value.node for value in results(graph)}
    cuts = {node: cut for node in readers if node not in whole and (cut := _cut(node, readers[node]))}

    def rewrite(new: Graph, node: Node, inputs: list[Value]) -> Sequence[Value] | None:
        def sliced(x: Value, labels: Sequence[int], label: int, span: range) -> Value:
            ranges, name = along(labels.index(label), len(labels), span.start, span.stop), f"{node.name}/operand"
            made = copy_node(new, node, [x], op="Slice", attrs={"ranges": ranges}, name=unused(name, graph))
            ties.append((made.name, node.name))
            origins[made.name] = origins[node.name]
            return made.outputs[0]

        if node in cuts:
            axis, span = cuts[node]
            label, sides = node.attrs["out"][axis], zip(inputs, (node.attrs["left"], node.attrs["right"]), strict=True)
            inputs = [sliced(x, labels, label, span) if label in labels else x for x, labels in sides]
            return copy_node(new, node, inputs).outputs
        if node.op == "Slice" and node.inputs[0].node in cuts:
            (axis, span), ranges = cuts[node.inputs[0].node], list(node.attrs["ranges"])
            read = bounds_along(node, axis)
            ranges[axis] = (read.start - span.start, read.stop - span.start, read.step)
            return copy_node(new, node, inputs, attrs={"ranges": tuple(ranges)}).outputs
        return None

    return replace(duplicated, graph=rebuild(graph, rewrite), origins=origins, ties=ties) if cuts else duplicated


def _cut(product: Node, readers: Sequence[Node]) -> tuple[int, range] | None:
    """An axis of which only a part is read, and that part."""
    if any(node.op != "Slice" for node in readers) or any(node.control for node in (product, *readers)):
        return None
    if any(None in value.shape for value in product.inputs):
        return None
    for axis, size in enumerate(product.outputs[0].shape if readers else ()):
        reads = [bounds_along(node, axis) for node in readers]
        span = range(min(read.start for read in reads), max(read.stop for read in reads))
        if len(span) < size and all(read and read.step > 0 for read in reads):
            return axis, span
    return None
