"""Which feeds can share one lowered graph."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial

import numpy as np

from sparcel.graph.entries import is_shape_for, of_entries
from sparcel.graph.errors import GraphError
from sparcel.graph.feeds import feed_name
from sparcel.graph.ir import Graph, Value
from sparcel.graph.specialize import Specialized, specialize

_SIZES_SEEN = 8  # more than the batch sizes of training, its last batch and evaluation come to
Groups = frozenset[frozenset[str]]


class Specializer:
    """Lowers a graph for some fetches, and learns from that which parts of the feeds matter.

    The entries of a sparse tensor differ in number at every step, while the batch keeps its size. If it is `bold`, such
    a leading size is left open. An open axis cannot be split over devices, so another input must show that it is not
    the batch. It also `guesses` that a size which TensorFlow takes from the data, but which seldom changes, will not.
    """

    def __init__(self, graph: Graph, fetches: Sequence[Value], bold: bool) -> None:
        self._graph, self._fetches = graph, fetches
        self._batched = {feed_name(x.node) for x in graph.inputs if x.shape is None or x.shape[:1] == (None,)}
        self._baked, self._may_open = frozenset[str](), bold
        self.open: Groups = frozenset()  # the feeds of a group have always had one size
        self.guesses, self.has_guessed = bold, False
        self._recent = deque[dict[str, int]](maxlen=_SIZES_SEEN)

    def key(self, feeds: Mapping[str, np.ndarray]) -> Hashable:
        """Equal for feeds that one graph serves. Lowering may change it, and its graph is then of no use."""
        if self._may_open and not self._recent:
            self.open = _grouped(of_entries(feeds) & self._batched, lambda name: len(feeds[name]))
        groups = {name: group for group in self.open for name in group}
        self.open = _grouped(groups, lambda name: (groups[name], feeds[name].shape[:1] if name in feeds else None))
        shapes = tuple((name, x.ndim, x.shape[name in groups :]) for name, x in feeds.items())
        values = tuple((name, feeds[name].tobytes()) for name in sorted(self._baked & feeds.keys()))
        return self.open, self.guesses, shapes, values

    def lowered(self, feeds: Mapping[str, np.ndarray]) -> Graph:
        opened = self._with_open_sizes(feeds) if self.open else None
        found = opened or self._specialized(feeds, frozenset())
        if self.open and not opened:  # and the feeds were not at fault
            self.open, self._may_open = frozenset(), False
        self._baked, self.has_guessed = self._baked | found.baked, self.has_guessed or found.guessed
        self._note(feeds)
        return found.graph

    def _specialized(self, feeds: Mapping[str, np.ndarray], open_: Groups) -> Specialized:
        lower = partial(specialize, self._graph, feeds, self._fetches, open_)
        if self.guesses:
            with suppress(GraphError):
                return lower(may_guess=True)
        return lower()

    def _with_open_sizes(self, feeds: Mapping[str, np.ndarray]) -> Specialized | None:
        """None if that ties the graph to more of the feeds' values."""
        with suppress(GraphError):
            found = self._specialized(feeds, self.open)
            if found.baked <= (self._baked if self._recent else found.baked).difference(*self.open):
                return found
        return None

    def _note(self, feeds: Mapping[str, np.ndarray]) -> None:
        sizes = {name: len(x) for name, x in feeds.items() if x.ndim and not any(name in group for group in self.open)}
        if sizes not in self._recent:
            self._recent.append(sizes)
        if self._may_open and len(self._recent) == _SIZES_SEEN:
            counts = {name: Counter(each[name] for each in self._recent if name in each) for name in sizes}
            varying = {name for name, seen in counts.items() if 2 * max(seen.values()) <= seen.total()}
            steady = sizes.keys() - varying
            if steady & self._batched or any(is_shape_for(feeds[a], feeds[b]) for a in steady for b in varying):
                self.open |= _grouped(varying, lambda name: tuple(each.get(name) for each in self._recent))


def _grouped(names: Iterable[str], key: Callable[[str], Hashable]) -> Groups:
    groups = defaultdict[Hashable, set[str]](set)
    for name in names:
        groups[key(name)].add(name)
    return frozenset(map(frozenset, groups.values()))
