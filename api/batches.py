"""Cutting a data set into batches. Their order is a function of seeds alone."""

import inspect
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice
from operator import itemgetter
from typing import Any

import numpy as np

from sparcel.frames import as_arrays
from sparcel.graph import tree
from sparcel.graph.arguments import Arguments, take_apart
from sparcel.graph.errors import TraceError
from sparcel.graph.ragged import Ragged

WINDOW_BYTES = 64 << 20  # how much of a streamed data set is shuffled at a time
_CACHED_BYTES = 1 << 20  # NumPy picks from a smaller array about as quickly as compiled code


class Batches:
    """A tree of arrays, a frame, a Ray Dataset, or a function from the epoch to its batches.

    `count` is the number of batches in an epoch, or None if that is not known ahead.
    """

    def __init__(self, data: Any, batch_size: int | None, shuffle: bool = False, seed: int = 0) -> None:
        if batch_size is not None and (not hasattr(batch_size, "__index__") or batch_size < 1):
            raise TraceError(f"batch_size must be a whole number of at least 1, not {batch_size!r}")
        if isinstance(data, Iterator):
            raise TraceError("an iterator lasts one epoch; give a function from the epoch to its batches, or use run()")
        self._data, self._size, self._shuffle, self._seed = data, int(batch_size or 0), shuffle, int(seed) % 2**64
        self.count: int | None = None
        if _is_dataset(data):
            if not batch_size:
                raise TraceError("a Ray Dataset is streamed, so it needs a batch_size")
        elif callable(data):
            _check_takes_epoch(data)
        else:
            self._data = _in_memory(data)
            self._size = self._size or _length(self._data)
            self.count = -(-_length(self._data) // self._size)

    def epoch(self, number: int, start: int = 0, order: int | None = None) -> Iterable[Any]:
        """The epoch's batches, but for the first `start`. `order` seeds the shuffle, in place of `number`."""
        rng = np.random.default_rng([self._seed, number if order is None else order]) if self._shuffle else None
        if _is_dataset(self._data):
            return islice(_streamed(self._data, self._size, rng), start, None)
        if callable(self._data):
            return map(as_arrays, islice(self._data(number), start, None))
        return _cut(self._data, self._size, rng, start)

    def taken_apart(self, number: int, start: int = 0, order: int | None = None) -> Iterator[Arguments]:
        """Like `epoch`, ready to be fed. A shuffled batch is a copy already."""
        shared = callable(self._data) or not self._shuffle
        return (take_apart(batch, "batch", shared) for batch in self.epoch(number, start, order))

    def fingerprint(self) -> str:
        """Data that is at hand is known by its size and its first batch. A stream is taken on trust."""
        checksum = 0
        if self.count:
            for array in take_apart(next(iter(self.epoch(0))), "batch").sharing().feeds.values():
                checksum = zlib.crc32(array.data, checksum)
        return f"{self.count} {checksum}"


def _length(data: Any) -> int:
    """Of a tree whose leaves all have the same."""
    return len(next(iter(tree.flatten(data).values())))


def _check_takes_epoch(function: Callable[..., Any]) -> None:
    try:
        with suppress(ValueError):  # a built-in may have no signature
            inspect.signature(function, follow_wrapped=False).bind(0)
    except TypeError as error:
        raise TraceError(f"a function that gives the batches is called with the epoch's number: {error}") from None


def _in_memory(data: Any) -> Any:
    def as_leaf(leaf: Any) -> Any:  # a new Ragged, since one keeps its offsets and its lengths may have been written to
        return Ragged._of(leaf.values, leaf.lengths) if isinstance(leaf, Ragged) else np.asanyarray(leaf)

    data = tree.map_leaves(as_leaf, as_arrays(data))
    lengths = {
        path: len(leaf) if isinstance(leaf, Ragged) or leaf.ndim else None for path, leaf in tree.flatten(data).items()
    }
    if len(set(lengths.values())) != 1 or not all(lengths.values()):
        found = f"these have {dict(islice(lengths.items(), 50))}"
        hint = "; lists of examples must be arrays" if None in lengths.values() else ""
        raise TraceError(f"every leaf of the data needs the same number of examples, at least one; {found}{hint}")
    return data


def _cut(data: Any, size: int, rng: np.random.Generator | None, start: int = 0) -> Iterator[Any]:
    examples = _length(data)
    if rng is None:
        return (tree.map_leaves(itemgetter(slice(k, k + size)), data) for k in range(start * size, examples, size))
    takers = tree.map_leaves(_taker, data)

    def taken(positions: np.ndarray) -> Any:
        return tree.map_leaves(lambda take: take(positions), takers)

    return map(taken, _dealt(examples, min(size, examples), rng, start))


def _dealt(examples: int, size: int, rng: np.random.Generator, start: int) -> Iterator[np.ndarray]:
    """The positions in each batch: one at random from each of `size` stretches, which together cover the data.

    So even sorted data gives well-mixed batches. A permutation of all the examples would cost a good part of a step.
    """
    full, rest = divmod(examples, size)
    is_longer = rng.permutation(size) < rest  # these have one more, for the last batch
    lengths = full + is_longer
    # One stretch wraps round the end. Only its positions are negative, since `take` is slow on a mix of signs.
    firsts = (np.cumsum(lengths) - 1 - rng.integers(examples)) % examples + 1 - lengths
    order, turns, places = rng.permutation(size), rng.integers(full, size=size), np.tile(rng.permutation(full), 2)
    firsts, is_longer = firsts[order], is_longer[order]
    for batch in range(start, full):
        yield firsts + places[batch:].take(turns)
    if rest and start <= full:
        yield firsts[is_longer] + full


def _taker(leaf: Any) -> Callable[[np.ndarray], Any]:
    """From positions to a copy of those examples."""
    if isinstance(leaf, Ragged) or leaf.nbytes > _CACHED_BYTES:
        from sparcel.runtime import shuffling  # not at the top, since it loads Numba

        return shuffling.taker(leaf)
    # `take` is the faster, most of all in this mode, but first copies the whole of an array that has gaps.
    return partial(leaf.take, axis=0, mode="wrap") if leaf.flags.c_contiguous else leaf.__getitem__


def _is_dataset(data: Any) -> bool:
    return hasattr(type(data), "iter_batches") and type(data).__module__.startswith("ray.")


def _streamed(dataset: Any, size: int, rng: np.random.Generator | None) -> Iterator[Any]:
    with _in_order(dataset):
        batches = map(as_arrays, dataset.iter_batches(batch_size=size, batch_format="pyarrow"))
        if rng is None:
            yield from batches
        while rng and (window := _window(batches)):
            yield from _cut(window, size, rng)


@contextmanager
def _in_order(dataset: Any) -> Iterator[None]:
    """Ray otherwise gives blocks in the order in which their tasks finish."""
    options = (dataset.context if hasattr(dataset, "context") else dataset.get_context()).execution_options
    before, options.preserve_order = options.preserve_order, True
    try:
        yield
    finally:
        options.preserve_order = before


def _window(batches: Iterator[Any]) -> Any:
    """The next batches, joined, or None after the last."""
    held, parts = 0, []
    while held < WINDOW_BYTES and (batch := next(batches, None)) is not None:
        parts.append(tree.flatten(first := batch))
        held += sum(
            x.values.nbytes + x.lengths.nbytes if isinstance(x, Ragged) else x.nbytes for x in parts[-1].values()
        )
    return tree.map_paths(lambda path, _: _joined([part[path] for part in parts]), first) if parts else None


def _joined(leaves: Sequence[Any]) -> Any:
    if isinstance(leaves[0], Ragged):
        return Ragged._of(_joined([leaf.values for leaf in leaves]), _joined([leaf.lengths for leaf in leaves]))
    return np.concatenate(leaves)
