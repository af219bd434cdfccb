"""The order of each row, its top, and where values belong in an order. As in NumPy, NaN is larger than any number.

A heap or a plain binary search would spend most of its time on branches that cannot be predicted.
"""

from typing import Any

import numpy as np
from numpy import uint64

from sparcel.graph.alignment import is_large
from sparcel.graph.ir import Node
from sparcel.graph.jit import jit
from sparcel.graph.registry import OPS
from sparcel.graph.types import FULL_FLOATS, INDEX
from sparcel.runtime.instructions import Fast, Kernel
from sparcel.runtime.kernels import Vector
from sparcel.runtime.pointers import inlined, pointer
from sparcel.runtime.rows import as_rows
from sparcel.runtime.sorting import BLOCK, compared, ones, stable_order

_AT_ONCE = 1 << 18  # entries; they are still in the cache for a second pass
_SEARCHES = 256  # that go step by step together


@jit
def _lane_maxima(addresses: Vector, length: int, lanes: np.ndarray) -> None:
    """The largest number in each lane, when a row is dealt to them. Each round skips one, to break any even period."""
    width = lanes.shape[1]
    for number, address in enumerate(addresses):
        mine = lanes[number]
        for first in range(0, length, width + 1):
            part = pointer(address + first * lanes.itemsize, lanes.dtype)
            for j in range(min(width, length - first)):
                mine[j] = np.fmax(mine[j], part[j])


@jit
def _reaching(addresses: Vector, length: int, bounds: Vector, k: int) -> tuple[np.ndarray, np.ndarray]:
    """The positions and values of each row's entries above its bound, NaN too, and of the first `k` that equal it.

    A row with fewer than another ends in values of -inf, which have no positions.
    """
    positions, counts = np.empty((len(addresses), length), np.int64), np.empty(len(addresses), np.int64)
    beyond = np.nextafter(bounds, bounds.dtype.type(np.inf))
    for number, address in enumerate(addresses):
        row, bound, count, ties = pointer(address, bounds.dtype), bounds[number], 0, 0
        for first in range(0, length, BLOCK):
            start = min(first, length - BLOCK)
            below = compared(address + start * bounds.itemsize, "<", bound if ties < k else beyond[number])
            bits = (~below % (1 << BLOCK)) >> (first - start)
            while bits:
                position = positions[number, count] = first + ones((bits - 1) & ~bits)  # that of the lowest bit
                ties += row[position] == bound
                count += (row[position] != bound) | (ties <= k)
                bits &= bits - 1
        counts[number] = count
    values = np.full((len(addresses), counts.max()), -np.inf, bounds.dtype)
    for number, address in enumerate(addresses):
        for j in range(counts[number]):
            values[number, j] = pointer(address, bounds.dtype)[positions[number, j]]
    return positions, values


def _descending(x: np.ndarray, k: int) -> np.ndarray:
    """Backwards, since ties go to the lower position."""
    return x.shape[-1] - 1 - stable_order(x[..., ::-1])[..., : -k - 1 : -1]


def _top_positions(addresses: Vector, length: int, dtype: np.dtype, k: int) -> np.ndarray:
    """`k` entries reach the k-th largest of the lanes' maxima, and few more do."""
    lanes = np.full((len(addresses), _lanes_for(k)), -np.inf, dtype)
    _lane_maxima(addresses, length, lanes)
    lanes.sort()
    positions, values = _reaching(addresses, length, lanes[:, -k].copy(), k)
    return positions[np.arange(len(addresses))[:, None], _descending(values, k)]


def _lanes_for(k: int) -> int:
    return -(-2 * k // BLOCK) * BLOCK


def _top_k(node: Node) -> Kernel | None:
    def top_k(x: np.ndarray) -> np.ndarray:
        length = x.shape[-1]
        if k > length or not x.size:
            return OPS["TopK"].bound(node.attrs)(x)  # which says what is wrong
        if length < _lanes_for(k):
            return _descending(x, k)
        rows, found = as_rows(x, x.ndim - 1), np.empty((x.size // length, k), INDEX)
        for first in range(0, len(found), count := max(1, _AT_ONCE // length)):
            found[first : first + count] = _top_positions(rows.addresses[first : first + count], length, x.dtype, k)
        return found.reshape(*x.shape[:-1], k)

    k, scores = node.attrs["k"], node.inputs[0]
    return top_k if k > 1 and scores.dtype in FULL_FLOATS and is_large(scores) else None


@inlined
def _is_less(x: Any, y: Any) -> Any:
    return (x < y) | ((y != y) & (x == x))


@jit
def _places(known: Vector, values: Vector, is_right: bool) -> Vector:
    """Many searches take each step together, so that none waits for its own last load."""
    places = np.zeros(len(values), np.uint64)
    for first in range(0, len(values), _SEARCHES):
        mine, sought, size = places[first : first + _SEARCHES], values[first : first + _SEARCHES], len(known)
        while size:
            step, size = uint64(size - size // 2), size // 2
            for k in range(len(mine)):
                probe = known[mine[k] + step - uint64(1)]
                mine[k] += step * uint64(not _is_less(sought[k], probe) if is_right else _is_less(probe, sought[k]))
    return places.view(np.int64)


def _search_sorted(node: Node) -> Kernel | None:
    def search(known: np.ndarray, x: np.ndarray) -> np.ndarray:
        return _places(np.ravel(known), np.ravel(x), is_right).reshape(x.shape)

    (known, x), is_right = node.inputs, node.attrs["side"] == "right"
    return search if known.dtype == x.dtype and x.dtype in (*FULL_FLOATS, INDEX) and is_large(x) else None


FAST = {"TopK": Fast(_top_k), "ArgSort": Fast(lambda _: stable_order), "SearchSorted": Fast(_search_sorted)}
