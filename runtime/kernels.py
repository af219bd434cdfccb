"""Compiled loops over rows. Rows are reached by address, so one kernel serves any dtype, stride and source.

Whether an id is new or repeated cannot be predicted, so the loops over ids do arithmetic where they might branch.
"""

import numpy as np
from numba import types

from sparcel.graph.jit import jit, jit_for
from sparcel.runtime.pointers import LANES, LINE, add_lanes, copy_bytes, look_ahead, pointer, prefetch

Vector = np.ndarray
_INT = types.int64
_IDS = types.Array(types.int64, 1, "A", readonly=True)
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_LONG_SUM = 256  # one of more terms is taken in float64, or it would drift


@jit_for(_INT, _INT, _INT)
def every_row(first: int, stride: int, count: int) -> Vector:
    addresses = np.empty(count, np.int64)
    for k in range(count):
        addresses[k] = first + k * stride
    return addresses


@jit_for(_INT, _INT, _INT, _IDS, _INT)
def rows_at(first: int, stride: int, count: int, ids: Vector, zeros: int) -> Vector:
    addresses = np.empty(len(ids), np.int64)
    for k in range(len(ids)):
        if ids[k] >= count:
            raise IndexError("an id is out of range")
        addresses[k] = first + ids[k] * stride if ids[k] >= 0 else zeros
    return addresses


@jit
def _later(addresses: Vector, k: int, size: int) -> int:
    """The row to start loading while row `k` is worked on."""
    return addresses[np.uint64(min(k + look_ahead(size), len(addresses) - 1))]


@jit
def _copy_row(to: int, row: int, later: int, size: int) -> None:
    prefetch(later + size - 1)
    if size < 32:
        copy_bytes(to, row, size)
        return
    for start in range(0, size - 32, 32):
        prefetch(later + start)
        copy_bytes(to + start, row + start, 32)
    copy_bytes(to + size - 32, row + size - 32, 32)


@jit_for(_IDS, _INT, _INT)
def copy_rows(addresses: Vector, to: int, size: int) -> None:
    for k in range(len(addresses)):
        _copy_row(to + k * size, addresses[k], _later(addresses, k, size), size)


@jit_for(_IDS, _INT, _IDS)
def join_rows(addresses: Vector, to: int, sizes: Vector) -> None:
    """Like `copy_rows` for several parts side by side, whose addresses follow one another."""
    rows, ahead = len(addresses) // len(sizes), look_ahead(sum(sizes))  # the method `sum` would load SciPy
    for row in range(rows):
        later = min(row + ahead, rows - 1)
        for part, size in enumerate(sizes):
            _copy_row(to, addresses[np.uint64(part * rows + row)], addresses[np.uint64(part * rows + later)], size)
            to += size


@jit_for(_IDS, _INT)
def checked(ids: Vector, size: int) -> Vector | None:
    """A contiguous copy, if it needs no more than that: all ids are in `range(size)`."""
    copy, plain = np.empty(len(ids), np.int64), True
    for k in range(len(ids)):
        copy[k] = ids[k]
        plain &= bool(np.uint64(ids[k]) < np.uint64(size))
    return copy if plain else None


