"""Compiled loops over rows. Rows are reached by address, so one kernel serves any dtype, stride and source.

Arrays that vary in type and number are passed as a vector of their `id`s, and their results stand end to end.
"""

import numpy as np
from numba import types
from numpy import uint64

from sparcel.graph.jit import jit, jit_for
from sparcel.runtime.pointers import add_row, array_at, copy_row, later_row, look_ahead, pointer, prefetch

Vector = np.ndarray
INT, VECTOR = types.int64, types.Array(types.int64, 1, "C")
CARRIED_AFTER = 64  # a float32 sum of many more terms would drift; twice this must fit a byte


@jit
def bounds_of(arrays: Vector) -> Vector:
    """Where each starts when they stand end to end, and where the last one ends."""
    bounds = np.zeros(len(arrays) + 1, np.int64)
    for k in range(len(arrays)):
        bounds[k + 1] = bounds[k] + array_at(arrays[k]).rows
    return bounds


@jit_for(VECTOR)
def joined(arrays: Vector) -> Vector:
    """The numbers in each vector, and the addresses of the rows of each matrix."""
    found, done = np.empty(bounds_of(arrays)[-1], np.int64), 0
    for array in arrays:
        first, rank, rows, stride = array_at(array)
        mine, done = found[done : done + rows], done + rows
        for k in range(rows):
            mine[k] = pointer(first + k * stride, found.dtype)[0] if rank == 1 else first + k * stride
    return found


@jit_for(INT, INT, INT)
def strided_rows(array: int, lead: int, count: int) -> Vector:
    """The addresses of the `count` rows, at least one, that the array's first `lead` axes span."""
    found, done = np.full(count, array_at(array).first), uint64(1)
    for axis in range(lead - 1, -1, -1):
        (_, _, size, stride), inner = array_at(array, axis), done
        for k in range(1, size):
            for j in range(inner):
                found[done + j] = found[j] + k * stride
            done += inner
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


@jit
def checked(ids: Vector, sizes: Vector, padding: int | None) -> Vector | None:
    """The ids counted from the start, or None if one is out of range. Each vector of them has its own size."""
    found, done, within = joined(ids), 0, True
    for run, size in enumerate(sizes):
        count = array_at(ids[run]).rows
        mine, done = found[done : done + count], done + count
        for k in range(count):
            given = mine[k]
            row = given + size if given < 0 else given
            is_padding = False if padding is None else given == padding
            within &= is_padding | bool(uint64(row) < uint64(size))
            mine[k] = row if padding is None else -1 if is_padding | (row == padding) else row
    return found if within else None


@jit_for(VECTOR, INT, INT)
def copy_rows(addresses: Vector, to: int, size: int) -> None:
    ahead = look_ahead(size)
    for k in range(len(addresses)):
        copy_row(to + k * size, addresses[k], addresses[later_row(k, ahead, len(addresses))], size)


@jit_for(VECTOR, INT, VECTOR)
def join_rows(addresses: Vector, to: int, sizes: Vector) -> None:
    """Like `copy_rows` for several parts side by side, whose addresses follow one another."""
    rows, ahead = len(addresses) // len(sizes), look_ahead(sum(sizes))  # the method `sum` would load SciPy
    for row in range(rows):
        later = np.int64(later_row(row, ahead, rows))
        for part in range(len(sizes)):
            copy_row(to, addresses[uint64(part * rows + row)], addresses[uint64(part * rows + later)], sizes[part])
            to += sizes[part]


@jit
def scale_rows(addresses: Vector, weights: Vector, target: np.ndarray) -> None:
    ahead = look_ahead(target.shape[1] * target.itemsize)
    for k in range(len(addresses)):
        row, weight = pointer(addresses[k], target.dtype), weights[k]
        prefetch(addresses[later_row(k, ahead, len(addresses))])
        for j in range(target.shape[1]):
            target[k, j] = row[j] * weight


@jit
def _add_until_carry(
    addresses: Vector, targets: Vector, sums: np.ndarray, weights: Vector | None, terms: Vector, done: int
) -> int:
    """Gives the position of the row that made a sum due to be carried, or else their count."""
    first, width, size = np.int64(sums.ctypes.data), sums.shape[1], sums.shape[1] * sums.itemsize
    ahead, drifts = look_ahead(size), sums.dtype.type(0.5) != 0  # integers do not
    for k in range(done, len(addresses)):
        target, later = targets[uint64(k)], later_row(k, ahead, len(addresses))
        if target < 0:
            continue
        to, row = pointer(first + target * size, sums.dtype), pointer(addresses[uint64(k)], sums.dtype)
        weight = None if weights is None else weights[uint64(k)]
        add_row(to, row, weight, width, sums.itemsize, (addresses[later], first + targets[later] * size))
        terms[uint64(target)] += 1
        if terms[uint64(target)] % CARRIED_AFTER == 0 and drifts:
            return k
    return len(addresses)


@jit
def add_rows(addresses: Vector, targets: Vector, sums: np.ndarray, weights: Vector | None) -> None:
    """Add each row, times its weight, to its target among the `sums`, if any. Long sums are carried over in float64."""
    terms, carriers, carried = np.zeros(len(sums), np.uint8), np.empty(len(sums), np.int64), 0
    most, width = len(targets) // CARRIED_AFTER, sums.shape[1]
    carries, owners = np.empty((most, width)), np.empty(most, np.int64)
    due = _add_until_carry(addresses, targets, sums, weights, terms, np.int64(0))
    while due < len(addresses):
        target = uint64(targets[due])
        if terms[target] == CARRIED_AFTER:
            carriers[target], owners[carried], carries[carried] = carried, target, 0
            carried += 1
        carrier, terms[target] = uint64(carriers[target]), CARRIED_AFTER  # so that a byte holds the count
        for j in range(width):
            carries[carrier, j], sums[target, j] = carries[carrier, j] + sums[target, j], 0
        due = _add_until_carry(addresses, targets, sums, weights, terms, due + 1)
    for k in range(carried):
        for j in range(width):
            sums[uint64(owners[k]), j] += carries[k, j]


@jit
def sum_at(sums: np.ndarray, ids: Vector, terms: np.ndarray) -> None:
    """Zeros with `sums[:, ids] += terms`, on three contiguous axes, with repeats and without the id of no row."""
    width, size = sums.shape[2], sums.shape[2] * sums.itemsize
    for outer in range(len(sums)):
        first, given = np.int64(sums[outer].ctypes.data), np.int64(terms[outer].ctypes.data)
        totals, numbers = pointer(first, sums.dtype), pointer(given, sums.dtype)
        for j in range(sums.shape[1] * width):
            totals[j] = 0
        for k in range(len(ids)):
            if ids[k] >= 0 and width == 1:
                totals[ids[k]] += numbers[k]
            elif ids[k] >= 0:
                to, row = pointer(first + ids[k] * size, sums.dtype), pointer(given + k * size, sums.dtype)
                add_row(to, row, None, width, sums.itemsize, None)
