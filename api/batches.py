"""Cutting a data set into batches."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from sparcel.graph import tree
from sparcel.graph.errors import TraceError
from sparcel.graph.ragged import Ragged


class Batches:
    """A tree of arrays, or a function from the epoch to its batches. `count` is None if it is not known ahead."""

    def __init__(self, data: Any, batch_size: int | None, shuffle: bool = False, seed: int = 0) -> None:
        if batch_size is not None and (not hasattr(batch_size, "__index__") or batch_size < 1):
            raise TraceError(f"batch_size must be a whole number of at least 1, not {batch_size!r}")
        if isinstance(data, Iterator):
            raise TraceError("an iterator lasts one epoch; give a function from the epoch to its batches, or use run()")
        self._shuffle, self._seed, self.count = shuffle, seed, None
        if callable(data):
            self._data = data
            return
        self._data = tree.map_leaves(lambda leaf: leaf if isinstance(leaf, Ragged) else np.asanyarray(leaf), data)
        lengths = {
            path: len(leaf) if np.ndim(getattr(leaf, "lengths", leaf)) else None
            for path, leaf in tree.flatten(self._data).items()
        }
        if len(set(lengths.values())) != 1 or not all(lengths.values()):
            raise TraceError(
                f"every leaf of the data needs the same number of examples, at least one; these have {lengths}"
            )
        self._examples = max(length or 0 for length in lengths.values())
        self._size = batch_size or self._examples
        self.count = -(-self._examples // self._size)

    def epoch(self, number: int) -> Iterable[Any]:
        return self._data(number) if callable(self._data) else self._cut(number)

    def _cut(self, number: int) -> Iterator[Any]:
        order = (
            np.random.default_rng([self._seed % 2**64, number]).permutation(self._examples) if self._shuffle else None
        )
        for start in range(0, self._examples, self._size):
            part = slice(start, start + self._size)
            yield _taken(self._data, part if order is None else order[part])


def _taken(data: Any, examples: slice | np.ndarray) -> Any:
    def take(leaf: Any) -> Any:
        return leaf[examples] if isinstance(examples, slice) or isinstance(leaf, Ragged) else leaf.take(examples, 0)

    return tree.map_leaves(take, data)


def example_count(batch: Any) -> int:
    """The leading size that most leaves share."""
    sizes = [len(leaf) for leaf in tree.flatten(batch).values() if isinstance(leaf, Ragged) or np.ndim(leaf)]
    return max(sizes, key=lambda size: (sizes.count(size), size), default=1)
