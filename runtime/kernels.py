"""Compiled loops over rows. Rows are reached by address, so one kernel serves any dtype, stride and source."""

from typing import Any

import numpy as np
from numba import types

from sparcel.graph.jit import jit, jit_for
from sparcel.runtime.pointers import copy_bytes, pointer, prefetch

Vector = np.ndarray
_BYTES = types.Array(types.uint8, 2, "A", readonly=True)
_IDS = types.Array(types.int64, 1, "A", readonly=True)
_LINE = 64
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


@jit
def fetch_ahead(addresses: Vector, row: int, size: int) -> None:
    """Start loading a later row, about two kilobytes on, so that cache misses overlap."""
    later = row + (16 if size <= 2 * _LINE else 8)
    if later < len(addresses):
        for line in range(addresses[later] & -_LINE, addresses[later] + min(size, 8 * _LINE), _LINE):
            prefetch(line)


@jit_for(_BYTES)
def every_row(rows: np.ndarray) -> Vector:
    first, stride = np.int64(rows.ctypes.data), rows.strides[0]
    addresses = np.empty(len(rows), np.int64)
    for k in range(len(rows)):
        addresses[k] = first + k * stride
    return addresses


@jit_for(_BYTES, _IDS, _BYTES)
def rows_at(rows: np.ndarray, ids: Vector, zeros: np.ndarray) -> Vector:
    first, stride = np.int64(rows.ctypes.data), rows.strides[0]
    addresses = np.empty(len(ids), np.int64)
    for k in range(len(ids)):
        if ids[k] >= len(rows):
            raise IndexError("an id is out of range")
        addresses[k] = first + ids[k] * stride if ids[k] >= 0 else np.int64(zeros.ctypes.data)
    return addresses


@jit_for(_IDS, _BYTES)
def copy_rows(addresses: Vector, target: np.ndarray) -> None:
    first, stride, size = np.int64(target.ctypes.data), target.strides[0], target.shape[1]
    for k in range(len(addresses)):
        fetch_ahead(addresses, k, size)
        copy_bytes(first + k * stride, addresses[k], size)


@jit_for(_IDS, types.int64)
def checked(ids: Vector, size: int) -> tuple[Vector, bool]:
    """A contiguous copy, and whether it needs no more than that: all ids are in `range(size)`."""
    copy, plain = np.empty(len(ids), np.int64), True
    for k in range(len(ids)):
        copy[k] = ids[k]
        plain &= bool(np.uint64(ids[k]) < np.uint64(size))
    return copy, plain


@jit_for(_IDS, types.int64)
def group(ids: Vector, shards: int) -> tuple[Vector, Vector, Vector]:
    """Each id's place among the distinct ones (-1 for no row), those as rows of their shards, and each shard's start.

    Distinct ids stand shard by shard, and within a shard in the order of their first appearance.
    """
    bits = 4
    while 1 << bits < 4 * len(ids):
        bits += 1
    table = np.full(1 << bits, -1, np.int32)
    places, distinct, count = np.empty(len(ids), np.int64), np.empty(len(ids), np.int64), 0
    for k in range(len(ids)):
        if ids[k] < 0:
            places[k] = -1
            continue
        slot = np.int64(np.uint64(ids[k]) * _GOLDEN >> np.uint64(64 - bits))
        while table[slot] >= 0 and distinct[table[slot]] != ids[k]:
            slot = (slot + 1) & (len(table) - 1)
        if table[slot] < 0:
            table[slot], distinct[count] = count, ids[k]
            count += 1
        places[k] = table[slot]
    starts = np.zeros(shards + 1, np.int64)
    if shards == 1:
        starts[1] = count
        return places, distinct[:count], starts
    moved, local = np.empty(count, np.int64), np.empty(count, np.int64)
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
        if places[k] >= 0:
            places[k] = moved[places[k]]
    return places, local, starts


@jit
def _add_up(addresses: Vector, start: int, stop: int, target: np.ndarray, wide: np.ndarray) -> None:
    """Short runs are added in their own dtype, and those sums in float64: a hot id's long sum would drift."""
    width, size = len(target), target.nbytes
    for block in range(start, stop, 64):
        fetch_ahead(addresses, block, size)
        copy_bytes(np.int64(target.ctypes.data), addresses[block], size)
        for k in range(block + 1, min(block + 64, stop)):
            fetch_ahead(addresses, k, size)
            row = pointer(addresses[k], target.dtype)
            for j in range(width):
                target[j] += row[j]
        if stop - start > 64:
            for j in range(width):
                wide[j] = target[j] if block == start else wide[j] + target[j]
                target[j] = wide[j]


@jit
def sum_runs(addresses: Vector, counts: Vector, sums: np.ndarray) -> None:
    wide, start = np.empty(sums.shape[1]), 0
    for run in range(len(counts)):
        if counts[run]:
            _add_up(addresses, start, start + counts[run], sums[run], wide)
        else:
            for j in range(sums.shape[1]):
                sums[run, j] = 0
        start += counts[run]


@jit
def merge(addresses: Vector, places: Vector, count: int, zeros: np.ndarray) -> tuple[Vector, np.ndarray]:
    """The address of each place's summed row, and the memory of those that took a sum. A lone row is not copied."""
    counts, merged = np.zeros(count, np.int64), np.empty(count, np.int64)
    for k in range(len(places)):
        if places[k] >= 0:
            counts[places[k]] += 1
            merged[places[k]] = addresses[k]
    cursor, repeated, total = np.empty(count, np.int64), 0, 0
    for place in range(count):
        cursor[place] = total
        if counts[place] > 1:
            repeated, total = repeated + 1, total + counts[place]
    runs = np.empty(total, np.int64)
    for k in range(len(places)):
        if places[k] >= 0 and counts[places[k]] > 1:
            runs[cursor[places[k]]] = addresses[k]
            cursor[places[k]] += 1
    sums, wide, row = np.empty((repeated, len(zeros)), zeros.dtype), np.empty(len(zeros)), 0
    for place in range(count):
        if counts[place] > 1:
            _add_up(runs, cursor[place] - counts[place], cursor[place], sums[row], wide)
            merged[place] = np.int64(sums.ctypes.data) + row * sums.strides[0]
            row += 1
    return merged, sums


@jit
def row_sum(row: np.ndarray) -> Any:
    """By folding in halves, which vectorises in a fixed order. It overwrites the row."""
    count = len(row)
    while count > 8:
        half = count >> 1
        low, high = (
            pointer(np.int64(row.ctypes.data), row.dtype),
            pointer(np.int64(row.ctypes.data) + (count - half) * row.itemsize, row.dtype),
        )
        for j in range(half):
            low[j] += high[j]
        count -= half
    total = row[0]
    for j in range(1, count):
        total += row[j]
    return total
