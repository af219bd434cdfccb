"""Drop what no result needs, fold constants, compute equal things once, and spare the copies that a spelling makes."""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from itertools import chain

import numpy as np

from sparcel.graph.alignment import alignment, has_gaps, is_large
from sparcel.graph.errors import StepError
from sparcel.graph.ir import Graph, Node, Value, computation, copy_node, rebuild, unused
from sparcel.graph.memory import use_counts
from sparcel.graph.ops.update import operands
from sparcel.graph.pastes import before_pastes, filled_axis
from sparcel.graph.recorder import compact
from sparcel.graph.registry import OPS
from sparcel.graph.types import FULL_FLOATS, broadcast_shapes, size_of

_SMALL, _SHORT_STRETCH = 64, 128


def simplify(graph: Graph) -> Graph:
    seen: dict[Hashable, Sequence[Value]] = {}

    def rewrite(new: Graph, node: Node, inputs: list[Value]) -> Sequence[Value] | None:
        if node.control or node.op in ("Input", "Variable", "Carry"):
            return None
        if _changes_nothing(node, inputs):
            return inputs[:1]
        if node.op == "Reshape" and inputs[0].node.op == "Reshape" and inputs[0].node.device == node.device:
            inputs = list(inputs[0].node.inputs)
        if node.op == "Slice" and not node.device and None not in inputs[0].shape:
            source, is_written = before_pastes(inputs[0], node)
            if is_written:
                return [source]
            inputs = [source]
        if node.op == "Mul":
            inputs = _unstretched(node, inputs)
        if node.op in ("SparseApply", "MergeRows"):
            pairs = operands(inputs, node.attrs["rule"])[2] if node.op == "SparseApply" else inputs
            parts = map(partial(_by_slice, cut=partial(cut, new)), pairs[0::2], pairs[1::2])
            inputs = [*inputs[: -len(pairs)], *chain(*parts)]
        key = computation(node, inputs)
        if key not in seen:
            seen[key] = (folded(new, node, inputs) or copied(new, node, inputs)).outputs
        return seen[key]

    def cut(new: Graph, ids: Value, write: Node) -> Value:
        if (ids, write) not in seen:
            attrs, name = {"ranges": write.attrs["ranges"][: len(ids.shape)]}, unused(f"{write.name}/ids", graph)
            seen[ids, write] = copy_node(new, write, [ids], op="Slice", name=unused(name, new), attrs=attrs).outputs
        return seen[ids, write][0]

    def copied(new: Graph, node: Node, inputs: Sequence[Value]) -> Node:
        attrs, name = node.attrs, node.name
        while node.op in ("Sum", "Max", "Min") and _is_reduced_by_row(node.op, inputs[0], attrs["axes"]):
            (*others, last), name = attrs["axes"], unused(f"{name}/rows", graph)
            inputs = copy_node(new, node, inputs, name=name, attrs={"axes": (last,)}).outputs
            attrs = {"axes": tuple(others)}
        return copy_node(new, node, inputs, attrs=attrs)

    return _without_transposed_products(rebuild(graph, rewrite))


def _without_transposed_products(graph: Graph) -> Graph:
    """Attention's heads are joined by a transpose and a reshape. That is no copy if their product writes them so."""
    uses, orders = use_counts(graph), dict[Node, Sequence[int]]()
    for turned in (node.inputs[0] for node in graph.nodes if node.op == "Reshape"):
        if (node := turned.node).op == "Transpose" and not has_gaps(turned) and uses[node.inputs[0]] == 1:
            product = node.inputs[0].node
            if _multiplies_stacks(product) and node.device == product.device and not (node.control or product.control):
                orders[product] = node.attrs["order"]

    def rewrite(new: Graph, node: Node, inputs: list[Value]) -> Sequence[Value] | None:
        if node in orders:
            out = tuple(node.attrs["out"][axis] for axis in orders[node])
            return copy_node(new, node, inputs, attrs={**node.attrs, "out": out}).outputs
        return inputs if node.op == "Transpose" and node.inputs[0].node in orders else None

    return rebuild(graph, rewrite)


