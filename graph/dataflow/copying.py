"""Copying nodes from one graph into another while some are replaced."""

from collections.abc import Iterable, Sequence
from typing import Any

from sparcel.graph.bodies import with_results
from sparcel.graph.dataflow.order import needed
from sparcel.graph.ir import Graph, Node, Value, add_node, copy_node, unused


class Copy:
    """A graph in the making, with what stands in it for each value and node of the `original`."""

    def __init__(self, original: Graph) -> None:
        self.original, self.graph = original, Graph()
        self.values: dict[Value, Value] = {}
        self.nodes: dict[Node, Node] = {}  # for control edges

    def control(self, nodes: Iterable[Node]) -> list[Node]:
        """An argument is there before anything runs, so an edge from one says nothing."""
        return list(dict.fromkeys(self.nodes[node] for node in nodes if not _is_argument(self.nodes[node])))

    def copy(self, node: Node, inputs: Iterable[Value] | None = None, control: Iterable[Node] = ()) -> None:
        inputs = [self.values[value] for value in (node.inputs if inputs is None else inputs)]
        self.nodes[node] = copy_node(self.graph, node, inputs, control=self.control([*node.control, *control]))
        self.values.update(zip(node.outputs, self.nodes[node].outputs, strict=True))

    def forward(self, node: Node, value: Value, named: bool = False) -> None:
        """Let `node` pass `value` on. An Identity keeps its device and control edges, and its name if asked."""
        control = self.control(node.control)
        if named or control or node.device:
            value = copy_node(self.graph, node, [value], op="Identity", attrs={}, control=control).outputs[0]
        self.nodes[node] = value.node
        self.values.update(dict.fromkeys(node.outputs[: 2 if node.op == "Switch" else 1], value))

    def add(self, op: str, inputs: Iterable[Value], name: str, device: str | None = None, /, **attrs: Any) -> Node:
        return add_node(self.graph, op, inputs, attrs, name=unused(name, self.original), device=device)

    def arguments(self, likes: Sequence[Value]) -> list[Value]:
        made = [self.add("_Arg", (), f"_Arg_{k}", index=k, shape=x.shape, dtype=x.dtype) for k, x in enumerate(likes)]
        self.graph.inputs = [node.outputs[0] for node in made]
        return [*self.graph.inputs]

    def finished(self, outputs: Sequence[Value] | None = None) -> Graph:
        """The copy, with the original's inputs, outputs and updates."""
        self.graph.inputs = [self.values[value] for value in self.original.inputs if value in self.values]
        self.graph.outputs = [self.values[value] for value in (self.original.outputs if outputs is None else outputs)]
        self.graph.updates = {name: self.values[value] for name, value in self.original.updates.items()}
        return self.graph


def _is_argument(node: Node) -> bool:
    while node.op == "Identity" and not node.control:
        node = node.inputs[0].node
    return node.op == "_Arg"


def pruned(graph: Graph, outputs: Sequence[Value]) -> Graph:
    """What `outputs` and the updates need. A subgraph keeps all its arguments."""
    variables = [graph[name].outputs[0] for name in graph.updates]
    arguments = [value for value in graph.inputs if value.node.op == "_Arg"]
    new = Copy(graph)
    for node in needed(graph, [*outputs, *graph.updates.values(), *variables, *arguments]):
        new.copy(node)
    return new.finished(outputs)


def as_subgraph(graph: Graph) -> Graph:
    """What the outputs need, with a `_Retval` node for each."""
    graph = pruned(graph, graph.outputs)
    return with_results(graph, graph.outputs)
