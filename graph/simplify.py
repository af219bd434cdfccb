"""Drop what no result needs, fold constants, and compute equal things once."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from sparcel.graph.errors import StepError
from sparcel.graph.ir import Graph, Node, Value, copy_node, rebuild
from sparcel.graph.recorder import compact
from sparcel.graph.registry import OPS
from sparcel.graph.types import size_of

_SMALL = 64


def simplify(graph: Graph) -> Graph:
    seen: dict[Hashable, Sequence[Value]] = {}

    def rewrite(new: Graph, node: Node, inputs: list[Value]) -> Sequence[Value] | None:
        if node.control or node.op in ("Input", "Variable", "Carry"):
            return None
        if _changes_nothing(node, inputs):
            return inputs[:1]
        if node.op == "Reshape" and inputs[0].node.op == "Reshape" and inputs[0].node.device == node.device:
            inputs = list(inputs[0].node.inputs)
        key = (
            node.op,
            tuple(inputs),
            node.device,
            node.region,
            tuple((k, _hashable(v)) for k, v in node.attrs.items()),
        )
        if key not in seen:
            seen[key] = (folded(new, node, inputs) or copy_node(new, node, inputs)).outputs
        return seen[key]

    return rebuild(rebuild(graph, rewrite))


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


def _changes_nothing(node: Node, inputs: Sequence[Value]) -> bool:
    if node.op in ("Identity", "StopGradient"):
        return node.device is None
    if node.op == "Choose":
        return inputs[0] is inputs[1]
    if node.op == "Mul" and inputs[1].node.op == "Const" and math.prod(inputs[1].shape) == 1:
        return inputs[0].shape == node.outputs[0].shape and inputs[1].node.attrs["value"].item() == 1
    return node.op == "Reshape" and inputs[0].shape == node.outputs[0].shape


def _hashable(attr: Any) -> Hashable:
    if isinstance(attr, np.ndarray):
        return (attr.dtype, attr.shape, attr.tobytes()) if attr.size <= _SMALL else id(attr)
    return attr
