"""Running a graph on devices."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any
from weakref import WeakSet

import numpy as np

from sparcel.cluster.cluster import Cluster
from sparcel.cluster.engine import Engine, Request
from sparcel.cluster.programs import Computation
from sparcel.cluster.recovery import Checkpoints
from sparcel.cluster.runner import Runner
from sparcel.graph.errors import GraphError, PlacementError, StepError
from sparcel.graph.feeds import RANDOM_KEY, by_input_name, checked_feed, feed_name
from sparcel.graph.ir import Graph, Value, find_value
from sparcel.graph.specializer import Specializer
from sparcel.partition.strategy import Strategy


class Session(Runner):
    """Runs a graph. Its variables stay on the devices, and each run applies the graph's updates."""

    def __init__(
        self,
        graph: Graph,
        *,
        devices: int | Cluster | None = None,
        strategy: Strategy | None = None,
        checkpoints: Checkpoints | None = None,
        seed: int = 0,
    ) -> None:
        if not isinstance(graph, Graph):
            raise GraphError(f"a Session runs a graph from sp.trace or sp.load, not a {type(graph).__name__}")
        self._graph, self._specializers = graph, dict[Hashable, tuple[Specializer, Specializer]]()
        self._refused = WeakSet[Computation]()
        self._inputs = {feed_name(value.node) for value in graph.inputs}
        variables = [node for node in graph.nodes if node.op == "Variable"]
        for node in variables:
            if "init" not in node.attrs:
                raise GraphError(f"variable {node.name!r} has no initial value")
        initial = {node.name: node.attrs["init"] for node in variables}
        optional = [node.name for node in variables if node.attrs.get("optional")]
        self._engine = Engine(initial, devices, strategy, seed, checkpoints, optional)

    def run(self, feeds: Mapping[str, Any], fetches: Sequence[Value | str] | None = None) -> list[np.ndarray]:
        """The graph's outputs, or the named values, for a dict from input names to arrays."""
        if not isinstance(feeds, Mapping) or isinstance(fetches, str | Value):
            raise StepError("run takes a dict from input names to arrays, and perhaps a list of fetches")
        feeds = by_input_name(feeds, self._inputs)
        if unknown := feeds.keys() - self._inputs:
            inputs = sorted(self._inputs - {RANDOM_KEY})
            raise StepError(f"the graph has no input named {min(unknown, key=str)!r}; its inputs are {inputs}")
        wanted = tuple(self._graph.outputs if fetches is None else (find_value(self._graph, f) for f in fetches))
        nodes = [value.node for value in self._graph.inputs if feed_name(value.node) in feeds]
        arrays = {feed_name(node): checked_feed(node, feeds) for node in nodes}
        arrays.setdefault(RANDOM_KEY, self._engine.random_key(self._engine.steps))  # a draw may decide a shape
        if wanted not in self._specializers:
            self._specializers[wanted] = Specializer(self._graph, wanted, True), Specializer(self._graph, wanted, False)
        (bold, careful), request = self._specializers[wanted], None
        try:
            if (request := self._request(bold, arrays)).computation not in self._refused:
                return self._engine.run(request)
        except (PlacementError, StepError) as error:
            if not (bold.open or bold.has_guessed):
                raise
            if request and isinstance(error, PlacementError):
                self._refused.add(request.computation)
        # A few ops do less with an open size, such as broadcast it from 1, and errors name fixed ones better.
        results = self._engine.run(self._request(careful, arrays))
        bold.guesses &= not bold.has_guessed
        return results

    def _request(self, specializer: Specializer, arrays: dict[str, np.ndarray]) -> Request:
        key = specializer.key(arrays)
        computation = self._engine.cached(specializer, key, lambda: Computation(specializer.lowered(arrays)))
        if specializer.key(arrays) != key:
            return self._request(specializer, arrays)
        for value in computation.graph.inputs:
            if feed_name(value.node) not in arrays:
                checked_feed(value.node, arrays)  # which says what is missing
        return Request(computation, arrays)
