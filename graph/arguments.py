"""Trees of arrays as a graph's inputs: the arrays to feed, what a trace depends on, and their stand-ins."""

from collections.abc import Collection, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from sparcel.graph import tree
from sparcel.graph.errors import TraceError
from sparcel.graph.ragged import Ragged
from sparcel.graph.tracer import Tracer, current, traced
from sparcel.graph.types import Typed, is_supported


class Arguments(NamedTuple):
    """A tree taken apart. `ragged` maps the name of each array of ragged values to that of its lengths."""

    name: str
    structure: Any  # the tree, with each leaf's feed name in its place
    feeds: dict[str, np.ndarray]
    ragged: dict[str, str]
    bags: frozenset[str]  # the leaves that were given as Ragged

    def signature(self) -> Hashable:
        """Equal for two trees exactly when one trace serves both."""
        types = [(self.ragged.get(name) or x.shape[:1], x.shape[1:], x.dtype) for name, x in self.feeds.items()]
        return repr(self.structure), tuple(types), self.bags

    def example_count(self) -> int:
        """The leading size that most leaves share, but for those with an entry for each value of a Ragged."""
        sizes = {name: len(x) for name, x in self.feeds.items() if x.ndim}
        totals = {sizes[bag] for bag in self.bags} - {sizes[self.ragged[bag]] for bag in self.bags}
        votes = [size for name, size in sizes.items() if name not in self.bags and size not in totals]
        return max(set(votes), key=lambda size: (votes.count(size), size), default=1)

    def varying(self, bags: Collection[str]) -> "Arguments":
        """A plain array with an entry for each value of some of these, such as weights, varies with the first."""
        own = {name: lengths for name, lengths in self.ragged.items() if name in self.bags}
        sizes = {self.feeds[bag].shape[:1]: lengths for bag, lengths in reversed(own.items()) if bag in bags}
        taken = {*own, *own.values()}
        plain = {name: x.shape[:1] for name, x in self.feeds.items() if name not in taken}
        return self._replace(ragged=own | {name: sizes[size] for name, size in plain.items() if size in sizes})

    def sharing(self, groups: Sequence[Collection[str]] | None = None) -> "Arguments":
        """With equal lengths fed once, so that their values are split alike. With `groups`, only within each."""
        numbers, firsts = {name: k for k, group in enumerate(groups or ()) for name in group}, dict[Hashable, str]()
        same = {
            name: firsts.setdefault((numbers.get(name), self.feeds[name].tobytes()), name)
            for name in self.ragged.values()
            if groups is None or name in numbers
        }
        feeds = {name: array for name, array in self.feeds.items() if same.get(name, name) == name}
        return self._replace(feeds=feeds, ragged={path: same.get(name, name) for path, name in self.ragged.items()})

    def stand_ins(self) -> Any:
        """The tree with an Input node, added to the trace in progress, for each array."""
        inputs: dict[str, Tracer] = {}
        for name, array in self.feeds.items():
            attrs: dict[str, Any] = {"shape": array.shape, "dtype": array.dtype}
            if name in self.ragged:
                attrs |= {"shape": (None, *array.shape[1:]), "lengths": self.ragged[name]}
            if (counts := self.ragged.get(name, name)) in self.ragged.values():
                attrs |= {"examples": len(self.feeds[counts]), "expected": int(self.feeds[counts].sum())}
            if name in current().graph:
                attrs["feed"] = name
            inputs[name] = traced(current().add("Input", (), name, **attrs).outputs[0])

        def leaf(name: str) -> Any:
            return Ragged._of(inputs[name], inputs[self.ragged[name]]) if name in self.bags else inputs[name]

        return tree.map_leaves(leaf, self.structure)


def take_apart(given: Any, name: str, shared: bool = True) -> Arguments:
    """Copies the arrays if they are `shared` with the user, who may reuse their buffers."""
    feeds: dict[str, np.ndarray] = {}
    ragged: dict[str, str] = {}

    def feed(path: str, leaf: Any) -> str:
        if path in feeds:
            raise TraceError(f"two leaves have the path {path!r}; rename one of their keys")
        feeds[path] = as_leaf(leaf, path, shared)
        return path

    def keep(path: str, leaf: Any) -> str:  # if it called itself, the cycle would keep each batch alive
        if isinstance(leaf, Ragged):
            ragged[path] = feed(f"{path}/lengths", leaf.lengths)
            leaf = leaf.values
        return feed(path, leaf)

    structure = tree.map_paths(keep, given, name)
    arguments = Arguments(name, structure, feeds, ragged, frozenset(ragged))
    if not ragged:
        return arguments
    # An array with one entry, or one for each example, more likely has that size for a reason of its own.
    return arguments.varying({bag for bag, by in ragged.items() if len(feeds[bag]) not in (1, len(feeds[by]))})


def as_leaf(leaf: Any, path: str, shared: bool = True) -> np.ndarray:
    """A leaf as a private array that a graph can hold."""
    if isinstance(leaf, np.ma.MaskedArray):
        raise TraceError(f"{path!r} is a masked array, whose mask would be lost; pass the values and the mask apart")
    array = (np.array if shared else np.asarray)(leaf, order="C")
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    if not is_supported(array.dtype):
        raise TraceError(f"{path!r} has the dtype {array.dtype}; leaves must hold booleans, integers or floats")
    return array


def variable(name: str, value: Typed, **attrs: Any) -> Tracer:
    """A Variable node, added to the trace in progress."""
    return traced(current().add("Variable", (), name, shape=value.shape, dtype=value.dtype, **attrs).outputs[0])
