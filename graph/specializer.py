"""Which feeds can share one lowered graph."""

from collections import Counter, deque
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress

import numpy as np

from sparcel.graph.errors import GraphError
from sparcel.graph.feeds import feed_name
from sparcel.graph.ir import Graph, Value
from sparcel.graph.specialize import Specialized, specialize
from sparcel.graph.types import INDEX

_SIZES_SEEN = 8  # more than the batch sizes of training, its last batch and evaluation come to


class Specializer:
    """Lowers a graph for some fetches, and learns from that which parts of the feeds matter.

    The entries of a sparse tensor differ in number at every step, while the batch keeps its size. Such a leading size
    is left open. An open axis cannot be split over devices, so another input must show that it is not the batch.
    """

    def __init__(self, graph: Graph, fetches: Sequence[Value], may_open: bool) -> None:
        self._graph, self._fetches = graph, fetches
        self._batched = {feed_name(x.node) for x in graph.inputs if x.shape is None or x.shape[:1] == (None,)}
        self._baked, self.open, self._may_open = frozenset[str](), frozenset[str](), may_open
        self._recent = deque[dict[str, int]](maxlen=_SIZES_SEEN)

    def key(self, feeds: Mapping[str, np.ndarray]) -> Hashable:
        """Equal for feeds that one graph serves. Lowering may change it, and its graph is then of no use."""
        shapes = tuple((name, x.ndim, x.shape[name in self.open :]) for name, x in feeds.items())
        return self.open, shapes, tuple((name, feeds[name].tobytes()) for name in sorted(self._baked & feeds.keys()))

    def lowered(self, feeds: Mapping[str, np.ndarray]) -> Graph:
        found = (self.open and self._with_open_sizes(feeds)) or specialize(self._graph, feeds, self._fetches)
        self._baked |= found.baked
        self._note(feeds)
        return found.graph

    def _with_open_sizes(self, feeds: Mapping[str, np.ndarray]) -> Specialized | None:
        with suppress(GraphError):
            found = specialize(self._graph, feeds, self._fetches, self.open)
            if found.baked <= self._baked - self.open:
                return found
        self.open, self._may_open = frozenset(), False
        return None

    def _note(self, feeds: Mapping[str, np.ndarray]) -> None:
        sizes = {name: len(x) for name, x in feeds.items() if x.ndim}
        if sizes not in self._recent:
            self._recent.append(sizes)
        if self._may_open and len(self._recent) == _SIZES_SEEN:
            counts = {name: Counter(each[name] for each in self._recent if name in each) for name in sizes}
            varying = {name for name, seen in counts.items() if 2 * max(seen.values()) <= seen.total()}
            steady = sizes.keys() - varying - self.open
            if steady & self._batched or any(_is_shape_for(feeds[a], feeds[b]) for a in steady for b in varying):
                self.open |= varying


def _is_shape_for(shape: np.ndarray, indices: np.ndarray) -> bool:
    """Whether they may be those of a sparse tensor."""
    return shape.dtype == indices.dtype == INDEX and indices.shape[1:] == (shape.size,)
