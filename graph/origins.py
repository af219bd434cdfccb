"""Which sizes that depend on data must be equal, as those of `x[mask]` and `y[mask]` are.

Each such size is what the sizes of its origins broadcast to. An origin is a total of counts, or an axis of a value.
"""

from collections.abc import Hashable
from weakref import WeakKeyDictionary

from sparcel.graph.feeds import feed_name
from sparcel.graph.ir import Node, Value, computation
from sparcel.graph.recorder import Recorder
from sparcel.graph.registry import OPS
from sparcel.graph.tracer import current, lift
from sparcel.graph.types import Array


class _Origins:
    def __init__(self) -> None:
        self.of: dict[tuple[Value, int], frozenset[Hashable]] = {}
        self.nodes_seen = 0
        self._contents: dict[Value, Hashable] = {}  # equal for values that are computed alike
        self._firsts: dict[Hashable, Node] = {}

    def add(self, node: Node) -> None:
        self.nodes_seen += 1
        first = node
        if OPS[node.op].kernel:
            first = self._firsts.setdefault(computation(node, [self._contents[x] for x in node.inputs]), node)
        for value in node.outputs:
            self._contents[value] = feed_name(node) if node.op == "Input" else first.outputs[value.port]
            for axis in (k for k, size in enumerate(value.shape or ()) if size is None):
                self.of[value, axis] = self._inherited(value, axis) or frozenset([(self._contents[value], axis)])

    def _inherited(self, value: Value, axis: int) -> frozenset[Hashable]:
        node, rule = value.node, OPS[value.node.op].axes
        if node.op == "Input" and "lengths" in node.attrs:
            return frozenset([node.attrs["lengths"]])
        if node.op in ("Repeat", "SegmentSum") and axis == 0:
            counts = node.inputs[1]
            return frozenset([self._contents[counts]]) if node.op == "Repeat" else self.of[counts, 0]
        if rule is None or (label := (axes := rule(*node.inputs, **node.attrs)).outputs[value.port][axis]) is None:
            return frozenset()
        inputs = zip(node.inputs, axes.inputs, strict=True)
        alike = [(x, k) for x, labels in inputs for k, own in enumerate(labels) if own == label]
        return frozenset().union(*(self.of.get(key, ()) for key in alike))


_TRACES = WeakKeyDictionary[Recorder, _Origins]()


def origins(x: Array, axis: int) -> frozenset[Hashable]:
    """Those of a size that depends on data, in the trace in progress."""
    value, known = lift(x), _TRACES.setdefault(current(), _Origins())
    for node in current().graph.nodes[known.nodes_seen :]:
        known.add(node)
    return known.of[value, axis]
