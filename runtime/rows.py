"""Arrays that are not written out until something needs them to be.

A lookup only finds where its rows are. Whatever comes next (a sum, a loop, a channel, an update) reads them there.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from sparcel.graph.ops.lookup import find
from sparcel.graph.types import Shape
from sparcel.runtime import kernels
from sparcel.runtime.native import address_of


class Rows:
    """An array of shape `lead + row`, as the address of each row. `memory` keeps what they point into alive."""

    __slots__ = ("_array", "addresses", "dtype", "memory", "row", "shape")

    def __init__(self, addresses: np.ndarray, lead: Shape, row: Shape, dtype: np.dtype, memory: Any) -> None:
        self.addresses, self.shape, self.row, self.dtype, self.memory = addresses, lead + row, row, dtype, memory
        self._array: np.ndarray | None = None

    def write_to(self, target: np.ndarray) -> None:
        """`target` is contiguous, and has this shape and dtype."""
        kernels.copy_rows(self.addresses, address_of(target), math.prod(self.row) * target.itemsize)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def tobytes(self) -> bytes:
        return self.__array__().tobytes()

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        if self._array is None:
            self._array = np.empty(self.shape, self.dtype)
            self.write_to(self._array)
        return self._array.copy() if copy else self._array


@dataclass(frozen=True, eq=False)
class Pending:
    """A table with some rows replaced, which is not copied."""

    base: np.ndarray | Pending
    ids: np.ndarray
    rows: np.ndarray

    @property
    def shape(self) -> Shape:
        return self.base.shape

    @property
    def dtype(self) -> np.dtype:
        return self.base.dtype

    def layers(self) -> tuple[np.ndarray, list[Pending]]:
        """The table underneath, and the replacements in the order in which they were made."""
        table: np.ndarray | Pending = self
        found = []
        while isinstance(table, Pending):
            found.append(table)
            table = table.base
        return table, found[::-1]

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        base, layers = self.layers()
        table = base.copy()
        for layer in layers:
            table[layer.ids] = layer.rows
        return table


@cache
def zero_row(size: int) -> Rows:
    """What the id of no row reads, for rows of `size` bytes."""
    return as_rows(np.zeros((1, size), np.uint8), 1)


def _matrix(array: np.ndarray, lead: int) -> np.ndarray:
    if array.ndim != 2 or lead != 1:
        array = array.reshape(math.prod(array.shape[:lead]), math.prod(array.shape[lead:]))
    return array if array.strides[1] == array.itemsize else array.copy()


def as_rows(x: Any, lead: int) -> Rows:
    """`x` with its first `lead` axes as rows. An array is copied only if its rows are not contiguous."""
    if type(x) is Rows and len(x.shape) - len(x.row) == lead:
        return x
    x = np.asarray(x)
    matrix, shape = _matrix(x, lead), x.shape
    addresses = kernels.every_row(address_of(matrix), matrix.strides[0], len(matrix))
    return Rows(addresses, shape[:lead], shape[lead:], x.dtype, matrix)


def stored_rows(table: np.ndarray, ids: np.ndarray, no_row: int = 0) -> np.ndarray:
    """The addresses of rows in a table whose rows are contiguous, as a variable's are."""
    return kernels.rows_at(address_of(table), table.strides[0], len(table), ids, no_row)


def look_up(table: Any, ids: np.ndarray) -> Rows:
    base, layers = table.layers() if type(table) is Pending else (np.asarray(table), ())
    matrix, flat = _matrix(base, 1), ids.reshape(-1)
    addresses = stored_rows(matrix, flat, address_of(zero_row(matrix.shape[1] * base.itemsize).memory))
    memory: list[object] = [matrix]
    for layer in layers:
        places, newer = find(layer.ids, flat), as_rows(layer.rows, 1)
        addresses[places >= 0] = newer.addresses[places[places >= 0]]
        memory.append(newer)
    return Rows(addresses, ids.shape, base.shape[1:], base.dtype, memory)
