"""Which sizes that depend on data must be equal, as those of `x[mask]` and `y[mask]` are.

Each such size is what the sizes of its origins broadcast to. An origin is a total of counts, or an axis of a value.
"""

from collections.abc import Hashable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from sparcel.graph.feeds import feed_name
from sparcel.graph.ir import Node, Value, computation
from sparcel.graph.recorder import Recorder
from sparcel.graph.registry import OPS
from sparcel.graph.tracer import Tracer, bind, current, dims, lift
from sparcel.graph.types import Array

Origins = frozenset[Hashable]


class _Known:
    """About the values of one trace, and of the bodies in it."""

    def __init__(self) -> None:
        self.of: dict[tuple[Value, int], Origins] = {}
        self._contents: dict[Value, Hashable] = {}  # equal for values that are computed alike
        self._firsts: dict[Hashable, Node] = {}
        self._seen = WeakKeyDictionary[Recorder, int]()

    def catch_up(self, recorder: Recorder) -> None:
        if recorder.parent:
            self.catch_up(recorder.parent)
        outer = {inner: value for value, inner in recorder.captures.items()}
        for node in recorder.graph.nodes[self._seen.get(recorder, 0) :]:
            first = node
            if OPS[node.op].kernel:
                first = self._firsts.setdefault(computation(node, [self._contents[x] for x in node.inputs]), node)
            for value, twin in zip(node.outputs, first.outputs, strict=True):
                is_fed = node.op == "Input" and not recorder.parent
                self._add(value, feed_name(node) if is_fed else twin, outer.get(value))
                if value in recorder.same_rows:
                    self.of[value, 0] = self.of[recorder.same_rows[value], 0]
        self._seen[recorder] = len(recorder.graph.nodes)

    def _add(self, value: Value, contents: Hashable, captured: Value | None) -> None:
        self._contents[value] = contents = self._contents[captured] if captured else contents
        for axis in (k for k, size in enumerate(value.shape or ()) if size is None):
            found = self.of[captured, axis] if captured else self._inherited(value, axis)
            self.of[value, axis] = found or frozenset([(contents, axis)])

    def _inherited(self, value: Value, axis: int) -> Origins | None:
        node, rule = value.node, OPS[value.node.op].axes
        if node.op == "Input" and "lengths" in node.attrs:
            return frozenset([node.attrs["lengths"]])
        if node.op in ("Repeat", "SegmentSum", "SegmentMax") and axis == 0:
            return self._total(node.inputs[1]) if node.op == "Repeat" else self.of[node.inputs[1], 0]
        if (like := OPS[node.op].shaped_like) is not None:
            return self.of.get((node.inputs[like], axis))
        if rule is None or (label := (axes := rule(*node.inputs, **node.attrs)).outputs[value.port][axis]) is None:
            return None
        inputs = zip(node.inputs, axes.inputs, strict=True)
        alike = [(x, k) for x, labels in inputs for k, own in enumerate(labels) if own == label]
        return frozenset().union(*(self.of.get(key, ()) for key in alike))

    def _total(self, counts: Value) -> Origins | None:
        """A lone count may itself be a size, as when dropout draws a row for each row."""
        node = counts.node
        while node.op == "Reshape":
            node = node.inputs[0].node
        if node.op == "Size":
            return self.of.get((node.inputs[0], node.attrs["axis"]))
        return frozenset([self._contents[counts]])


_TRACES = WeakKeyDictionary[Recorder, _Known]()


def extents(x: Array) -> tuple[int | Origins, ...]:
    """The shape, with the origins of each size that depends on data. Equal extents are equal sizes in every step."""
    if None not in dims(x):
        return dims(x)
    value, known = lift(x), _TRACES.setdefault(current().root, _Known())
    known.catch_up(current())
    return tuple(known.of.get((value, axis), size) for axis, size in enumerate(value.shape))


def measured(size: Any) -> tuple[Array, int] | None:
    """The array and the axis, if `size` is the traced size of one."""
    if not isinstance(size, Tracer) or (node := size.value.node).op != "Size":
        return None
    return Tracer(size.recorder, node.inputs[0]), node.attrs["axis"]


def is_size_of(size: Any, x: Array, axis: int) -> bool:
    """Whether a traced size is known to be that of this axis in every step."""
    source = measured(size)
    return source is not None and extents(source[0])[source[1]] == extents(x)[axis]


def as_requested(x: Array, shape: Sequence[Any], message: str) -> Array:
    """A traced size is worked out from the array, so the step checks that it is the one that was asked for."""
    for k, size in enumerate(shape):
        if isinstance(size, Tracer) and not is_size_of(size, x, k):
            x = bind("Require", x, (x.shape[k] == size) | (size == -1), message=message)
    return x


def sized_like(x: Array, like: Array, message: str, first: int = 0) -> Array:
    """`x`, in a step that fails unless its axes from `first` on begin with the shape of `like`."""
    for k, (size, wanted) in enumerate(zip(extents(x)[first:], extents(like), strict=False)):
        if size != wanted:
            x = bind("Require", x, x.shape[first + k] == like.shape[k], message=message)
    return x
