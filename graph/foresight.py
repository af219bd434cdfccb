"""Computing values of a graph that is still being traced, because a shape depends on them."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import numpy as np

from sparcel.graph.feeds import checked_feed
from sparcel.graph.ir import Node, Value
from sparcel.graph.recorder import recording
from sparcel.graph.tracer import Tracer
from sparcel.graph.types import Array, size_of

KEPT_BYTES = 1 << 30


class Foresight:
    """A detector asks hundreds of times, so the newest results are kept, and its backbone runs once."""

    def __init__(self, sources: Mapping[str, Any]) -> None:
        self._sources = sources  # the arrays of inputs and variables
        self._kept: OrderedDict[Value, np.ndarray] = OrderedDict()

    def __call__(self, x: Array) -> np.ndarray:
        from sparcel.graph.interpreter import run_nodes  # which imports `specialize`

        if not isinstance(x, Tracer):
            return np.asarray(x)
        missing, known = self._needs(x.value)
        nodes = [node for node in x.recorder.graph.nodes if node in missing]
        wanted = [*_worth_keeping(nodes), x.value]
        with recording(None):
            self._kept.update(zip(wanted, map(np.asarray, run_nodes(nodes, known, wanted)), strict=True))
        found, held = self._kept[x.value], sum(array.nbytes for array in self._kept.values())
        while held > KEPT_BYTES:
            held -= self._kept.popitem(last=False)[1].nbytes
        return found.copy()

    def _needs(self, wanted: Value) -> tuple[set[Node], dict[Value, Any]]:
        """The nodes to run, and the values that they start from."""
        missing, known, pending = set[Node](), dict[Value, Any](), [wanted]
        while pending:
            value = pending.pop()
            node = value.node
            if value in self._kept:
                self._kept.move_to_end(value)
                known[value] = self._kept[value]
            elif node.op == "Input":
                known[value] = checked_feed(node, self._sources)
            elif node.op == "Variable":
                known[value] = np.asarray(self._sources[node.name])
            elif node not in missing:
                missing.add(node)
                pending += node.inputs
        return missing, known


def _worth_keeping(nodes: list[Node]) -> list[Value]:
    """The last result of each imported node, as many of the newest as there is room for."""
    room, found = KEPT_BYTES, list[Value]()
    for node in reversed({node.source: node for node in nodes}.values()):
        room -= sum((size_of(value.shape) or 0) * value.dtype.itemsize for value in node.outputs)
        if room < 0:
            break
        found += node.outputs
    return found[::-1]
