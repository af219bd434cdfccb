"""Running a graph on devices."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from sparcel.cluster.cluster import Cluster
from sparcel.cluster.engine import Computation, Engine, Request
from sparcel.graph.errors import GraphError, SparcelError
from sparcel.graph.feeds import RANDOM_KEY, checked_feed, feed_name
from sparcel.graph.ir import Graph, Value, find_value
from sparcel.graph.specialize import specialize
from sparcel.partition.plan import Plan
from sparcel.partition.strategy import Strategy


class Runner:
    """What a Session, a Job and a Trainer have in common."""

    _engine: Engine

    @property
    def plan(self) -> Plan:
        """The plan of the last step."""
        if self._engine.plan is None:
            raise SparcelError("there is no plan before the first step, because a plan depends on the batch's shapes")
        return self._engine.plan

    def close(self) -> None:
        """Stop the devices. Their state is gone afterwards."""
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Session(Runner):
    """Runs a graph. Its variables stay on the devices, and each run applies the graph's updates."""

    def __init__(
        self, graph: Graph, *, devices: int | Cluster | None = None, strategy: Strategy | None = None, seed: int = 0
    ) -> None:
        self._graph, self._baked = graph, frozenset[str]()
        variables = [node for node in graph.nodes if node.op == "Variable"]
        for node in variables:
            if "init" not in node.attrs:
                raise GraphError(f"variable {node.name!r} has no initial value")
        self._engine = Engine({node.name: node.attrs["init"] for node in variables}, devices, strategy, seed)

    def run(self, feeds: Mapping[str, Any], fetches: Sequence[Value | str] | None = None) -> list[np.ndarray]:
        """The graph's outputs, or the named values, for a dict from input names to arrays."""
        wanted = tuple(self._graph.outputs if fetches is None else (find_value(self._graph, f) for f in fetches))
        nodes = [value.node for value in self._graph.inputs if feed_name(value.node) in feeds]
        arrays = {feed_name(node): checked_feed(node, feeds) for node in nodes}
        key = (wanted, tuple((name, array.shape) for name, array in arrays.items()))
        baked = tuple((name, arrays[name].tobytes()) for name in sorted(self._baked) if name in arrays)
        computation = self._engine.cached((key, baked), lambda: self._specialized(arrays, wanted))
        if not self._baked & arrays.keys() <= dict(baked).keys():  # the key lacked values that turned out to matter
            return self.run(feeds, fetches)
        for value in computation.graph.inputs:
            if feed_name(value.node) not in (*arrays, RANDOM_KEY):
                checked_feed(value.node, feeds)  # which says what is missing
        return self._engine.run(Request(computation, arrays))

    def _specialized(self, arrays: Mapping[str, np.ndarray], wanted: Sequence[Value]) -> Computation:
        found = specialize(self._graph, arrays, wanted)
        self._baked |= found.baked
        return Computation(found.graph)
