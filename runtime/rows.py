"""Arrays that are not written out until something needs them to be.

A lookup only finds where its rows are. Whatever comes next (a sum, a loop, a channel, an update) reads them there.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np

from sparcel.graph.types import Shape
from sparcel.runtime import kernels
from sparcel.runtime.grouping import find
from sparcel.runtime.native import address_of
from sparcel.runtime.transposes import turned


class Deferred:
    """NumPy and the channels take it for an array."""

    shape: Shape
    dtype: np.dtype
    _array: np.ndarray | None = None

    def write_to(self, target: np.ndarray) -> None:
        """`target` is contiguous, and has this shape and dtype."""
        raise NotImplementedError

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def tobytes(self) -> bytes:
        return self._written().tobytes()

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        if copy:
            return self._written()
        if self._array is None:
            self._array = self._shared()
        return self._array

    def _written(self) -> np.ndarray:
        self.write_to(array := np.empty(self.shape, self.dtype))
        return array

    def _shared(self) -> np.ndarray:
        """The array that all readers get."""
        return self._written()


class Rows(Deferred):
    """An array of shape `lead + row`, as the address of each row. `memory` keeps what they point into alive.

    If they are picked from other rows, `memory` is those, and `view` makes this array from theirs.
    """

    def __init__(
        self,
        addresses: np.ndarray,
        lead: Shape,
        row: Shape,
        dtype: np.dtype,
        memory: Any,
        view: Callable[[np.ndarray], np.ndarray] | None = None,
    ) -> None:
        self.addresses, self.shape, self.row, self.dtype, self.memory = addresses, lead + row, row, dtype, memory
        self._view = view

    def write_to(self, target: np.ndarray) -> None:
        write_rows(self.addresses, self.row, target)

    @property
    def is_written(self) -> bool:
        """The array is then quicker to read than the rows, which lie apart."""
        return self.memory.is_written if self._view else self._array is not None

    def _shared(self) -> np.ndarray:
        return self._view(np.asarray(self.memory)) if self._view else self._written()


class Pending(Deferred):
    """A table with some rows replaced, which is not copied."""

    def __init__(self, base: np.ndarray | Pending, ids: np.ndarray, rows: np.ndarray) -> None:
        self.base, self.ids, self.rows, self.shape, self.dtype = base, ids, rows, base.shape, base.dtype

    def layers(self) -> tuple[np.ndarray, list[Pending]]:
        """The table underneath, and the replacements in the order in which they were made."""
        table: np.ndarray | Pending = self
        found = []
        while isinstance(table, Pending):
            found.append(table)
            table = table.base
        return table, found[::-1]

    def write_to(self, target: np.ndarray) -> None:
        table, layers = self.layers()
        target[...] = table
        for layer in layers:
            target[layer.ids] = layer.rows

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        """The copy is not kept, or a loop that updates the table would hold one for each round."""
        return self._written()


def write_rows(addresses: np.ndarray, row: Shape, target: np.ndarray) -> None:
    kernels.copy_rows(addresses, address_of(target), math.prod(row) * target.itemsize)


@cache
def zero_row(row: Shape, dtype: np.dtype) -> np.ndarray:
    """A matrix of what the id of no row reads."""
    return np.zeros((1, math.prod(row)), dtype)


def source(x: Any, lead: int) -> np.ndarray:
    """`x` with its first `lead` axes as rows, as kernels take it: a vector of addresses, or a matrix.

    An array is copied only if its rows are not contiguous. Keep `x` and the result for as long as the rows are used.
    """
    if type(x) is np.ndarray and lead == 1 and x.strides[1:] == (x.itemsize,):
        return x
    by_address = type(x) is Rows and not x.is_written
    if by_address and (x.shape[lead:] == x.row or len(x.addresses) == math.prod(x.shape[:lead]) > 0):
        return x.addresses
    array = np.asarray(x)
    if lead < 2 or array.flags.c_contiguous or not array.size or not array[(0,) * lead].flags.c_contiguous:
        return _matrix(array, lead)
    return kernels.strided_rows(id(array), lead, math.prod(array.shape[:lead]))


def _matrix(array: np.ndarray, lead: int) -> np.ndarray:
    array = turned(array)
    if array.ndim != 2 or lead != 1:
        array = array.reshape(math.prod(array.shape[:lead]), math.prod(array.shape[lead:]))
    return array if array.strides[1] == array.itemsize or array.shape[1] == 1 else array.copy()


def identities(arrays: Iterable[np.ndarray]) -> np.ndarray:
    """How kernels take any number of arrays. The caller keeps them alive."""
    return np.fromiter(map(id, arrays), np.int64)


def every_row(sources: Iterable[np.ndarray]) -> np.ndarray:
    return kernels.joined(identities(sources))


def as_rows(x: Any, lead: int) -> Rows:
    found = source(x, lead)
    return Rows(found if found.ndim == 1 else every_row([found]), x.shape[:lead], x.shape[lead:], x.dtype, (x, found))


def stretched(x: np.ndarray, shape: Shape) -> np.ndarray:
    """`np.broadcast_to(x, shape).flatten()`, but quicker to call."""
    whole = np.empty(shape, x.dtype)
    whole[...] = x
    return whole.reshape(-1)


def split(vector: np.ndarray, bounds: Iterable[int]) -> list[np.ndarray]:
    return [vector[start:stop] for start, stop in pairwise(bounds)]


def vectors(arrays: Iterable[np.ndarray]) -> list[np.ndarray]:
    return [x if x.ndim == 1 else x.reshape(-1) for x in arrays]


def look_up(tables: Sequence[Any], ids: Sequence[np.ndarray]) -> list[Rows]:
    """The rows of each table at its ids. All rows have one shape and dtype."""
    bases = [np.asarray(table.layers()[0] if type(table) is Pending else table) for table in tables]
    matrices, flat, row, dtype = [source(base, 1) for base in bases], vectors(ids), bases[0].shape[1:], bases[0].dtype
    addresses, start = kernels.rows_at(identities(matrices + flat), address_of(zero_row(row, dtype))), 0
    found = [
        Rows(addresses[start : (start := start + part.size)], part.shape, row, dtype, [matrix])
        for matrix, part in zip(matrices, ids, strict=True)
    ]
    for table, rows, part in zip(tables, found, flat, strict=True):
        for layer in table.layers()[1] if type(table) is Pending else ():
            places, newer = find(layer.ids, part), source(layer.rows, 1)
            rows.addresses[places >= 0] = every_row([newer])[places[places >= 0]]
            rows.memory.append(newer)
    return found
