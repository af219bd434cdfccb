"""Which element-wise ops share one loop over rows. The runtime compiles by these rules, and the planner costs by them.

Within a row a value is wide, with the row's length, or narrow, with one element, such as the row's sum.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from sparcel.graph.ir import Node, Value, read_inputs
from sparcel.graph.memory import GIVES_ROWS
from sparcel.graph.ops.elementwise import broadcast_axes
from sparcel.graph.registry import OPS
from sparcel.graph.types import Shape

_FEWEST_ELEMENTS = 1 << 14  # below this, a compilation never pays for itself
_NARROWEST = 8
_LONGEST_SUM = 4096  # NumPy's pairwise sum is more exact for longer rows
_MOST_SUMS = 4  # each one goes over the row again
MAY_WAIT = ("Send", "Recv", "If", "While")


@dataclass(eq=False)
class Chain:
    """Nodes that work on the rows of one `shape`. `aligned` has each value's shape as the loop sees it."""

    shape: Shape
    nodes: list[Node] = field(default_factory=list)
    made: set[Value] = field(default_factory=set)
    aligned: dict[Value, Shape] = field(default_factory=dict)
    sums: int = 0

    def reads(self) -> list[Value]:
        return [value for value in self.aligned if value not in self.made]

    def is_wide(self, value: Value) -> bool:
        return self.aligned[value][-1] > 1

    def add(self, node: Node) -> bool:
        """False if the node does not fit."""
        seen = self._seen_by(node)
        if not seen or any(self.aligned.get(value, shape) != shape for value, shape in seen):
            return False
        self.aligned.update(seen)
        self.nodes.append(node)
        self.made.update(node.outputs)
        self.sums += node.op == "Sum"
        return True

    def closed(self) -> Sequence["Node | Chain"]:
        """Itself, if that beats NumPy, whose `where` branches on each element; else its nodes."""
        work = [node.op for node in self.nodes if not OPS[node.op].view]
        pays = len(work) > 1 or work == ["Where"] or (work and any(v.node.op in GIVES_ROWS for v in self.reads()))
        return [self] if pays else self.nodes

    def _seen_by(self, node: Node) -> list[tuple[Value, Shape]]:
        result, narrow, reads = node.outputs[0], (*self.shape[:-1], 1), read_inputs(node)

        def padded(shape: Shape) -> Shape:
            return (1,) * (len(narrow) - len(shape)) + shape

        if _loop_shape(node) == self.shape:
            if node.op == "Sum":
                return [(reads[0], self.shape), (result, narrow)] if self.sums < _MOST_SUMS else []
            return [*((value, padded(value.shape)) for value in reads), (result, self.shape)]
        if result.shape not in (narrow, narrow[:-1]) or self.made.isdisjoint(reads):
            return []
        if node.op == "Reshape":
            return [(reads[0], narrow), (result, narrow)]
        last = () if result.shape == narrow else (1,)
        fits = _by_element(node) and _is_fixed(node)
        return [(value, padded(value.shape + last)) for value in (*reads, result)] if fits else []


def chained(nodes: Sequence[Node], able: Callable[[Node], object] = bool) -> Iterator[Node | Chain]:
    """The nodes in an order that is still valid, with chains in place of some that the compiler is `able` to emit.

    What needs only a chain's narrow values is put off, so that the chain can go on. No chain is held over a wait.
    """
    chain, put_off, late = Chain(()), list[Node](), set[Value]()
    for node in nodes:
        used, behind = [value for value in node.inputs if value in chain.made], not late.isdisjoint(node.inputs)
        candidate = not node.control and len(node.outputs) == 1
        shape = _loop_shape(node) if candidate else None
        candidate = candidate and bool(shape or used) and bool(able(node))
        if candidate and chain.nodes and not behind and (used or not put_off) and chain.add(node):
            continue
        starts, waits = candidate and shape, node.op in MAY_WAIT and (used or behind or node.op == "Recv")
        if starts or waits or node.control or any(map(chain.is_wide, used)):
            yield from (*chain.closed(), *put_off)
            chain, put_off, late = Chain(shape or ()), [], set()
            if not (starts and chain.add(node)):
                yield node
        elif used or behind:
            put_off.append(node)
            late.update(node.outputs)
        else:
            yield node
    yield from (*chain.closed(), *put_off)


def _by_element(node: Node) -> bool:
    # NumPy's transcendental functions are vectorised, and faster than a compiled scalar loop.
    op = OPS[node.op]
    return (node.op == "Combine" or (op.axes is broadcast_axes and op.exact)) and node.outputs[0].dtype.kind in "fb"


def _is_fixed(node: Node) -> bool:
    return all(None not in value.shape for value in (*node.inputs, *node.outputs))


def _loop_shape(node: Node) -> Shape | None:
    """The shape of the loop that a node could start."""
    summed = node.op == "Sum" and node.outputs[0].dtype.kind == "f"
    if not (summed or _by_element(node)):
        return None
    shape = (node.inputs if summed else node.outputs)[0].shape
    if len(shape) < 2 or not _is_fixed(node):
        return None
    along_rows = not summed or (node.attrs["axes"] == (len(shape) - 1,) and shape[-1] <= _LONGEST_SUM)
    return shape if along_rows and shape[-1] >= _NARROWEST and math.prod(shape) >= _FEWEST_ELEMENTS else None
