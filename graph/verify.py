"""The checker for graphs."""

from sparcel.graph.errors import GraphError
from sparcel.graph.ir import Graph, Node, infer, results
from sparcel.graph.types import type_of


def verify(graph: Graph) -> None:
    """Raise GraphError unless nodes are uniquely named, in order and well typed, in subgraphs too."""
    seen: set[Node] = set()
    for node in graph.nodes:
        if graph[node.name] is not node:
            raise GraphError(f"two nodes are named {node.name!r}")
        for before in (*(value.node for value in node.inputs), *node.control):
            if before not in seen:
                raise GraphError(f"node {node.name!r} uses {before.name!r}, which does not come before it")
        if list(infer(node)) != [type_of(value) for value in node.outputs]:
            raise GraphError(f"the outputs of node {node.name!r} do not have the types that {node.op} gives")
        for attr in node.attrs.values():
            if isinstance(attr, Graph):
                verify(attr)
        seen.add(node)
    for value in (*graph.inputs, *results(graph)):
        if value.node not in seen:
            raise GraphError(f"{value.name!r} is not a value of this graph")
    for name, value in graph.updates.items():
        if graph[name].op != "Variable" or type_of(graph[name].outputs[0]) != type_of(value):
            raise GraphError(f"{name!r} is updated, but is not a variable of type {type_of(value)}")
