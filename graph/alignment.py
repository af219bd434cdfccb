"""A node as a loop over the rows of one shape. Each value is aligned to that shape, with 1 for an axis that it lacks.

Mul   (B, K, D), (B, 1, D) -> (B, K, D)     by element
Sum   (B, K, D)            -> (B, K, 1)     along each row
      (B, K, D)            -> (B, 1, D)     across rows
A product counts if one of its arrays has all of its axes: it is then a Mul, and perhaps one of these sums.
So does a Gather of one element from each row, as a label picks its class, and the Scatter that is its gradient.
A long vector is one row, and so is a long column.
"""

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from sparcel.graph.ir import Node, Value, read_inputs
from sparcel.graph.ops.elementwise import broadcast_axes
from sparcel.graph.ops.reduction import FULL_ROW
from sparcel.graph.registry import OPS
from sparcel.graph.types import Shape, Typed, size_of

REDUCTIONS = ("Sum", "Prod", "Max", "Min")
PICKS = ("Gather", "Scatter")
TRANSCENDENTALS = ("Exp", "Expm1", "Log", "Log1p", "Tanh", "Erf", "Expit", "LogAddExp")  # those that loops take
FEWEST_ELEMENTS = 1 << 11  # below this, a loop saves too little to pay for its compilation
_DIVISIONS = ("Remainder", "Fmod", "FloorDivide")  # exact, but with no vector instruction
_BY_ROW = (*REDUCTIONS, *PICKS, "Contract")
_KNOWN: dict[Hashable, tuple[Shape, list[tuple[int, Shape]]]] = {}
_MOST_KNOWN = 4096
SHORTEST_VECTOR = 1 << 14
ANY = (1 << 61) - 1  # stands for a first size that depends on data, which the loop learns when it runs


class Alignment(NamedTuple):
    shape: Shape
    values: dict[Value, Shape]

    @property
    def has_full_rows(self) -> bool:
        """Whether there are rows, and each fills a register."""
        return len(self.shape) > 1 and self.shape[-1] >= FULL_ROW


def alignment(node: Node) -> Alignment | None:
    """The loop that a node could start. Layers and replicas repeat, so each form of node is worked out once."""
    if node.op not in _BY_ROW and not by_element(node):
        return None
    values = (*node.inputs, *node.outputs)
    form = (node.op, *node.attrs.items(), values[-1].dtype, *[(v.shape, values.index(v)) for v in values])
    if (known := _KNOWN.get(form)) is None:
        if len(_KNOWN) >= _MOST_KNOWN:
            _KNOWN.clear()
        shape, aligned = _aligned(node) or Alignment((), {})
        known = _KNOWN[form] = shape, [(values.index(value), own) for value, own in aligned.items()]
    return Alignment(known[0], {values[k]: own for k, own in known[1]}) if known[0] else None


def _aligned(node: Node) -> Alignment | None:
    if node.op in PICKS:
        return _picking(node)
    if node.op in (*REDUCTIONS, "Contract"):
        return (_summing(node) or as_vector(node)) if node.outputs[0].dtype.kind == "f" else None
    shape = trimmed(sized(node.outputs[0]))
    if not _is_worth_a_loop(shape) or (node.op in TRANSCENDENTALS and 2 * shape[-1] < FULL_ROW):
        return as_vector(node)  # the library takes as long for a few entries as for a whole register
    return Alignment(shape, broadcast_within(node, len(shape)))


def by_element(node: Node) -> bool:
    op = OPS[node.op]
    able = node.op == "Combine" or (op.axes is broadcast_axes and (op.exact or node.op in TRANSCENDENTALS))
    return able and node.op not in _DIVISIONS and node.outputs[0].dtype.kind in "fb" and _has_fixed_rows(node)


def is_large(value: Typed, fewest: int = FEWEST_ELEMENTS) -> bool:
    """Whether it may have so many elements: by default, enough to be worth compiled code."""
    return None in value.shape or math.prod(value.shape) >= fewest


