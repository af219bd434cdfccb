"""Runs of rows, such as bags: the sum or maximum of each, and a row repeated over its run. Tables share calls."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from sparcel.graph.ir import Node
from sparcel.graph.jit import jit
from sparcel.graph.ops.lookup import MOST_ROWS, repeat, segment_max, segment_sum
from sparcel.runtime.extremes import largest_at
from sparcel.runtime.halves import for_dtype
from sparcel.runtime.instructions import Fast, Kernel
from sparcel.runtime.kernels import Vector, add_rows, joined
from sparcel.runtime.rows import Rows, every_row, identities, source, split, write_rows
from sparcel.runtime.weighted import unweighted

_ROWS = slice(0, None, 2)  # each is followed by its counts


@jit
def _totals(vectors: Vector, limit: int) -> Vector:
    """The sum of each vector of counts. It is -1 if a count is negative, or if the sums reach `limit`, a power of 2."""
    totals, total = np.empty(len(vectors), np.int64), 0
    for k in range(len(vectors)):
        before, bits = total, 0
        for count in joined(vectors[k : k + 1]):
            total += count
            bits |= count | total
        totals[k] = total - before if 0 <= bits < limit else -1
    return totals


@jit
def _repeat_into(zeros: Vector, values: Vector, counts: Vector) -> None:
    """`values.repeat(counts)` and one number more. It sums the changes, since the end of a run cannot be predicted."""
    end, value = 0, 0
    for k in range(len(counts)):
        zeros[np.uint64(end)] += values[k] - value
        end, value = end + counts[k], values[k]
    value = 0
    for k in range(end):
        value += zeros[k]
        zeros[k] = value


@jit
def _divide(rows: np.ndarray, counts: Vector) -> None:
    for k in range(len(rows)):
        count = rows.dtype.type(max(counts[k], 1))
        for j in range(rows.shape[1]):
            rows[k, j] /= count


@jit
def _add_runs(sources: Vector, vectors: Vector, sums: np.ndarray, weights: Vector | None, mean: bool) -> None:
    """The sums of all the sources stand end to end, and so do their weights."""
    runs, rows = 0, 0
    for k in range(len(sources)):
        addresses, counts = joined(sources[k : k + 1]), joined(vectors[k : k + 1])
        mine, targets = sums[runs : runs + len(counts)], np.zeros(len(addresses) + 1, np.int64)
        _repeat_into(targets, np.arange(len(counts)), counts)
        add_rows(addresses, targets, mine, None if weights is None else weights[rows:])
        if mean:
            _divide(mine, counts)
        runs, rows = runs + len(counts), rows + len(addresses)


def _segment_sum(node: Node) -> Kernel | None:
    def add_runs(*xs: Any) -> list[np.ndarray]:
        (given, weights), counts = unweighted(xs[0::2]), xs[1::2]
        if _totals(vectors := identities(counts), MOST_ROWS).tolist() != [x.shape[0] for x in given]:
            return _by_numpy(segment_sum, xs, mean)
        sources, bounds = [source(x, 1) for x in given], [*accumulate(map(len, counts), initial=0)]
        row = given[0].shape[1:]
        sums = np.zeros((bounds[-1], math.prod(row)), given[0].dtype)
        _add_runs(identities(sources), vectors, sums, weights, mean)
        return split(sums.reshape(len(sums), *row), bounds)

    mean = bool(node.attrs.get("mean"))
    return for_dtype(node.inputs[0].dtype, add_runs, _ROWS)


def _segment_max(node: Node) -> Kernel | None:
    def largest_of_runs(x: Any, counts: np.ndarray) -> np.ndarray:
        if _totals(identities([counts]), MOST_ROWS)[0] != x.shape[0]:
            return segment_max(np.asarray(x), counts)  # which says what is wrong
        targets = np.zeros(x.shape[0] + 1, np.int64)
        _repeat_into(targets, np.arange(len(counts)), every_row([counts]))
        return largest_at(x, 1, targets, len(counts))

    return for_dtype(node.inputs[0].dtype, largest_of_runs, _ROWS)


def _shares(*xs: Any) -> list[np.ndarray]:
    """Each row divided by its count."""
    sources, counts, row = [source(x, 1) for x in xs[0::2]], every_row(xs[1::2]), xs[0].shape[1:]
    shares = np.empty((len(counts), math.prod(row)), xs[0].dtype)
    write_rows(every_row(sources), row, shares)
    _divide(shares, counts)
    return split(shares.reshape(len(shares), *row), accumulate(map(len, xs[1::2]), initial=0))


def _repeat(node: Node) -> Kernel | None:
    def repeat_rows(*xs: Any) -> list[Any]:
        totals = _totals(vectors := identities(xs[1::2]), MOST_ROWS).tolist()
        if -1 in totals or [x.shape[0] for x in xs[0::2]] != [*map(len, xs[1::2])]:
            return _by_numpy(repeat, xs, mean)
        if not mean and all(x.shape[0] == 1 for x in xs[0::2]):  # as imported graphs fill an array of a traced size
            return [np.broadcast_to(x, (n, *x.shape[1:])) for x, n in zip(xs[0::2], totals, strict=True)]
        given, row, bounds = to_repeat(*xs), xs[0].shape[1:], [*accumulate(totals, initial=0)]
        sources, found = [source(x, 1) for x in given], np.zeros(bounds[-1] + 1, np.int64)
        _repeat_into(found, every_row(sources), joined(vectors))
        return [Rows(part, part.shape, row, dtype, (given, sources)) for part in split(found, bounds)]

    mean, dtype = bool(node.attrs.get("mean")), node.inputs[0].dtype
    to_repeat: Any = for_dtype(dtype, _shares, _ROWS) if mean else lambda *xs: xs[0::2]
    return to_repeat and repeat_rows


def _by_numpy(kernel: Kernel, xs: Sequence[Any], mean: bool) -> list[np.ndarray]:
    """For counts that do not fit their rows. It says what is wrong."""
    return [kernel(np.asarray(x), counts, mean=mean) for x, counts in zip(xs[0::2], xs[1::2], strict=True)]


FAST = {
    "SegmentSum": Fast(_segment_sum, _ROWS, batches=True),
    "SegmentMax": Fast(_segment_max, _ROWS),
    "Repeat": Fast(_repeat, _ROWS, _ROWS, True),
}
