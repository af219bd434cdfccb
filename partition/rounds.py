"""How often a loop runs, if its counter goes between constants. A gradient's starts where another's ended."""

from collections.abc import Callable
from typing import NamedTuple

from sparcel.graph.ir import Node, Value
from sparcel.partition.regions import Construct, predicates

# The loop goes on while sign * (left - right) < slack.
_ORDERS = {"Less": (1, 0), "LessEqual": (1, 1), "Greater": (-1, 0), "GreaterEqual": (-1, 1)}
_DEEPEST_TEST = 4


class _Line(NamedTuple):
    """An integer before the first round, and what each round adds to it."""

    first: int
    stride: int = 0


class Counters:
    """`maker` finds a value's node, on whichever device."""

    def __init__(self, maker: Callable[[Value], Node]) -> None:
        self._maker, self._ends = maker, dict[Node, int]()

    def rounds(self, mark: Node) -> int | None:
        """Of the loop that the node marks. Give it the marks in the order in which they run."""
        loop = mark.attrs["construct"]
        rounds = self._while(self._maker(predicates(mark)[-1]), loop)
        if rounds is not None and mark.op == "Leave" and (line := self._line(mark.inputs[1], loop)):
            self._ends[mark] = line.first + line.stride * rounds
        return rounds

    def _while(self, test: Node, loop: Construct, depth: int = _DEEPEST_TEST) -> int | None:
        if test.op in ("LogicalAnd", "BitwiseAnd") and depth:
            one, other = (self._while(self._maker(x), loop, depth - 1) for x in test.inputs)
            return None if one is None or other is None else min(one, other)
        if test.op not in (*_ORDERS, "NotEqual"):
            return None
        left, right = (self._line(x, loop) for x in test.inputs)
        if left is None or right is None:
            return None
        gap, stride = left.first - right.first, left.stride - right.stride
        sign, slack = _ORDERS.get(test.op, (1 if gap < 0 else -1, 0))
        return max(0, -((sign * gap - slack) // (sign * stride))) if sign * stride > 0 else None

    def _line(self, value: Value, loop: Construct) -> _Line | None:
        """Of a value at the end of a round."""
        if (fixed := self._fixed(value)) is not None:
            return _Line(fixed)
        if (step := self._maker(value)).op in ("Add", "Sub"):
            for old, by in (step.inputs, step.inputs[::-1])[: 2 if step.op == "Add" else 1]:
                if (carry := self._maker(old)).op == "Carry" and carry.region == (loop, 0):
                    first, stride = self._fixed(carry.inputs[0]), self._fixed(by)
                    if first is not None and stride is not None:
                        return _Line(first, stride if step.op == "Add" else -stride)
        return None

    def _fixed(self, value: Value) -> int | None:
        node = self._maker(value)
        if node.op == "Const" and value.dtype.kind in "iu" and node.attrs["value"].size == 1:
            return int(node.attrs["value"].item())
        return self._ends.get(node)
