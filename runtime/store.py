"""The pieces of variables that one device holds, and what the driver may ask of them."""

import math
import mmap
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from sparcel.graph.codec import decode_attr
from sparcel.graph.initializers import row_blocks
from sparcel.graph.types import DTYPES, shard_shape

_HUGE_PAGE = 2 << 20
_BLOCK_ELEMENTS = 1 << 17


def allocate(shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
    """Zeros. A table starts on a page, so that its rows straddle few cache lines, and asks for huge ones."""
    size = math.prod(shape) * dtype.itemsize
    if size < mmap.PAGESIZE:
        return np.zeros(shape, dtype)
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    if size >= _HUGE_PAGE:
        with suppress(AttributeError, OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
    return np.ndarray(shape, dtype, memory)


class Store:
    """A scalar counts as one row. Each request takes plain values, then arrays, and gives a list of arrays."""

    def __init__(self) -> None:
        self.arrays: dict[str, np.ndarray] = {}

    def create(
        self, recipes: Mapping[str, Any], shape: Sequence[int], dtype: str, shard: int, shards: int
    ) -> list[Any]:
        """Some variables of one type. Their rows of each number lie side by side."""
        for name in recipes:
            self.drop(name)
        rows, row = shard_shape(tuple(shape), shard, shards)[:1], shape[1:]
        together = np.moveaxis(allocate((*rows, len(recipes), *row), DTYPES[dtype]), len(rows), 0)
        for k, (name, recipe) in enumerate(recipes.items()):
            self.arrays[name] = together[k, ...]
            if recipe is not None:
                initializer, array = decode_attr(recipe), np.atleast_1d(self.arrays[name])
                for part in row_blocks(len(array), math.prod(row), _BLOCK_ELEMENTS):
                    array[part] = initializer[np.arange(part.start, part.stop) * shards + shard]
        return []

    def drop(self, name: str) -> list[Any]:
        self.arrays.pop(name, None)
        return []

    def read(self, name: str, ids: np.ndarray) -> list[Any]:
        return [np.atleast_1d(self.arrays[name])[ids]]

    def write(self, name: str, ids: np.ndarray, rows: np.ndarray) -> list[Any]:
        np.atleast_1d(self.arrays[name])[ids] = rows
        return []
