"""The sum of what a value's readers give back to it."""

from functools import cached_property, reduce
from typing import Any

import numpy as np

from sparcel.graph.ir import Node, Value
from sparcel.graph.ops.movement import bounds_along
from sparcel.graph.recorder import scope
from sparcel.graph.sparse import SparseRows, dense
from sparcel.graph.tracer import Tracer, bind, traced
from sparcel.graph.types import Array


class Cotangent:
    """It takes in each part as it comes, so that the parts are never all alive together.

    Those of lookups and those of slices are kept apart from the rest, as each costs only what it touches.
    """

    def __init__(self) -> None:
        self._kinds: dict[str, Any] = {}
        self._culprit: str | None = None  # the plan reports this line as the one that made it dense

    def add(self, g: Any, value: Value, reader: Node) -> None:
        is_slice = isinstance(g, Tracer) and g.value.node.op == "Unslice"
        kind = "slices" if is_slice else "rows" if isinstance(g, SparseRows) else "others"
        self._culprit = self._culprit or (None if kind == "rows" else reader.source)
        if (so_far := self._kinds.get(kind)) is not None:
            with scope(device=value.node.device, source=value.node.source):
                g = _pasted(g.value.node, so_far) if is_slice else np.add(so_far, g)
        self._kinds[kind] = g

    @cached_property
    def total(self) -> Any:
        with scope(source=self._culprit):
            first, *rest = (_joined(g) if kind == "slices" else g for kind, g in self._kinds.items())
            return reduce(np.add, map(dense, rest), dense(first)) if rest else first


def _pasted(unslice: Node, into: Array) -> Array:
    """In place of adding the node's result, which is then never computed."""
    return bind("Paste", traced(unslice.inputs[0]), into, adds=True, **unslice.attrs)


def _joined(g: Tracer) -> Array:
    """Pasted slices that fill an axis, as those of a split do, need no zeros and no additions."""
    nodes = [g.value.node]
    while nodes[-1].op == "Paste":
        nodes.append(nodes[-1].inputs[1].node)
    axes = {axis for node in nodes for axis, bounds in enumerate(node.attrs["ranges"]) if bounds}
    if len(axes) != 1 or any(None in value.shape for node in nodes for value in node.inputs):
        return g
    (axis,) = axes
    if axis == 0 and len(nodes) < len(g):  # a table or a batch may be in pieces, which a Paste leaves where they are
        return g
    nodes.sort(key=lambda node: bounds_along(node, axis).start)
    spans = [bounds_along(node, axis) for node in nodes]
    starts, stops = [span.start for span in spans], [span.stop for span in spans]
    if [0, *stops] != [*starts, g.shape[axis]] or any(span.step != 1 for span in spans):
        return g
    with scope(device=g.value.node.device):
        return bind("Concat", *(traced(node.inputs[0]) for node in nodes), axis=axis)
