"""Drop what no result needs, fold constants, read past writes, reduce by row, and compute equal things once."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import partial, reduce

import numpy as np

from sparcel.graph.alignment import alignment, has_gaps, is_large
from sparcel.graph.errors import StepError
from sparcel.graph.ir import Graph, Node, Value, computation, copy_node, rebuild, unused
from sparcel.graph.memory import use_counts
from sparcel.graph.ops.movement import bounds_along
from sparcel.graph.ops.update import operands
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
            source, is_written = _before_pastes(inputs[0], _positions(node))
            if is_written:
                return [source]
            inputs = [source]
        if node.op == "Mul":
            inputs = _unstretched(node, inputs)
        if node.op in ("SparseApply", "MergeRows"):
            pairs = operands(inputs, node.attrs["rule"])[2] if node.op == "SparseApply" else inputs
            inputs = [*inputs[: -len(pairs)], *_one_pair_for_equal_ids(pairs, partial(added, new))]
        key = computation(node, inputs)
        if key not in seen:
            seen[key] = (folded(new, node, inputs) or copied(new, node, inputs)).outputs
        return seen[key]

    def added(new: Graph, x: Value, y: Value) -> Value:
        if (x, y) not in seen:
            name = unused(unused(f"{y.node.name}/added", graph), new)
            seen[x, y] = copy_node(new, y.node, (x, y), op="Add", name=name, attrs={}).outputs
        return seen[x, y][0]

    def copied(new: Graph, node: Node, inputs: Sequence[Value]) -> Node:
        attrs, name = node.attrs, node.name
        while node.op in ("Sum", "Max", "Min") and _is_reduced_by_row(node.op, inputs[0], attrs["axes"]):
            (*others, last), name = attrs["axes"], unused(f"{name}/rows", graph)
            inputs = copy_node(new, node, inputs, name=name, attrs={"axes": (last,)}).outputs
            attrs = {"axes": tuple(others)}
        return copy_node(new, node, inputs, attrs=attrs)

    return _without_transposed_products(rebuild(graph, rewrite))


def _without_transposed_products(graph: Graph) -> Graph:
    """A product writes its axes in the order that its one reader wants, as attention's heads are put back together."""
    uses, orders = use_counts(graph), dict[Node, Sequence[int]]()
    for node in graph.nodes:
        if node.op == "Transpose" and (product := node.inputs[0].node).op == "Contract" and uses[node.inputs[0]] == 1:
            is_free = not (node.control or product.control) and node.device == product.device
            if is_free and not alignment(product):  # which a loop takes only in its operands' order
                orders[product] = node.attrs["order"]

    def rewrite(new: Graph, node: Node, inputs: list[Value]) -> Sequence[Value] | None:
        if node in orders:
            out = tuple(node.attrs["out"][axis] for axis in orders[node])
            return copy_node(new, node, inputs, attrs={**node.attrs, "out": out}).outputs
        return inputs if node.op == "Transpose" and node.inputs[0].node in orders else None

    return rebuild(graph, rewrite)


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


def _one_pair_for_equal_ids(pairs: Sequence[Value], add: Callable[[Value, Value], Value]) -> list[Value]:
    """A penalty often looks up the same rows as the model. To add their gradients is quicker than to merge them."""
    alike = defaultdict[tuple[Value, Hashable], list[Value]](list)
    for k, (ids, rows) in enumerate(zip(pairs[0::2], pairs[1::2], strict=True)):
        is_plain = None not in ids.shape + rows.shape and rows.dtype in FULL_FLOATS and not rows.node.region
        alike[ids, rows.node.device if is_plain else k].append(rows)
    return [value for (ids, _), terms in alike.items() for value in (ids, reduce(add, terms))]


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


def _before_pastes(x: Value, wanted: Sequence[range]) -> tuple[Value, bool]:
    """What was written to just these positions of `x`, or else `x` as it was before any writes elsewhere.

    So a loop that fills an array, and reads it back, needs no copy of it in each round.
    """
    while x.node.op == "Paste" and not x.node.device and None not in x.node.inputs[0].shape:
        written = _positions(x.node)
        if written == wanted and not x.node.attrs["adds"]:
            return x.node.inputs[0], True
        if all(map(_overlap, written, wanted)):
            break
        x = x.node.inputs[1]
    return x, False


def _positions(node: Node) -> list[range]:
    return [bounds_along(node, axis) for axis in range(len(node.attrs["ranges"]))]


def _overlap(a: range, b: range) -> bool:
    """Whether the spans do, whatever the steps."""
    return bool(a and b) and max(a[0], a[-1]) >= min(b[0], b[-1]) and max(b[0], b[-1]) >= min(a[0], a[-1])


def _changes_nothing(node: Node, inputs: Sequence[Value]) -> bool:
    if node.op in ("Identity", "StopGradient"):
        return node.device is None
    if node.op == "Choose":
        return inputs[0] is inputs[1]
    if node.op == "Mul" and inputs[1].node.op == "Const" and math.prod(inputs[1].shape) == 1:
        return inputs[0].shape == node.outputs[0].shape and inputs[1].node.attrs["value"].item() == 1
    return node.op == "Reshape" and inputs[0].shape == node.outputs[0].shape
