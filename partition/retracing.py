"""For passes that write their replacements in NumPy."""

from collections.abc import Callable, Collection, Sequence

from sparcel.graph.ir import Graph, Node, Value, copy_node, rebuild
from sparcel.graph.recorder import Recorder, recording, scope
from sparcel.graph.simplify import simplify
from sparcel.graph.tracer import lift, traced
from sparcel.graph.types import Array

Copies = Callable[[Value], Array]  # an earlier value of the old graph, in the new one


def is_plain(node: Node) -> bool:
    """Whether nothing says where or when it runs."""
    return not (node.device or node.region or node.control)


def retraced(graph: Graph, nodes: Collection[Node], replacement: Callable[[Node, Copies], Array]) -> Graph:
    """The graph with something else in place of these plain nodes, which have one output each."""
    copies: dict[Value, Value] = {}

    def rewrite(new: Graph, node: Node, inputs: list[Value]) -> Sequence[Value] | None:
        copies.update(zip(node.inputs, inputs, strict=True))
        if node not in nodes:
            return None
        with recording(Recorder(new)), scope(prefix=f"{node.name}/", source=node.source):
            made = lift(replacement(node, lambda value: traced(copies[value])))
        return [copy_node(new, made.node, made.node.inputs, name=node.name).outputs[made.port]]  # for `explain`

    return simplify(rebuild(graph, rewrite)) if nodes else graph
