"""Which feeds can share one lowered graph."""

from collections import Counter, deque
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress

import numpy as np

from sparcel.graph.errors import GraphError
from sparcel.graph.ir import Graph, Value
from sparcel.graph.specialize import Specialized, specialize

_SIZES_SEEN = 8  # more than the batch sizes of training, its last batch and evaluation come to


class Specializer:
    """Lowers a graph for some fetches, and learns from that which parts of the feeds matter.

    The entries of a sparse tensor differ in number at every step, while the batch keeps its size. Such a leading size
    is left open. The batch's own never is, since an open axis cannot be split over devices.
    """

    def __init__(self, graph: Graph, fetches: Sequence[Value], may_open: bool) -> None:
        self._graph, self._fetches = graph, fetches
        self._baked, self.open, self._may_open = frozenset[str](), frozenset[str](), may_open
        self._recent = deque[dict[str, int]](maxlen=_SIZES_SEEN)

    def key(self, feeds: Mapping[str, np.ndarray]) -> Hashable:
        """Equal for feeds that one graph serves. Lowering may change it, and its graph is then of no use."""
        shapes = tuple((name, x.ndim, x.shape[name in self.open :]) for name, x in feeds.items())
        return self.open, shapes, tuple((name, feeds[name].tobytes()) for name in sorted(self._baked & feeds.keys()))

    def lowered(self, feeds: Mapping[str, np.ndarray]) -> Graph:
        found = (self.open and self._with_open_sizes(feeds)) or specialize(self._graph, feeds, self._fetches)
        self._baked |= found.baked
        self._note({name: len(x) for name, x in feeds.items() if x.ndim})
        return found.graph

    def _with_open_sizes(self, feeds: Mapping[str, np.ndarray]) -> Specialized | None:
        with suppress(GraphError):
            found = specialize(self._graph, feeds, self._fetches, self.open)
            if found.baked <= self._baked - self.open:
                return found
        self.open, self._may_open = frozenset(), False
        return None

    def _note(self, sizes: dict[str, int]) -> None:
        if sizes not in self._recent:
            self._recent.append(sizes)
        if self._may_open and len(self._recent) == _SIZES_SEEN:
            counts = {name: Counter(each[name] for each in self._recent if name in each) for name in sizes}
            varying = {name for name, seen in counts.items() if 2 * max(seen.values()) <= seen.total()}
            if sizes.keys() - varying - self.open:
                self.open |= varying
