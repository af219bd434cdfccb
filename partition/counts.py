"""Likely values for the integers that decide sizes: other sizes, the longest bag, and the lengths between offsets."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np

from sparcel.graph.errors import StepError
from sparcel.graph.ir import Node, Value
from sparcel.graph.partial_shapes import is_shape_like
from sparcel.graph.registry import OPS
from sparcel.graph.simplify import constant
from sparcel.graph.types import Shape, size_of

_LONGEST_SHAPE = 8
_ON_OFFSETS = ("Minimum", "Maximum", "Sub")


class Counts:
    """Give it the nodes in the order in which they run. `shapes` has the likely ones that are not fixed."""

    def __init__(self, inputs: Sequence[Value], shapes: Mapping[Value, Shape]) -> None:
        self._shapes, self._fed = shapes, {x.shape[0] for x in inputs if x.shape}
        self._entries = min((x.node.attrs["expected"] for x in inputs if "expected" in x.node.attrs), default=0)
        self._numbers: dict[Value, np.ndarray] = {}
        self._ends: dict[Value, int] = {}  # for offsets into a fed vector, and their differences: its length

    def total(self, counts: Value) -> int | None:
        return max(0, int(self._numbers[counts].sum())) if counts in self._numbers else self._ends.get(counts)

    def pass_on(self, old: Value, new: Value) -> None:
        if old in self._numbers:
            self._numbers[new] = self._numbers[old]
        if old in self._ends:
            self._ends[new] = self._ends[old]

    def note(self, node: Node) -> None:
        if node.op == "Size":
            (x,), axis = node.inputs, node.attrs["axis"]
            self._numbers[node.outputs[0]] = np.asarray(self._shapes.get(x, x.shape)[axis])
        elif node.op == "Max" and self._entries and (bags := _bags_compared_by(node)):
            # The least that it can be, whichever feed's entries they count. A mask of that width then keeps them all.
            self._numbers[node.outputs[0]] = np.asarray(math.ceil(self._entries / bags))
        elif self._numbers and not self._numbers.keys().isdisjoint(node.inputs):
            self._work_out(node)
        if node.op in _ON_OFFSETS and node.outputs[0].dtype.kind == "i":
            self._note_end(node)

    def _number(self, value: Value) -> np.ndarray | None:
        return self._numbers.get(value, constant(value))

    def _work_out(self, node: Node) -> None:
        given, op = [*map(self._number, node.inputs)], OPS[node.op]
        if op.kernel and not op.several and is_shape_like(node.outputs[0]) and not any(x is None for x in given):
            with suppress(StepError, ValueError, IndexError), np.errstate(all="ignore"):
                self._numbers[node.outputs[0]] = np.asarray(op.kernel(*given, **node.attrs))

    def _note_end(self, node: Node) -> None:
        limit = self._number(node.inputs[1]) if node.op == "Minimum" else None
        if limit is not None and not limit.shape and (node.inputs[1] in self._numbers or limit.item() in self._fed):
            self._ends[node.outputs[0]] = limit.item()
        elif end := max(self._ends.get(value, 0) for value in node.inputs):
            self._ends[node.outputs[0]] = end


def _bags_compared_by(maximum: Node) -> int:
    """0 unless it may be that of their lengths."""
    (x,), size = maximum.inputs, size_of(maximum.inputs[0].shape) or 0
    return size if x.dtype.kind == "i" and len(x.shape) == 1 and size > _LONGEST_SHAPE else 0
