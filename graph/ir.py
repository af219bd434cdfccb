"""The graph: nodes in dependency order, each with typed outputs."""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from sparcel.graph.errors import GraphError, at, printable
from sparcel.graph.registry import OPS
from sparcel.graph.types import Shape, Type, type_of

_MOST_COMPARED = 64  # larger constants count as equal only if they are one object


class Value:
    """One output of a node."""

    __slots__ = ("dtype", "node", "port", "shape")

    def __init__(self, node: Node, port: int, shape: Shape, dtype: np.dtype) -> None:
        self.node, self.port, self.shape, self.dtype = node, port, shape, dtype

    @property
    def name(self) -> str:
        return f"{self.node.name}:{self.port}" if self.port else self.node.name

    def __repr__(self) -> str:
        return f"<{self.name}: {type_of(self)}>"


class Node:
    """One application of an op. `device` is the device asked for; `source` is the user's line."""

    __slots__ = ("attrs", "control", "device", "inputs", "name", "op", "outputs", "region", "source")

    name: str
    op: str
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    control: tuple[Node, ...]
    attrs: Mapping[str, Any]
    device: str | None
    source: str | None
    region: Any  # the branch or loop body that it stands in, while those are opened for partitioning

    def __repr__(self) -> str:
        arguments = [value.name for value in self.inputs] + [f"^{node.name}" for node in self.control]
        arguments += [f"{key}={_brief(value)}" for key, value in self.attrs.items()]
        types = ", ".join(str(type_of(value)) for value in self.outputs)
        pin = f" on {self.device}" if self.device else ""
        return printable(f"{self.name}: {types} = {self.op}({', '.join(arguments)}){pin}")


class Graph:
    """A pure computation. `updates` maps the names of Variable nodes to their next values."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.inputs: list[Value] = []
        self.outputs: list[Value] = []
        self.updates: dict[str, Value] = {}
        self._by_name: dict[str, Node] = {}
        self._suffixes: dict[str, int] = {}

    def __getitem__(self, name: str) -> Node:
        if name not in self._by_name:
            raise GraphError(f"the graph has no node named {name!r}")
        return self._by_name[name]

    def __contains__(self, name: object) -> bool:
        return name in self._by_name

    def __str__(self) -> str:
        lines = [repr(node) for node in self.nodes]
        lines += [f"update {name} = {value.name}" for name, value in self.updates.items()]
        return printable("\n".join([*lines, f"return {', '.join(value.name for value in self.outputs)}"]))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the graph to a file that `sparcel.load` reads."""
        from sparcel.graph.codec import encode_graph, write_document

        write_document(path, "graph", encode_graph(self))

    def _add(
        self,
        op: str,
        inputs: Iterable[Value] = (),
        attrs: Mapping[str, Any] | None = None,
        *,
        name: str | None = None,
        control: Iterable[Node] = (),
        device: str | None = None,
        source: str | None = None,
        region: Any = None,
        like: Node | None = None,
    ) -> Node:
        """Types are taken from `like` where they must be the same, which spares a pass most of its time."""
        node = Node()
        node.op, node.inputs, node.attrs = op, tuple(inputs), attrs or {}
        node.control, node.device, node.source, node.region = tuple(control), device, source, region
        node.name = self._unique(name or f"{op}_{len(self.nodes)}")
        types: Iterable[Any] = like.outputs if like and _typed_alike(node, like) else infer(node)
        node.outputs = tuple([Value(node, port, type_.shape, type_.dtype) for port, type_ in enumerate(types)])
        self.nodes.append(node)
        self._by_name[node.name] = node
        if op in ("Input", "_Arg"):
            self.inputs.append(node.outputs[0])
        return node

    def _unique(self, wanted: str) -> str:
        name = wanted
        while name in self._by_name:
            self._suffixes[wanted] = self._suffixes.get(wanted, 0) + 1
            name = f"{wanted}_{self._suffixes[wanted]}"
        return name


# A function and not a method, so that building by hand stays out of the public surface.
add_node = Graph._add


def unused(name: str, graph: Graph) -> str:
    """A name for a new node that none of `graph`'s has, so that a copy of that graph keeps all its names."""
    while name in graph:
        name += "_"
    return name


def computation(node: Node, inputs: Sequence[Hashable]) -> Hashable:
    """Equal for nodes that give the same, in the same place."""
    attrs = tuple((key, _hashable(attr)) for key, attr in node.attrs.items())
    return node.op, tuple(inputs), node.device, node.region, attrs


def _hashable(attr: Any) -> Hashable:
    if isinstance(attr, np.ndarray):
        return (attr.dtype, attr.shape, attr.tobytes()) if attr.size <= _MOST_COMPARED else id(attr)
    return attr


def truncate(graph: Graph, count: int) -> None:
    """Take back every node after the first `count`."""
    for node in graph.nodes[count:]:
        del graph._by_name[node.name]
    del graph.nodes[count:]


