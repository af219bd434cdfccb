"""What a user should know about a plan: where the model gave up speed or memory, and at which line."""

from collections.abc import Iterable, Iterator
from itertools import compress

import numpy as np

from sparcel.graph.errors import at
from sparcel.graph.ir import Graph, Node, Value, computed, read_inputs
from sparcel.graph.memory import applied_in_place
from sparcel.graph.ops.elementwise import broadcast_axes
from sparcel.graph.registry import OPS
from sparcel.graph.sparse import GRADIENTS
from sparcel.partition.row_picking import SCATTERS, row_inputs
from sparcel.partition.strategy import Inherited, Strategy, matches

_JOINING = ("Add", "Sub", "Where", "Maximum", "Minimum")
_TAKE_UPDATED = ("Gather", "SparseApply", "Serve", "Choose", "Carry", "Leave")  # without a copy


def notes(graph: Graph, given: Graph, strategy: Strategy, fallbacks: Iterable[Node]) -> tuple[str, ...]:
    """`graph` was made from the `given` one. The user can do nothing about the work on ids that this added."""
    own = (node for node in fallbacks if node.name in given or node.op not in ("MergeRows", "Find"))
    found = [f"{node.op} cannot run on pieces here, so it falls back to running whole{at(node.source)}" for node in own]
    found += [*_dense(graph), *_copied(graph), *_widened(given), *_unheeded(given, strategy)]
    return tuple(dict.fromkeys(found))


def _unheeded(graph: Graph, strategy: Strategy) -> Iterator[str]:
    arrays = (node for node in graph.nodes if node.op == "Variable" and node.outputs[0].shape)
    leaders = {node.name: node.attrs.get("follows", node.name) for node in arrays}
    for pattern in () if isinstance(strategy, Inherited) else strategy.layouts or {}:
        if any(matches(slot, pattern) for slot in leaders) and not any(matches(x, pattern) for x in leaders.values()):
            yield f"the layout pattern {pattern!r} matches only slots, which follow their variables"


def _dense(graph: Graph) -> Iterator[str]:
    writes = dict(write for node in graph.nodes if node.op in _JOINING for write in _writes_in(node))
    for node in graph.nodes:
        for table in _tables_behind(writes.get(node, node.inputs[0])) if node.op == "Scatter" or node in writes else ():
            if node in writes and table.name in graph.updates:
                yield f"writing into {table.name!r} costs the whole array{at(node.source)}"
            elif table is node.inputs[0] or (table.name in graph.updates and table.dtype.kind == "f"):
                yield f"the gradient of {table.name!r} turns dense{at(node.source)}"


def _writes_in(node: Node) -> Iterator[tuple[Node, Value]]:
    """The scatters that a node joins to the very arrays that they were made for, or whose places they mark."""
    given = [*map(_unwrapped, node.inputs)]
    for x in (x for x in given if x.node.op in SCATTERS and GRADIENTS not in x.name):
        if _unwrapped(x.node.inputs[0]) in given:
            yield x.node, x.node.inputs[0]
        elif node.op == "Where" and x == given[0]:
            yield x.node, node.inputs[2]


def _unwrapped(value: Value) -> Value:
    while value.node.op in ("Reshape", "Neg"):
        value = value.node.inputs[0]
    return value


def _tables_behind(value: Value) -> list[Value]:
    """The variables whose entries it holds, perhaps cast, scaled, projected, joined or moved."""
    found, seen = [value], {value}
    for each in found:
        node = each.node
        if node.op in ("Concat", "Reshape", "Slice", "Transpose", "Paste"):
            alike = [*node.inputs]
        elif node.op == "Contract":
            alike = [*compress(node.inputs, row_inputs(node))]
        else:
            is_elementwise = OPS[node.op].axes is broadcast_axes and node.op != "StopGradient"
            alike = [x for x in read_inputs(node) if is_elementwise and x.shape == each.shape]
        found += [x for x in dict.fromkeys(alike) if x not in seen]
        seen.update(alike)
    return [each for each in found if each.node.op == "Variable"]


def _copied(graph: Graph) -> Iterator[str]:
    in_place = applied_in_place(graph.nodes, graph.updates, graph.outputs)
    for node in computed(graph):
        for value in () if node.op in _TAKE_UPDATED else read_inputs(node):
            if value.node.op == "SparseApply" and value.node not in in_place:
                yield f"{value.node.inputs[value.port].name!r} is copied, to be read after its update{at(node.source)}"


def _widened(graph: Graph) -> Iterator[str]:
    # A scalar is float64 if it was given as a Python number.
    if all(x.dtype != np.float64 or not x.shape for node in graph.nodes if node.op == "Variable" for x in node.outputs):
        for node in graph.nodes:
            if node.op == "Cast" and (node.inputs[0].dtype, node.outputs[0].dtype) == (np.float32, np.float64):
                yield f"float32 turns float64{at(node.source)}"
                return