def has_gaps(value: Value) -> bool:
    """Whether its rows are not contiguous, so that a loop would copy it first."""
    return value.node.op == "Transpose" and value.node.attrs["order"][-1] != len(value.shape) - 1


def sized(value: Value) -> Shape:
    return (ANY, *value.shape[1:]) if value.shape[:1] == (None,) else value.shape


def needs(node: Node) -> list[Value]:
    """The inputs that it reads, or all of them if they have to tell it a size."""
    return [*node.inputs] if None in node.outputs[0].shape else read_inputs(node)


def trimmed(shape: Shape) -> Shape:
    """Without its last axes of size 1, which `keepdims` leaves, or a layer with one output."""
    return trimmed(shape[:-1]) if shape[-1:] == (1,) else shape


def broadcast_within(node: Node, rank: int) -> dict[Value, Shape]:
    """The values of an element-wise node, with last axes of size 1 added or dropped to give that `rank`."""
    own, values = len(node.outputs[0].shape), (*needs(node), *node.outputs)
    return {value: ((1,) * (own - len(value.shape)) + sized(value) + (1,) * rank)[:rank] for value in values}


def as_vector(node: Node) -> Alignment | None:
    """For a node that tells no axes apart."""
    sizes = {value: size_of(value.shape) or 0 for value in (*needs(node), *node.outputs)}  # 0 fits no length
    length, is_whole_sum = max(sizes.values()), node.op in REDUCTIONS and sizes[node.outputs[0]] == 1
    if length < SHORTEST_VECTOR or not {1, length} >= {*sizes.values()} or not (is_whole_sum or by_element(node)):
        return None
    return Alignment((length,), {value: (size,) for value, size in sizes.items()})


def _summing(node: Node) -> Alignment | None:
    values = (*node.inputs, *node.outputs)
    if not (_has_fixed_rows(node) and any(_is_worth_a_loop(trimmed(sized(value))) for value in values)):
        return None
    rule = OPS[node.op].axes
    assert rule
    axes, aligned = rule(*node.inputs, **node.attrs), dict[Value, Shape]()
    labelled = list(zip(values, (*axes.inputs, *axes.outputs), strict=True))
    largest, every_label = max(labelled, key=lambda pair: math.prod(sized(pair[0])))
    space = every_label[: len(trimmed(largest.shape))]
    for value, labels in labelled:
        shape = _within(space, labels, sized(value))
        if shape is None or aligned.setdefault(value, shape) != shape:
            return None
    shape, result = aligned[largest], aligned[values[-1]]
    across = result[-1] == shape[-1]
    return Alignment(shape, aligned) if (across or result[:-1] == shape[:-1]) and _is_worth_a_loop(shape) else None


def _picking(node: Node) -> Alignment | None:
    (x, ids, *_), (result,) = node.inputs, node.outputs
    if node.attrs.get("batch") != len(x.shape) - 1 or not _is_worth_a_loop(x.shape) or result.dtype.kind != "f":
        return None
    if any(None in value.shape for value in node.inputs) or math.prod(ids.shape) != math.prod(x.shape[:-1]):
        return None
    narrow = dict.fromkeys((*read_inputs(node), result), (*x.shape[:-1], 1))
    return Alignment(x.shape, narrow | {x if node.op == "Gather" else result: x.shape})


def _within(space: Sequence[Hashable], labels: Sequence[Hashable], shape: Shape) -> Shape | None:
    """None unless the axes all stand in `space`, and in its order."""
    sizes = {label: size for label, size in zip(labels, shape, strict=True) if size != 1}
    in_order = [label for label in space if label in sizes] == list(sizes)
    return tuple(sizes.get(label, 1) for label in space) if in_order else None


def _is_worth_a_loop(shape: Shape) -> bool:
    return len(shape) > 1 and None not in shape and shape[-1] > 1 and math.prod(shape) >= FEWEST_ELEMENTS


def _has_fixed_rows(node: Node) -> bool:
    return None not in [size for value in (*node.inputs, *node.outputs) for size in value.shape[1:]]