def infer(node: Node) -> Sequence[Type]:
    if node.op not in OPS:
        raise GraphError(f"node {node.name!r} has the unknown op {node.op!r}")
    op = OPS[node.op]
    try:
        types = op.infer(*node.inputs, **node.attrs)
    except (ValueError, TypeError, IndexError) as error:
        raise GraphError(f"{node.op} node {node.name!r}: {error}{at(node.source)}") from error
    return types if op.several else (types,)


def _typed_alike(node: Node, other: Node) -> bool:
    if node.op != other.op or len(node.inputs) != len(other.inputs):
        return False
    for mine, theirs in zip(node.inputs, other.inputs, strict=True):
        if mine.shape != theirs.shape or mine.dtype is not theirs.dtype:
            return False
    return node.attrs is other.attrs or not (node.attrs or other.attrs)


def find_value(graph: Graph, fetch: Value | str) -> Value:
    """The value that `"node"`, `"node:1"` or a value of this graph stands for."""
    name = getattr(fetch, "name", fetch)
    if not isinstance(name, str):
        raise GraphError(f"{fetch!r} is neither a value of the graph nor the name of one")
    head, _, tail = name.rpartition(":")
    node, port = (graph[head], int(tail)) if name not in graph and tail.isdecimal() else (graph[name], 0)
    if port >= len(node.outputs):
        raise GraphError(f"there is no value {name!r}: node {node.name!r} has {len(node.outputs)} outputs")
    return node.outputs[port]


def ancestors(graph: Graph, values: Iterable[Value]) -> list[Node]:
    """The nodes that `values` depend on, in the graph's order."""
    closing = {node.inputs[0].node: node for node in graph.nodes if OPS[node.op].closes}
    needed, found = set[Node](), [value.node for value in values]
    while found:
        if (node := found.pop()) not in needed:
            needed.add(node)
            found += [value.node for value in node.inputs]
            found += node.control
            if node in closing:
                found.append(closing[node])
    return [node for node in graph.nodes if node in needed]


def bodies_of(node: Node) -> dict[str, Graph]:
    """The graphs among its attributes: branches, a loop's test and body, or an update's rule."""
    return {key: attr for key, attr in node.attrs.items() if isinstance(attr, Graph)}


def every_node(graph: Graph) -> list[Node]:
    """Its own, and those of bodies at any depth."""
    nodes = [*graph.nodes]
    for node in nodes:
        nodes += (inner for body in bodies_of(node).values() for inner in body.nodes)
    return nodes


def read_inputs(node: Node) -> list[Value]:
    """The inputs whose values matter, and not only their shapes."""
    unread = OPS[node.op].shape_only
    return [value for k, value in enumerate(node.inputs) if k not in unread]


def needed_inputs(node: Node) -> list[Value]:
    """Those that are read, and those that give a shape that is not known ahead."""
    unread = OPS[node.op].shape_only
    return [*dict.fromkeys(value for k, value in enumerate(node.inputs) if k not in unread or None in value.shape)]


def computed(graph: Graph) -> list[Node]:
    """The nodes that must run, in order: not those that only lend their fixed shape."""
    needed = {value.node for value in results(graph)}
    for node in reversed(graph.nodes):
        if node in needed or OPS[node.op].closes:
            needed.update([node, *node.control, *(value.node for value in needed_inputs(node))])
    return [node for node in graph.nodes if node in needed]


def results(graph: Graph) -> list[Value]:
    return [*graph.outputs, *graph.updates.values()]


def copy_node(graph: Graph, node: Node, inputs: Iterable[Value], **changes: Any) -> Node:
    """Add to `graph` a node like `node`, on other inputs."""
    op, attrs = changes.pop("op", node.op), changes.pop("attrs", node.attrs)
    fields = {"name": node.name, "device": node.device, "source": node.source, "region": node.region, **changes}
    return add_node(graph, op, inputs, attrs, like=node, **fields)


Rewrite = Callable[[Graph, Node, list[Value]], Sequence[Value] | None]


def rebuild(graph: Graph, rewrite: Rewrite | None = None, outputs: Sequence[Value] | None = None) -> Graph:
    """A copy of what the outputs and updates need.

    `rewrite(new_graph, node, new_inputs)` may give the values that stand for a node's outputs.
    """
    outputs = graph.outputs if outputs is None else outputs
    variables = [graph[name].outputs[0] for name in graph.updates]
    new, values = Graph(), dict[Value, Value]()
    for node in ancestors(graph, [*outputs, *graph.updates.values(), *variables]):
        inputs = [values[value] for value in node.inputs]
        made = rewrite(new, node, inputs) if rewrite else None
        if made is None:
            control = [values[before.outputs[0]].node for before in node.control]
            made = copy_node(new, node, inputs, control=control).outputs
        values.update(zip(node.outputs, made, strict=True))
    new.outputs = [values[value] for value in outputs]
    new.updates = {name: values[value] for name, value in graph.updates.items()}
    return new


def _brief(value: Any) -> str:
    if isinstance(value, tuple):
        return f"({', '.join(map(_brief, value))}{',' * (len(value) == 1)})"
    if isinstance(value, np.ndarray):
        return str(value.item()) if value.size == 1 else f"<{type_of(value)}>"
    return f"<graph of {len(value.nodes)} nodes>" if isinstance(value, Graph) else str(value)
