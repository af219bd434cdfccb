"""The order and the top of each row, and the largest rows at each id. As in NumPy, NaN is larger than any number."""

import math
from typing import Any

import numpy as np

from sparcel.graph.alignment import is_large
from sparcel.graph.ir import Node
from sparcel.graph.jit import jit
from sparcel.graph.ops.reduction import limits
from sparcel.graph.registry import OPS
from sparcel.graph.types import FULL_FLOATS
from sparcel.runtime.halves import for_dtype
from sparcel.runtime.instructions import Fast, Kernel
from sparcel.runtime.kernels import Vector
from sparcel.runtime.lookups import scatter_targets
from sparcel.runtime.pointers import later_row, look_ahead, pointer, prefetch
from sparcel.runtime.rows import as_rows
from sparcel.runtime.sorting import stable_order


@jit
def _ranks_below(row: Any, i: int, j: int) -> bool:
    """Of two equal values, the later one does."""
    x, y = row[i], row[j]
    return bool((x < y) | ((x == y) & (i > j)) | ((y != y) & ((x == x) | (i > j))))


@jit
def _sink(row: Any, heap: Any, size: int, place: int, position: int) -> None:
    """Put `position` at `place` or under it, in a heap that has the lowest rank on top."""
    while 2 * place + 1 < size:
        left, right = 2 * place + 1, min(2 * place + 2, size - 1)
        child = left + _ranks_below(row, heap[right], heap[left])
        if _ranks_below(row, position, heap[child]):
            break
        heap[place], place = heap[child], child
    heap[place] = position


@jit
def _reached(row: Any, length: int, k: int) -> Any:
    """A value that `k` entries reach: one in each lane, when the row is dealt to so many."""
    lanes = np.full(k, -np.inf)
    for first in range(length % k, length, k):
        for j in range(k):
            lanes[j] = row[first + j] if row[first + j] > lanes[j] else lanes[j]
    return lanes.min()


@jit
def _top_positions(addresses: Vector, length: int, dtype: np.dtype, found: np.ndarray) -> None:
    k = found.shape[1]
    usual = int(k * np.log(length / k)) + 1  # how many entries the heap takes from a row in random order
    for number, address in enumerate(addresses):
        row, heap = pointer(address, dtype), pointer(np.int64(found.ctypes.data) + number * k * 8, found.dtype)
        for position in range(k - 1, -1, -1):
            _sink(row, heap, k, position, position)
        floor, bound, taken = row[heap[0]], -np.inf, 0
        for position in range(k, length):
            if not row[position] <= floor and floor == floor and not row[position] < bound:
                _sink(row, heap, k, 0, position)
                floor, taken = row[heap[0]], taken + 1
                if taken == 2 * usual:  # the row rises, and all of it would go through the heap
                    bound = _reached(row, length, k)
        for size in range(k - 1, 0, -1):
            last, heap[size] = heap[size], heap[0]
            _sink(row, heap, size, 0, last)


def _top_k(node: Node) -> Kernel | None:
    def top_k(x: np.ndarray) -> np.ndarray:
        if k > x.shape[-1]:
            return OPS["TopK"].bound(node.attrs)(x)  # which says what is wrong
        rows, found = as_rows(x, x.ndim - 1), np.empty((*x.shape[:-1], k), np.int64)
        _top_positions(rows.addresses, x.shape[-1], x.dtype, found.reshape(-1, k))
        return found

    k, scores = node.attrs["k"], node.inputs[0]
    return top_k if k > 1 and scores.dtype in FULL_FLOATS and is_large(scores) else None


@jit
def _raise_to(addresses: Vector, targets: Vector, largest: np.ndarray) -> None:
    first, size = np.int64(largest.ctypes.data), largest.shape[1] * largest.itemsize
    ahead = look_ahead(size)
    for k in range(len(addresses)):
        to, row = pointer(first + targets[k] * size, largest.dtype), pointer(addresses[k], largest.dtype)
        later = addresses[later_row(k, ahead, len(addresses))]
        prefetch(later)
        prefetch(later + size - 1)
        for j in range(largest.shape[1] if targets[k] >= 0 else 0):
            to[j] = np.maximum(row[j], to[j])  # a choice would become a masked store, which is slow on AMD


def largest_at(x: Any, lead: int, targets: Vector, count: int) -> np.ndarray:
    """For each of `count` targets, the largest of the rows that go there. The first `lead` axes span the rows."""
    rows = as_rows(x, lead)
    largest = np.full((count, math.prod(rows.row)), limits(x.dtype)[0], x.dtype)
    _raise_to(rows.addresses, targets, largest.view(np.uint8) if x.dtype == bool else largest)
    return largest.reshape(count, *rows.row)


def _scatter_max(node: Node) -> Kernel | None:
    def scatter_max(like: Any, ids: np.ndarray, rows: Any) -> np.ndarray:
        flat, count, _ = scatter_targets(like, ids, rows, node.attrs.get("batch", 0))
        return largest_at(rows, ids.ndim, flat, count).reshape(like.shape)

    dtype = node.outputs[0].dtype
    kernel = scatter_max if dtype.kind != "f" else for_dtype(dtype, scatter_max, slice(2, None))
    return kernel if is_large(node.inputs[2]) else None


FAST = {
    "TopK": Fast(_top_k),
    "ArgSort": Fast(lambda _: stable_order),
    "ScatterMax": Fast(_scatter_max, slice(0, None, 2)),
}
