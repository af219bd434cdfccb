"""Compiled loops over rows. Rows are reached by address, so one kernel serves any dtype, stride and source.

Arrays that vary in type and number are passed as a vector of their `id`s, and their results stand end to end.
"""

import numpy as np
from numba import types

from sparcel.graph.jit import jit, jit_for
from sparcel.runtime.pointers import LANES, add_lanes, array_at, copy_bytes, look_ahead, pointer, prefetch

Vector = np.ndarray
INT, VECTOR = types.int64, types.Array(types.int64, 1, "C")
CARRIED_AFTER = 64  # a float32 sum of many more terms would drift; twice this must fit a byte


@jit
def length(arrays: Vector) -> int:
    total = 0
    for array in arrays:
        total += array_at(array).rows
    return total


@jit_for(VECTOR)
def joined(arrays: Vector) -> Vector:
    """The numbers in each vector, and the addresses of the rows of each matrix."""
    found, done = np.empty(length(arrays), np.int64), 0
    for array in arrays:
        first, rank, rows, stride = array_at(array)
        mine, done = found[done : done + rows], done + rows
        for k in range(rows):
            mine[k] = pointer(first + k * stride, found.dtype)[0] if rank == 1 else first + k * stride
    return found


@jit_for(VECTOR, INT)
def rows_at(arrays: Vector, zeros: int) -> Vector:
    """The address of each id's row. `arrays` has some tables, and then a vector of ids for each."""
    tables, ids = arrays[: len(arrays) // 2], arrays[len(arrays) // 2 :]
    found, done, beyond = joined(ids), 0, False
    for run, table in enumerate(tables):
        (first, _, rows, stride), count = array_at(table), array_at(ids[run]).rows
        mine, done = found[done : done + count], done + count
        for k in range(count):
            beyond |= mine[k] >= rows
            mine[k] = first + mine[k] * stride if mine[k] >= 0 else zeros
    if beyond:
        raise IndexError("an id is out of range")
    return found


@jit_for(VECTOR)
def checked(given: Vector) -> Vector | None:
    """The ids counted from the start, or None if one is out of range. `given` has vectors, and then a size for each."""
    ids, sizes = given[: len(given) // 2], given[len(given) // 2 :]
    found, done, within = joined(ids), 0, True
    for run, size in enumerate(sizes):
        count = array_at(ids[run]).rows
        mine, done = found[done : done + count], done + count
        for k in range(count):
            mine[k] += size if mine[k] < 0 else 0
            within &= bool(np.uint64(mine[k]) < np.uint64(size))
    return found if within else None


@jit
def later_row(addresses: Vector, k: int, size: int) -> int:
    """The row to start loading while row `k` is worked on."""
    return addresses[np.uint64(min(k + look_ahead(size), len(addresses) - 1))]


@jit
def _copy_row(to: int, row: int, later: int, size: int) -> None:
    prefetch(later + size - 1)
    if size >= 32:
        for start in range(0, size - 32, 32):
            prefetch(later + start)
            copy_bytes(to + start, row + start, 32)
        copy_bytes(to + size - 32, row + size - 32, 32)
    elif size == 4:  # a weight or a bias for each id
        copy_bytes(to, row, 4)
    else:
        copy_bytes(to, row, size)


@jit_for(VECTOR, INT, INT)
def copy_rows(addresses: Vector, to: int, size: int) -> None:
    for k in range(len(addresses)):
        _copy_row(to + k * size, addresses[k], later_row(addresses, k, size), size)


@jit_for(VECTOR, INT, VECTOR)
def join_rows(addresses: Vector, to: int, sizes: Vector) -> None:
    """Like `copy_rows` for several parts side by side, whose addresses follow one another."""
    rows, ahead = len(addresses) // len(sizes), look_ahead(sum(sizes))  # the method `sum` would load SciPy
    for row in range(rows):
        later = min(row + ahead, rows - 1)
        for part, size in enumerate(sizes):
            _copy_row(to, addresses[np.uint64(part * rows + row)], addresses[np.uint64(part * rows + later)], size)
            to += size


@jit
def add_rows(addresses: Vector, targets: Vector, sums: np.ndarray) -> None:
    """Add each row to its target among the `sums`. Every `CARRIED_AFTER` terms, a sum is carried over in float64."""
    first, width, size = np.int64(sums.ctypes.data), sums.shape[1], sums.shape[1] * sums.itemsize
    terms, carriers, carried = np.zeros(len(sums), np.uint8), np.empty(len(sums), np.int64), 0
    carries, owners = (
        np.empty((len(targets) // CARRIED_AFTER, width)),
        np.empty(len(targets) // CARRIED_AFTER, np.int64),
    )
    for k in range(len(addresses)):
        target, later = np.uint64(targets[k]), later_row(addresses, k, size)
        to, row = pointer(first + targets[k] * size, sums.dtype), pointer(addresses[k], sums.dtype)
        coming = later_row(targets, k, size)
        prefetch(later + size - 1)
        prefetch(first + coming * size + size - 1)
        prefetch(np.int64(terms.ctypes.data) + coming)
        for start in range(0, width - LANES + 1, LANES):
            prefetch(later + start * sums.itemsize)
            prefetch(first + coming * size + start * sums.itemsize)
            add_lanes(to, row, start)
        for j in range(width & -LANES, width):
            to[j] += row[j]
        terms[target] += 1
        if terms[target] % CARRIED_AFTER == 0:
            if terms[target] == CARRIED_AFTER:
                carriers[target], owners[carried], carries[carried] = carried, target, 0
                carried += 1
            carry, terms[target] = carries[carriers[target]], CARRIED_AFTER  # so that a byte holds the count
            for j in range(width):
                carry[j], to[j] = carry[j] + to[j], 0
    for k in range(carried):
        for j in range(width):
            sums[owners[k], j] += carries[k, j]


@jit
def add_at(sums: np.ndarray, ids: Vector, terms: np.ndarray) -> None:
    """`sums[:, ids] += terms`, on three axes, with repeats and without the id of no row."""
    for outer in range(len(sums)):
        for k in range(len(ids)):
            for inner in range(sums.shape[2] if ids[k] >= 0 else 0):
                sums[outer, np.uint64(ids[k]), inner] += terms[outer, k, inner]
