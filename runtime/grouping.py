"""Compiled loops that find repeated ids, for several tables at once.

Whether an id is new or repeated cannot be predicted, so they do arithmetic where they might branch.
"""

import numpy as np

from sparcel.graph.jit import jit, jit_for
from sparcel.runtime.kernels import INT, VECTOR, Vector, joined, length, sum_into

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


@jit
def _group(ids: Vector, shards: int) -> tuple[Vector, Vector, Vector]:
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
def _merge(ids: Vector, addresses: Vector, shards: int, like: np.ndarray) -> tuple[Vector, Vector, Vector, np.ndarray]:
    """`_group`'s distinct ids and starts; the address of each one's summed row; and the memory of the sums.

    A lone row is not copied.
    """
    places, distinct, starts = _group(ids, shards)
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


@jit
def _put(target: Vector, start: int, values: Vector, offset: int) -> None:
    for k in range(len(values)):
        target[np.uint64(start + k)] = values[k] + offset


@jit_for(VECTOR, INT)
def route(ids: Vector, shards: int) -> tuple[Vector, Vector, Vector]:
    """`_group` for each of some vectors."""
    places, rows, done = np.empty(length(ids), np.int64), np.empty(length(ids), np.int64), 0
    starts = np.zeros(len(ids) * shards + 1, np.int64)
    for run in range(len(ids)):
        mine, distinct, own = _group(joined(ids[run : run + 1]), shards)
        _put(places, done, mine, 0)
        _put(rows, starts[run * shards], distinct, 0)
        _put(starts, run * shards, own, starts[run * shards])
        done += len(mine)
    return places, rows, starts


@jit
def merge(arrays: Vector, each: int, shards: int, like: np.ndarray) -> tuple[Vector, Vector, Vector, list[np.ndarray]]:
    """`_merge` for `each` pairs at a time. `arrays` has vectors of ids, and then the rows of each."""
    ids, sources = arrays[: len(arrays) // 2], arrays[len(arrays) // 2 :]
    for k in range(len(ids)):
        if length(ids[k : k + 1]) != length(sources[k : k + 1]):
            raise ValueError("a gradient does not have one row for each id")
    rows, addresses = np.empty(length(ids), np.int64), np.empty(length(ids), np.int64)
    starts, memory = np.zeros(len(ids) // each * shards + 1, np.int64), []
    for run in range(len(ids) // each):
        mine, start = slice(run * each, (run + 1) * each), starts[run * shards]
        distinct, own, merged, sums = _merge(joined(ids[mine]), joined(sources[mine]), shards, like)
        _put(rows, start, distinct, 0)
        _put(addresses, start, merged, 0)
        _put(starts, run * shards, own, start)
        memory.append(sums)
    return rows[: starts[-1]], starts, addresses[: starts[-1]], memory
