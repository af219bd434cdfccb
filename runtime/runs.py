"""Runs of rows, such as bags: each run's sum, and a row repeated over its run. One call serves many tables."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from sparcel.graph.ir import Node
from sparcel.graph.jit import jit
from sparcel.graph.ops.lookup import repeat, segment_sum
from sparcel.runtime.halves import for_dtype
from sparcel.runtime.instructions import Fast, Kernel
from sparcel.runtime.kernels import Vector, add_rows, copy_rows, joined
from sparcel.runtime.native import address_of
from sparcel.runtime.rows import Rows, every_row, identities, source, split
from sparcel.runtime.weighted import unweighted

_ROWS = slice(0, None, 2)  # each is followed by its counts


@jit
def _totals(vectors: Vector) -> Vector:
    """The sum of each vector of counts. It is -1 if a count is negative, or if the sums might overflow."""
    totals, total = np.empty(len(vectors), np.int64), 0
    for k in range(len(vectors)):
        before, bits = total, 0
        for count in joined(vectors[k : k + 1]):
            total += count
            bits |= count | total
        totals[k] = -1 if bits >> 56 else total - before
    return totals


@jit
def _repeated(values: Vector, counts: Vector, total: int) -> Vector:
    """`values.repeat(counts)` as a running sum of its changes, since the end of a run cannot be predicted."""
    found, end, value = np.zeros(total + 1, np.int64), 0, 0
    for k in range(len(counts)):
        found[np.uint64(end)] += values[k] - value
        end, value = end + counts[k], values[k]
    value = 0
    for k in range(total):
        value += found[k]
        found[k] = value
    return found[:total]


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
        mine, targets = sums[runs : runs + len(counts)], _repeated(np.arange(len(counts)), counts, len(addresses))
        add_rows(addresses, targets, mine, None if weights is None else weights[rows:])
        if mean:
            _divide(mine, counts)
        runs, rows = runs + len(counts), rows + len(addresses)


def _segment_sum(node: Node) -> Kernel | None:
    def add_runs(*xs: Any) -> list[np.ndarray]:
        (given, weights), counts = unweighted(xs[0::2]), xs[1::2]
        if _totals(vectors := identities(counts)).tolist() != [x.shape[0] for x in given]:
            return _by_numpy(segment_sum, xs, mean)
        sources, bounds = [source(x, 1) for x in given], [*accumulate(map(len, counts), initial=0)]
        row = given[0].shape[1:]
        sums = np.zeros((bounds[-1], math.prod(row)), given[0].dtype)
        _add_runs(identities(sources), vectors, sums, weights, mean)
        return split(sums.reshape(len(sums), *row), bounds)

    mean = bool(node.attrs.get("mean"))
    return for_dtype(node.outputs[0].dtype, add_runs, _ROWS)


def _repeat(node: Node) -> Kernel | None:
    def repeat_rows(*xs: Any) -> list[Any]:
        given, row, dtype = xs[0::2], xs[0].shape[1:], xs[0].dtype
        totals = _totals(vectors := identities(xs[1::2])).tolist()
        if -1 in totals or [x.shape[0] for x in given] != [*map(len, xs[1::2])]:
            return _by_numpy(repeat, xs, mean)
        sources, counts, bounds = [source(x, 1) for x in given], joined(vectors), [*accumulate(totals, initial=0)]
        addresses, memory = every_row(sources), [*given, *sources]
        if mean:
            shares = np.empty((len(counts), math.prod(row)), dtype)
            copy_rows(addresses, address_of(shares), shares.shape[1] * shares.itemsize)
            _divide(shares, counts)
            addresses, memory = every_row([shares]), [shares]
        found = _repeated(addresses, counts, bounds[-1])
        return [Rows(found[start:stop], (stop - start,), row, dtype, memory) for start, stop in pairwise(bounds)]

    mean = bool(node.attrs.get("mean"))
    return for_dtype(node.outputs[0].dtype, repeat_rows, _ROWS) if mean else repeat_rows


def _by_numpy(kernel: Kernel, xs: Sequence[Any], mean: bool) -> list[np.ndarray]:
    """For counts that do not fit their rows. It says what is wrong."""
    return [kernel(np.asarray(x), counts, mean=mean) for x, counts in zip(xs[0::2], xs[1::2], strict=True)]


FAST = {"SegmentSum": Fast(_segment_sum, _ROWS, batches=True), "Repeat": Fast(_repeat, _ROWS, _ROWS, True)}
