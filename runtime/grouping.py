"""Compiled loops that find repeated ids. Those of several tables stand end to end, as runs between some `bounds`.

Whether an id is new or repeated cannot be predicted, so they write either way and count only what they keep.
Indices are unsigned, or each use would check for a negative one.
"""

import numpy as np
from numpy import uint32, uint64

from sparcel.graph.jit import jit, jit_for
from sparcel.runtime.kernels import INT, VECTOR, Vector, add_rows, bounds_of, copy_rows, joined, scale_rows

_GOLDEN, _ONE = uint64(0x9E3779B97F4A7C15), uint64(1)


@jit
def _firsts(ids: Vector, bounds: Vector, least: int) -> Vector:
    """The position at which each id first appears in its run. For an id below `least`, it is one past the end."""
    firsts = np.empty(len(ids), uint32)
    for run in range(len(bounds) - 1):
        bits = 4
        while 1 << bits < 4 * (bounds[run + 1] - bounds[run]):
            bits += 1
        table, mask = np.zeros(1 << bits, uint32), uint64((1 << bits) - 1)  # positions, counted from 1
        for k in range(uint64(bounds[run]), uint64(bounds[run + 1])):
            if ids[k] < least:
                firsts[k] = len(ids)
                continue
            slot = uint64(ids[k]) * _GOLDEN >> uint64(64 - bits)
            while True:
                first = table[slot] or uint32(k + _ONE)  # so that an empty slot ends the search as a match does
                if ids[first - _ONE] == ids[k]:
                    break
                slot = (slot + _ONE) & mask
            table[slot], firsts[k] = first, first - _ONE
    return firsts


def find(distinct: Vector, ids: np.ndarray) -> np.ndarray:
    """Where each id first stands among the `distinct` ones, or -1."""
    both = np.array(ids) if ids is distinct else np.concatenate([distinct, ids.reshape(-1)])
    every = _firsts(both, np.array([0, len(both)]), -(2**63))
    firsts = every[len(both) - ids.size :].astype(np.int64).reshape(ids.shape)
    return np.where(firsts < len(distinct), firsts, -1)


@jit
def _deal(ids: Vector, firsts: Vector, bounds: Vector, shards: int) -> tuple[Vector, Vector, Vector]:
    """The distinct ids as rows of their shards, the position of each, and where each run's shards start.

    Within a shard they stand in the order of their first appearance.
    """
    rows, positions, count = np.empty(len(ids), np.int64), np.empty(len(ids), uint32), uint64(0)
    ends = np.zeros(len(bounds), np.int64)
    for run in range(len(bounds) - 1):
        for k in range(uint64(bounds[run]), uint64(bounds[run + 1])):
            positions[count], rows[count] = k, ids[k]
            count += uint64(firsts[k] == k)
        ends[run + 1] = count
    if shards == 1:
        return rows[:count], positions[:count], ends
    owners, ranks = np.empty(count, uint32), np.empty(count, uint32)
    starts = np.zeros((len(bounds) - 1) * shards + 1, np.int64)
    for run in range(len(bounds) - 1):
        for k in range(uint64(ends[run]), uint64(ends[run + 1])):
            row = np.int64((rows[k] + 0.5) * (1 / shards))  # quicker than dividing, and exact for any table's rows
            owner = uint64((run - row) * shards + rows[k])
            rows[k], owners[k], ranks[k] = row, owner, starts[owner + _ONE]
            starts[owner + _ONE] += 1
    for k in range(1, len(starts)):
        starts[k] += starts[k - 1]
    dealt_rows, dealt_positions = np.empty(count, np.int64), np.empty(count, uint32)
    for k in range(count):
        place = uint64(starts[owners[k]] + ranks[k])
        dealt_rows[place], dealt_positions[place] = rows[k], positions[k]
    return dealt_rows, dealt_positions, starts


@jit
def _sum_repeats(addresses: Vector, firsts: Vector, like: np.ndarray, weights: Vector | None) -> np.ndarray:
    """The sums of the ids that repeat, or with `weights` of all. Each one's address replaces its first row's."""
    repeats, count = np.empty(len(firsts), uint32), uint64(0)
    for k in range(len(firsts)):
        repeats[count] = k
        count += uint64(firsts[k] < k)
    terms, targets, owners = np.empty(count, np.int64), np.empty(count, np.int64), np.empty(len(firsts) + 1, uint32)
    numbers, summed = np.zeros(len(firsts), uint32), uint64(0)  # counted from 1
    for k in range(count):
        first = firsts[repeats[k]]
        number = numbers[first] or uint32(summed + _ONE)
        terms[k], targets[k], numbers[first], owners[summed] = addresses[repeats[k]], number - _ONE, number, first
        summed += uint64(number > summed)
    if weights is not None:
        for k in range(len(firsts)):
            owners[summed] = k
            summed += uint64((firsts[k] == k) & (numbers[k] == 0))
    sums, leading = np.empty((np.int64(summed), like.size), like.dtype), np.empty(summed, np.int64)
    start = np.int64(sums.ctypes.data)
    for k in range(len(sums)):
        leading[k], addresses[owners[k]] = addresses[owners[k]], start + k * like.nbytes
    if weights is None:
        copy_rows(leading, start, like.nbytes)
        add_rows(terms, targets, sums, None)
    else:
        scale_rows(leading, weights[owners[:summed]], sums)
        add_rows(terms, targets, sums, weights[repeats[:count]])
    return sums


@jit_for(VECTOR, INT)
def route(arrays: Vector, shards: int) -> tuple[Vector, Vector, Vector]:
    """For each of some vectors: each id's place among the distinct ones or -1, their rows, and each shard's start."""
    ids, bounds = joined(arrays), bounds_of(arrays)
    firsts, moved = _firsts(ids, bounds, 0), np.empty(len(ids) + 1, np.int64)
    rows, positions, starts = _deal(ids, firsts, bounds, shards)
    for run in range(len(arrays)):
        start = starts[run * shards]
        for place in range(starts[(run + 1) * shards] - start):
            moved[positions[uint64(start + place)]] = place
    moved[-1] = -1
    for k in range(len(ids)):
        ids[k] = moved[firsts[k]]
    return ids, rows, starts


@jit
def merge(arrays: Vector, each: int, shards: int, like: np.ndarray, weights: Vector | None) -> tuple[np.ndarray, ...]:
    """For `each` pairs at a time: the distinct ids' rows, each shard's start, the sums' addresses, and their memory.

    `arrays` has vectors of ids, and then the rows of each. A lone row is not copied, unless there are `weights`.
    """
    vectors, sources = arrays[: len(arrays) // 2], arrays[len(arrays) // 2 :]
    pairs, counts, bounds = bounds_of(vectors), bounds_of(sources), np.empty(len(vectors) // each + 1, np.int64)
    for k in range(len(pairs)):
        if pairs[k] != counts[k]:
            raise ValueError("a gradient does not have one row for each id")
    for run in range(len(bounds)):
        bounds[run] = pairs[run * each]
    ids, addresses = joined(vectors), joined(sources)
    firsts = _firsts(ids, bounds, 0)
    sums = _sum_repeats(addresses, firsts, like, weights)
    rows, positions, starts = _deal(ids, firsts, bounds, shards)
    merged = np.empty(len(rows), np.int64)
    for k in range(len(rows)):
        merged[k] = addresses[positions[k]]
    return rows, starts, merged, sums