@jit_for(_IDS, _INT)
def group(ids: Vector, shards: int) -> tuple[Vector, Vector, Vector]:
    """Each id's place among the distinct ones (-1 for no row), those as rows of their shards, and each shard's start.

    Distinct ids stand shard by shard, and within a shard in the order of their first appearance.
    """
    bits = 4
    while 1 << bits < 4 * len(ids):
        bits += 1
    table, mask = np.zeros(1 << bits, np.uint32), np.uint64((1 << bits) - 1)  # places, counted from 1
    places, seen, count = np.empty(len(ids), np.int64), np.empty(len(ids) + 1, np.int64), 0
    for k in range(len(ids)):
        id_ = seen[0] = ids[k]  # so that an empty slot ends the search as a match does
        if id_ < 0:
            places[k] = -1
            continue
        slot = np.uint64(id_) * _GOLDEN >> np.uint64(64 - bits)
        while seen[table[slot]] != id_:
            slot = (slot + np.uint64(1)) & mask
        new = int(table[slot] == 0)
        seen[count + 1] = id_
        count += new
        place = table[slot] | (count & -new)
        table[slot], places[k] = place, place - 1
    distinct, starts = seen[1 : count + 1], np.zeros(shards + 1, np.int64)
    if shards == 1:
        starts[1] = count
        return places, distinct, starts
    moved, local = np.full(count + 1, -1), np.empty(count, np.int64)  # no row stays no row
    for k in range(count):
        row = np.int64(np.uint64(distinct[k]) // np.uint64(shards))
        moved[k], distinct[k] = distinct[k] - row * shards, row
        starts[moved[k] + 1] += 1
    for shard in range(shards):
        starts[shard + 1] += starts[shard]
    filled = starts.copy()
    for k in range(count):
        shard = moved[k]
        moved[k], local[filled[shard]] = filled[shard], distinct[k]
        filled[shard] += 1
    for k in range(len(ids)):
        places[k] = moved[places[k]]
    return places, local, starts


@jit
def _add_rows(addresses: Vector, targets: Vector, sums: np.ndarray, like: np.ndarray) -> None:
    first, stride, width = np.int64(sums.ctypes.data), sums.strides[0], len(like)
    for k in range(len(addresses)):
        to, row = pointer(first + targets[k] * stride, sums.dtype), pointer(addresses[k], like.dtype)
        later = _later(addresses, k, like.nbytes)
        prefetch(later + like.nbytes - 1)
        for start in range(0, width - LANES + 1, LANES):
            prefetch(later + start * like.itemsize)
            add_lanes(to, row, start)
        for j in range(width & -LANES, width):
            to[j] += row[j]


@jit
def sum_into(addresses: Vector, targets: Vector, counts: Vector, like: np.ndarray) -> np.ndarray:
    """Sum `k` has `counts[k]` terms: the rows whose target is `k`. They have the dtype and the width of `like`."""
    sums = np.zeros((len(counts), len(like)), like.dtype)
    long, wide = np.full(len(counts), -1), 0
    for k in range(len(counts)):
        if counts[k] > _LONG_SUM:
            long[k], wide = wide, wide + 1
    if not wide:
        _add_rows(addresses, targets, sums, like)
        return sums
    # The terms of short sums go to the front, and those of long ones to the back.
    rows, places, front, back = np.empty_like(addresses), np.empty_like(targets), 0, len(addresses) - 1
    for k in range(len(addresses)):
        rows[front] = rows[back] = addresses[k]
        places[front], is_long = targets[k], long[targets[k]] >= 0
        places[back] = long[targets[k]] if is_long else targets[k]
        front, back = front + 1 - is_long, back - is_long
    exact = np.zeros((wide, len(like)))
    _add_rows(rows[:front], places[:front], sums, like)
    _add_rows(rows[front:], places[front:], exact, like)
    for k in range(len(counts)):
        for j in range(len(like) if long[k] >= 0 else 0):
            sums[k, j] = exact[long[k], j]
    return sums


@jit
def merge(ids: Vector, addresses: Vector, shards: int, like: np.ndarray) -> tuple[Vector, Vector, Vector, np.ndarray]:
    """`group`'s distinct ids and starts; the address of each one's summed row; and the memory of the sums.

    A lone row is not copied.
    """
    places, distinct, starts = group(ids, shards)
    count = len(distinct)
    counts, merged = np.zeros(count + 1, np.int64), np.empty(count + 1, np.int64)  # the last is for no row
    for k in range(len(places)):
        counts[places[k]] += 1
        merged[places[k]] = addresses[k]
    counts[count] = 0
    numbers, owners, sizes = np.empty_like(counts), np.empty_like(counts), np.empty_like(counts)
    repeated = terms = 0
    for place in range(count):
        numbers[place], owners[repeated], sizes[repeated] = repeated, place, counts[place]
        repeated += counts[place] > 1
    rows, targets = np.empty(len(places), np.int64), np.empty(len(places), np.int64)
    for k in range(len(places)):
        rows[terms], targets[terms] = addresses[k], numbers[places[k]]
        terms += counts[places[k]] > 1
    sums = sum_into(rows[:terms], targets[:terms], sizes[:repeated], like)
    for k in range(repeated):
        merged[owners[k]] = np.int64(sums.ctypes.data) + k * sums.strides[0]
    return distinct, starts, merged[:count], sums