def _multiplies_stacks(node: Node) -> bool:
    """One pair of matrices, or a loop's product, is quicker in the order of its operands."""
    if node.op != "Contract" or alignment(node):
        return False
    return any(label in node.attrs["left"] and label in node.attrs["right"] for label in node.attrs["out"])


def constant(value: Value) -> np.ndarray | None:
    return np.broadcast_to(value.node.attrs["value"], value.shape) if value.node.op == "Const" else None


def folded(graph: Graph, node: Node, inputs: Sequence[Value]) -> Node | None:
    """A Const node in place of `node`, if its inputs are constants and its result takes no more room."""
    op = OPS[node.op]
    if not inputs or op.kernel is None or op.several or node.device or any(v.node.op != "Const" for v in inputs):
        return None
    size = size_of(node.outputs[0].shape)
    if size is None or not (op.view or size <= max(_SMALL, *(v.node.attrs["value"].size for v in inputs))):
        return None
    try:
        with np.errstate(all="ignore"):
            result = np.asarray(op.kernel(*map(constant, inputs), **node.attrs))
    except (StepError, ValueError, IndexError):
        return None  # the step reports it, with the user's line
    return copy_node(graph, node, (), op="Const", attrs={"value": compact(result), "shape": result.shape}, region=None)


def _unstretched(node: Node, inputs: list[Value]) -> list[Value]:
    """Without a Broadcast that the other factor makes needless. A sum's gradient is then seen to be rows' weights."""
    for k, (value, other) in enumerate([inputs, inputs[::-1]]):
        if value.node.op == "Broadcast" and not value.node.device and None not in value.shape + other.shape:
            source = value.node.inputs[0]
            if None not in source.shape and broadcast_shapes(source.shape, other.shape) == node.outputs[0].shape:
                return [other, source] if k else [source, other]
    return inputs


def _by_slice(ids: Value, rows: Value, cut: Callable[[Value, Node], Value]) -> list[Value]:
    """Rows that were read a few positions at a time get a pair for each slice, so the parts are never joined."""
    if rows.dtype in FULL_FLOATS and not rows.node.region and (fill := filled_axis(rows.node)):
        axis, writes = fill
        if 0 < axis < len(ids.shape) and all(is_large(write.inputs[0]) for write in writes):
            return [value for write in writes for value in (cut(ids, write), write.inputs[0])]
    return [ids, rows]


def _is_reduced_by_row(op: str, x: Value, axes: Sequence[int]) -> bool:
    """The loop that makes a large array can also sum each row, and then need not write the array out.

    NumPy would also make a call for each stretch of memory that it reduces, however short.
    """
    if len(axes) < 2 or axes[-1] != len(x.shape) - 1 or x.dtype not in FULL_FLOATS:
        return False
    loop = alignment(x.node) if op == "Sum" else None
    if loop and loop.has_full_rows and loop.values[x] == loop.shape:
        return True
    kept = [k for k in range(len(x.shape)) if k not in axes]
    if not kept or not is_large(x) or x.shape[-1] == 1 or has_gaps(x):
        return False
    stretch = size_of(x.shape[kept[-1] + 1 :]) or math.inf
    return stretch <= _SHORT_STRETCH and x.node.op != "Variable"  # a table may leave no room for its rows' results


def _changes_nothing(node: Node, inputs: Sequence[Value]) -> bool:
    if node.op in ("Identity", "StopGradient"):
        return node.device is None
    if node.op == "Choose":
        return inputs[0] is inputs[1]
    if node.op == "Mul" and inputs[1].node.op == "Const" and math.prod(inputs[1].shape) == 1:
        return inputs[0].shape == node.outputs[0].shape and inputs[1].node.attrs["value"].item() == 1
    return node.op == "Reshape" and inputs[0].shape == node.outputs[0].shape
