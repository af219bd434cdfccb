"""Compiled loops that find repeated ids, for several tables at once.

Whether an id is new or repeated cannot be predicted, so they write either way and count only what they keep.
Indices are unsigned, or each use would check for a negative one.
"""

import numpy as np
from numpy import uint64

from sparcel.graph.jit import jit, jit_for
from sparcel.runtime.kernels import INT, VECTOR, Vector, add_rows, copy_rows, joined, length

_GOLDEN, _ONE = uint64(0x9E3779B97F4A7C15), uint64(1)


@jit
def _firsts(ids: Vector) -> Vector:
    """The position at which each id first appears. For the id of no row, it is one past the end."""
    bits = 4
    while 1 << bits < 4 * len(ids):
        bits += 1
    table, mask = np.zeros(1 << bits, np.uint32), uint64((1 << bits) - 1)  # positions, counted from 1
    firsts = np.empty(len(ids), np.uint32)
    for k in range(len(ids)):
        if ids[k] < 0:
            firsts[k] = len(ids)
            continue
        slot = uint64(ids[k]) * _GOLDEN >> uint64(64 - bits)
        while True:
            first = table[slot] or np.uint32(k + 1)  # so that an empty slot ends the search as a match does
            if ids[first - _ONE] == ids[k]:
                break
            slot = (slot + _ONE) & mask
        table[slot], firsts[k] = first, first - _ONE
    return firsts


@jit
def _deal(ids: Vector, firsts: Vector, rows: Vector, starts: Vector) -> Vector:
    """Write the distinct ids as `rows` of their shards, from `starts[0]` on, and where each shard ends.

    Gives the position of each. Within a shard they stand in the order of their first appearance.
    """
    positions, count, shards = np.empty(len(ids), np.uint32), uint64(0), len(starts) - 1
    mine = rows[starts[0] :]
    for k in range(len(ids)):
        positions[count], mine[count] = k, ids[k]
        count += uint64(firsts[k] == k)
    if shards == 1:
        starts[1] = starts[0] + np.int64(count)
        return positions[:count]
    local, owners, ranks = np.empty(count, np.int64), np.empty(count, np.uint32), np.empty(count, np.uint32)
    filled = np.zeros(shards, np.int64)
    for k in range(count):
        local[k] = (mine[k] + 0.5) * (1 / shards)  # quicker than dividing, and exact for any table's rows
        owner = uint64(mine[k] - local[k] * shards)
        owners[k], ranks[k] = owner, filled[owner]
        filled[owner] += 1
    for shard in range(shards):
        starts[shard + 1] = starts[shard] + filled[shard]
    dealt, start = np.empty(count, np.uint32), starts[0]
    for k in range(count):
        place = uint64(starts[owners[k]] - start + ranks[k])
        mine[place], dealt[place] = local[k], positions[k]
    return dealt


@jit
def _sum_repeats(addresses: Vector, firsts: Vector, like: np.ndarray) -> np.ndarray:
    """The sums of the ids that repeat. Each one's address takes the place of its first row's."""
    repeats, count = np.empty(len(firsts), np.uint32), uint64(0)
    for k in range(len(firsts)):
        repeats[count] = k
        count += uint64(firsts[k] < k)
    repeated, terms, targets = np.zeros(len(firsts), np.bool_), np.empty(count, np.int64), np.empty(count, np.int64)
    for k in range(count):
        repeated[firsts[repeats[k]]], terms[k] = True, addresses[repeats[k]]
    owners, summed = np.empty(len(firsts), np.uint32), uint64(0)
    for k in range(len(firsts)):
        owners[summed] = k
        summed += uint64(repeated[k])
    sums, leading = np.empty((np.int64(summed), like.size), like.dtype), np.empty(summed, np.int64)
    numbers, start = np.empty(len(firsts), np.uint32), np.int64(sums.ctypes.data)
    for k in range(len(sums)):
        leading[k], addresses[owners[k]], numbers[owners[k]] = addresses[owners[k]], start + k * like.nbytes, k
    for k in range(count):
        targets[k] = numbers[firsts[repeats[k]]]
    copy_rows(leading, start, like.nbytes)
    add_rows(terms, targets, sums)
    return sums


@jit_for(VECTOR, INT)
def route(ids: Vector, shards: int) -> tuple[Vector, Vector, Vector]:
    """For each of some vectors: each id's place among the distinct ones or -1, their rows, and each shard's start."""
    places, rows, done = np.empty(length(ids), np.int64), np.empty(length(ids), np.int64), 0
    starts = np.zeros(len(ids) * shards + 1, np.int64)
    for run in range(len(ids)):
        given = joined(ids[run : run + 1])
        firsts, moved = _firsts(given), np.empty(len(given) + 1, np.int64)
        for place, position in enumerate(_deal(given, firsts, rows, starts[run * shards : (run + 1) * shards + 1])):
            moved[position] = place
        moved[-1] = -1
        for k in range(len(given)):
            places[uint64(done + k)] = moved[firsts[k]]
        done += len(given)
    return places, rows, starts


@jit
def merge(arrays: Vector, each: int, shards: int, like: np.ndarray) -> tuple[Vector, Vector, Vector, list[np.ndarray]]:
    """For `each` pairs at a time: the distinct ids' rows, each shard's start, the sums' addresses, and their memory.

    `arrays` has vectors of ids, and then the rows of each. A lone row is not copied.
    """
    ids, sources = arrays[: len(arrays) // 2], arrays[len(arrays) // 2 :]
    for k in range(len(ids)):
        if length(ids[k : k + 1]) != length(sources[k : k + 1]):
            raise ValueError("a gradient does not have one row for each id")
    rows, merged = np.empty(length(ids), np.int64), np.empty(length(ids), np.int64)
    starts, memory = np.zeros(len(ids) // each * shards + 1, np.int64), []
    for run in range(len(ids) // each):
        mine, own = slice(run * each, (run + 1) * each), starts[run * shards : (run + 1) * shards + 1]
        given, addresses, start = joined(ids[mine]), joined(sources[mine]), own[0]
        firsts = _firsts(given)
        memory.append(_sum_repeats(addresses, firsts, like))
        for place, position in enumerate(_deal(given, firsts, rows, own)):
            merged[uint64(start + place)] = addresses[position]
    return rows[: starts[-1]], starts, merged[: starts[-1]], memory
