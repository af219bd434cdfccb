"""What a user should know about a plan: where the model gave up speed or memory, and at which line."""

from collections.abc import Iterable, Iterator

import numpy as np

from sparcel.graph.errors import at
from sparcel.graph.ir import Graph, Node, Value, read_inputs
from sparcel.graph.memory import applied_in_place
from sparcel.graph.ops.elementwise import broadcast_axes
from sparcel.graph.registry import OPS


def notes(graph: Graph, fallbacks: Iterable[Node]) -> tuple[str, ...]:
    found = [
        f"{node.op} cannot run on pieces here, so it falls back to running whole{at(node.source)}" for node in fallbacks
    ]
    return tuple(dict.fromkeys([*found, *_dense(graph), *_copied(graph), *_widened(graph)]))


def _dense(graph: Graph) -> Iterator[str]:
    for node in graph.nodes:
        if node.op == "Scatter" and not node.attrs.get("batch"):
            for table in _tables_behind(node.inputs[0]):
                if table is node.inputs[0] or (table.name in graph.updates and table.dtype.kind == "f"):
                    yield f"the gradient of {table.name!r} turns dense{at(node.source)}"


def _tables_behind(value: Value) -> list[Value]:
    """The variables whose rows it holds, perhaps cast, scaled or joined."""
    found, seen = [value], {value}
    for each in found:
        node = each.node
        if node.op == "Concat" or (OPS[node.op].axes is broadcast_axes and node.op != "StopGradient"):
            alike = [x for x in read_inputs(node) if x not in seen and (node.op == "Concat" or x.shape == each.shape)]
            found += alike
            seen.update(alike)
    return [each for each in found if each.node.op == "Variable"]


def _copied(graph: Graph) -> Iterator[str]:
    in_place = applied_in_place(graph.nodes, graph.updates, graph.outputs)
    for node in graph.nodes:
        for value in (
            node.inputs if node.op not in ("Gather", "SparseApply", "Serve", "Choose", "Carry", "Leave") else ()
        ):
            if value.node.op == "SparseApply" and value.node not in in_place:
                yield f"{value.node.inputs[value.port].name!r} is copied, to be read after its update{at(node.source)}"


def _widened(graph: Graph) -> Iterator[str]:
    # A scalar is float64 if it was given as a Python number.
    if all(x.dtype != np.float64 or not x.shape for node in graph.nodes if node.op == "Variable" for x in node.outputs):
        for node in graph.nodes:
            if node.op == "Cast" and (node.inputs[0].dtype, node.outputs[0].dtype) == (np.float32, np.float64):
                yield f"float32 turns float64{at(node.source)}"
                return
