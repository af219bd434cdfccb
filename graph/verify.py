"""The checker for graphs, whether a pass made them or a file holds them."""

import math
from collections.abc import Callable, Mapping
from numbers import Integral, Real
from typing import Any

import numpy as np

from sparcel.graph.errors import GraphError
from sparcel.graph.initializers import DRAWN, KINDS, Initializer
from sparcel.graph.ir import Graph, Node, bodies_of, infer, results
from sparcel.graph.types import is_supported, type_of

MAX_RANK = 64  # NumPy's
MAX_ELEMENTS = 1 << 60  # so that NumPy can count the bytes


def verify(graph: Graph) -> None:
    """Raise GraphError unless nodes are uniquely named, in order and well typed, in subgraphs too."""
    seen: set[Node] = set()
    for node in graph.nodes:
        if graph[node.name] is not node:
            raise GraphError(f"two nodes are named {node.name!r}")
        for before in (*(value.node for value in node.inputs), *node.control):
            if before not in seen:
                raise GraphError(f"node {node.name!r} uses {before.name!r}, which does not come before it")
        check_attributes(node.name, node.attrs)
        if list(infer(node)) != [type_of(value) for value in node.outputs]:
            raise GraphError(f"the outputs of node {node.name!r} do not have the types that {node.op} gives")
        check_types(node)
        for body in bodies_of(node).values():
            verify(body)
        seen.add(node)
    check_ends(graph)


def check_attributes(name: str, attrs: Mapping[str, Any]) -> None:
    """Type rules assume these kinds of attribute, and never read some of them."""
    for key, attr in attrs.items():
        if key in _ATTRIBUTES and not _ATTRIBUTES[key](attr):
            raise GraphError(f"node {name!r} has an invalid {key}: {attr!r:.80}")


def check_types(node: Node) -> None:
    for value in node.outputs:
        if not (_is_shape(value.shape) and _is_dtype(value.dtype)):
            raise GraphError(f"{value.name!r} has a type that no array can have: {type_of(value)!s:.80}")


def check_ends(graph: Graph) -> None:
    """What the graph takes, gives and updates."""
    for value in (*graph.inputs, *results(graph)):
        if value.node.name not in graph or graph[value.node.name] is not value.node:
            raise GraphError(f"{value.name!r} is not a value of this graph")
    inputs = {value.node for value in graph.inputs}
    for node in graph.nodes:
        if node.op != "Imported" and (node in inputs) != (node.op in ("Input", "_Arg")):
            raise GraphError(f"the graph's inputs are wrong about the {node.op} node {node.name!r}")
    for name, value in graph.updates.items():
        if graph[name].op != "Variable" or type_of(graph[name].outputs[0]) != type_of(value):
            raise GraphError(f"{name!r} is updated, but is not a variable of type {type_of(value)}")


def _is_whole(x: Any) -> bool:
    return type(x) is int or isinstance(x, np.integer)


def _is_count(x: Any) -> bool:
    return _is_whole(x) and 0 <= x <= MAX_ELEMENTS


def _are_counts(x: Any) -> bool:
    return isinstance(x, (tuple, list)) and all(map(_is_count, x))


def _is_shape(x: Any) -> bool:
    """An imported value's may be unknown, and so may its dtype."""
    if not isinstance(x, tuple) or len(x) > MAX_RANK:
        return x is None
    return all(n is None or _is_count(n) for n in x) and math.prod(int(n or 1) for n in x) <= MAX_ELEMENTS


def _is_dtype(x: Any) -> bool:
    return x is None or (isinstance(x, np.dtype) and is_supported(x))


def _is_first_value(x: Any) -> bool:
    if not isinstance(x, Initializer):
        return x is None or isinstance(x, (np.ndarray, np.generic))
    drawn = x.kind in DRAWN
    typed = _are_counts(x.shape) and isinstance(x.dtype, np.dtype) and (x.dtype.kind == "f" or not drawn)
    numeric = all(isinstance(number, (Real, np.bool_)) for number in (x.offset, x.scale))
    return x.kind in KINDS and typed and numeric and isinstance(x.path, str) and isinstance(x.key, Integral)


# An attribute's name means the same in every op.
_ATTRIBUTES: dict[str, Callable[[Any], bool]] = {
    **dict.fromkeys(("feed", "variable", "lengths", "follows", "message"), lambda x: isinstance(x, str)),
    **dict.fromkeys(("axis", "batch", "copy", "examples", "expected", "index", "k", "key", "peer"), _is_count),
    **dict.fromkeys(("axes", "row", "sizes"), _are_counts),
    **dict.fromkeys(("start", "stop"), _is_whole),
    **dict.fromkeys(("shards", "step"), lambda x: _is_count(x) and x > 0),
    **dict.fromkeys(("adds", "frozen", "mean", "optional"), lambda x: type(x) is bool),
    "padding": lambda x: x is None or _is_whole(x),
    "rows": lambda x: _are_counts(x) and len(x) == 2 and x[0] <= x[1],
    "shard": lambda x: _are_counts(x) and len(x) == 2 and x[0] < x[1],
    "shape": _is_shape,
    "dtype": _is_dtype,
    "init": _is_first_value,
}
