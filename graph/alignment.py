"""A node as a loop over the rows of one shape. Each value is aligned to that shape, with 1 for an axis that it lacks.

Mul   (B, K, D), (B, 1, D) -> (B, K, D)     by element
Sum   (B, K, D)            -> (B, K, 1)     along each row
      (B, K, D)            -> (B, 1, D)     across rows
A product counts if one of its arrays has all of its axes: it is then a Mul, and perhaps one of these sums.
So does a Gather of one element from each row, as a label picks its class, and the Scatter that is its gradient.
"""

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from sparcel.graph.ir import Node, Value, read_inputs
from sparcel.graph.ops.elementwise import broadcast_axes
from sparcel.graph.ops.reduction import LONG_SUM
from sparcel.graph.registry import OPS
from sparcel.graph.types import Shape

REDUCTIONS = ("Sum", "Max", "Min")
PICKS = ("Gather", "Scatter")
TRANSCENDENTALS = ("Exp", "Expm1", "Log", "Log1p", "Tanh", "Erf", "Expit", "LogAddExp")  # those that loops take
FEWEST_ELEMENTS = 1 << 11  # below this, a loop saves too little to pay for its compilation
_NARROWEST = 8


class Alignment(NamedTuple):
    shape: Shape
    values: dict[Value, Shape]


def alignment(node: Node) -> Alignment | None:
    """The loop that a node could start."""
    if node.op in (*REDUCTIONS, "Contract"):
        return _summing(node) if node.outputs[0].dtype.kind == "f" else None
    if node.op in PICKS:
        return _picking(node)
    shape = node.outputs[0].shape
    if not (_is_worth_a_loop(shape) and by_element(node)):
        return None
    return Alignment(shape, {value: padded(value.shape, shape) for value in (*read_inputs(node), *node.outputs)})


def by_element(node: Node) -> bool:
    op = OPS[node.op]
    able = node.op == "Combine" or (op.axes is broadcast_axes and (op.exact or node.op in TRANSCENDENTALS))
    return able and node.outputs[0].dtype.kind in "fb" and _is_fixed(node)


def padded(shape: Shape, like: Shape) -> Shape:
    return (1,) * (len(like) - len(shape)) + shape


def _summing(node: Node) -> Alignment | None:
    values = (*node.inputs, *node.outputs)
    if not (_is_fixed(node) and any(_is_worth_a_loop(value.shape) for value in values)):
        return None
    rule = OPS[node.op].axes
    assert rule
    axes, aligned = rule(*node.inputs, **node.attrs), dict[Value, Shape]()
    labelled = list(zip(values, (*axes.inputs, *axes.outputs), strict=True))
    largest, space = max(labelled, key=lambda pair: math.prod(pair[0].shape))
    for value, labels in labelled:
        shape = _within(space, labels, value.shape)
        if shape is None or aligned.setdefault(value, shape) != shape:
            return None
    shape, result = largest.shape, aligned[values[-1]]
    across = result[-1] == shape[-1] and math.prod(shape) <= LONG_SUM * math.prod(result)
    return Alignment(shape, aligned) if (across or result[:-1] == shape[:-1]) and _is_worth_a_loop(shape) else None


def _picking(node: Node) -> Alignment | None:
    (x, ids, *_), (result,) = node.inputs, node.outputs
    if node.attrs.get("batch") != len(x.shape) - 1 or not (_is_worth_a_loop(x.shape) and _is_fixed(node)):
        return None
    if math.prod(ids.shape) != math.prod(x.shape[:-1]) or result.dtype.kind != "f":
        return None
    narrow = dict.fromkeys((*read_inputs(node), result), (*x.shape[:-1], 1))
    return Alignment(x.shape, narrow | {x if node.op == "Gather" else result: x.shape})


def _within(space: Sequence[Hashable], labels: Sequence[Hashable], shape: Shape) -> Shape | None:
    """None unless the axes all stand in `space`, and in its order."""
    sizes = {label: size for label, size in zip(labels, shape, strict=True) if size != 1}
    in_order = [label for label in space if label in sizes] == list(sizes)
    return tuple(sizes.get(label, 1) for label in space) if in_order else None


def _is_worth_a_loop(shape: Shape) -> bool:
    return len(shape) > 1 and None not in shape and shape[-1] >= _NARROWEST and math.prod(shape) >= FEWEST_ELEMENTS


def _is_fixed(node: Node) -> bool:
    return all(None not in value.shape for value in (*node.inputs, *node.outputs))
