"""Ops on rows that share an id: segments, counts and distinct values."""

from functools import partial
from typing import Any

import numpy as np

from sparcel.graph.dispatch.table import reversed_order
from sparcel.graph.dispatch.writing import running_products
from sparcel.graph.ops.lookup import NO_ROW
from sparcel.graph.ops.movement import positions as places_of
from sparcel.graph.partial_shapes import sizes_in
from sparcel.graph.tensorflow.rules.arithmetic import divide
from sparcel.graph.tensorflow.rules.sizes import counting, filled, known, one, sizing, steady
from sparcel.graph.tensorflow.rules.table import INT32, flat, positions, rule, take, widened
from sparcel.graph.tracer import Tracer, bind, dims
from sparcel.graph.types import INDEX, Array

_MERGES = {"Max": np.maximum, "Min": np.minimum, "Prod": np.multiply}


def _at(x: Array, ids: Array) -> Array:
    return bind("Gather", x, ids)


def inverted(order: Array) -> Array:
    """The permutation that undoes this one."""
    return bind("Scatter", order, order, places_of(order))


def firsts_of(x: Array) -> Array:
    """Where each entry's value first stands. No NaN equals another."""
    if x.dtype.kind == "f":
        x = np.where(np.isnan(x), -1 - places_of(x), np.searchsorted(np.sort(x), x))
    return bind("Find", *[x.astype(INDEX, copy=False)] * 2)


def last_written(ids: Array) -> Array:
    """`ids` with NO_ROW wherever the same id comes again."""
    return np.where((firsts_of(ids[::-1]) == places_of(ids))[::-1], ids, NO_ROW)


def writers(ids: Array, size: Any) -> Array:
    """For each of `size` rows, the last place in `ids` that names it, or NO_ROW."""
    return np.maximum(bind("ScatterMax", filled([size], 0, INDEX), ids, counting(ids.shape[0])), NO_ROW)


def combined(merge: np.ufunc, rows: Array, ids: Array, size: Any) -> tuple[Array, Array]:
    """The rows of each id merged, and which of the `size` ids have any."""
    if merge is not np.multiply:
        turn, like = np.copy if merge is np.maximum else reversed_order, filled([size, *rows.shape[1:]], False)
        return turn(bind("ScatterMax", like, ids, turn(rows))), widened(tallies(ids, size) > 0, rows)
    ids, rows = running_products(ids, rows)
    ends = writers(ids, size)
    return _at(rows, ends), widened(ends >= 0, rows)


def _size(count: Array) -> Any:
    count = sizing(count.reshape(()))
    return sizes_in(count)[0] if isinstance(count, Tracer) else int(count)


def segments(how: str, x: Array, ids: Array, count: Array, empty: Any = None) -> Array:
    """Rows with a negative id are left out."""
    size = _size(count)
    ids, rows = np.where(ids < 0, NO_ROW, bind("CheckIds", np.maximum(ids, 0), size)).reshape(-1), flat(x, ids.ndim)
    if how in _MERGES:
        limits: Any = np.finfo(x.dtype) if x.dtype.kind == "f" else np.iinfo(x.dtype)
        start = {"Max": limits.min, "Min": limits.max, "Prod": 1}[how] if empty is None or how == "Prod" else empty
        merged, touched = combined(_MERGES[how], rows, ids, size)
        first = np.asarray(start, x.dtype)
        return np.where(touched, _MERGES[how](merged, first) if empty is None else merged, first)
    return _scaled(how, bind("Scatter", filled([size, *rows.shape[1:]], 0, x.dtype), ids, rows), ids, size)


def tallies(ids: Array, size: Any) -> Array:
    """How often each of `size` checked ids comes."""
    return bind("Scatter", filled([size], 0, INDEX), ids, np.ones_like(ids))


def _scaled(how: str, sums: Array, ids: Array, size: Any) -> Array:
    if how == "Sum":
        return sums
    counts = np.maximum(tallies(ids, size), 1).astype(sums.dtype)
    return divide(sums, widened(counts if how == "Mean" else np.sqrt(counts), sums))


def _sorted_segments(how: str, x: Array, ids: Array, count: Array = None) -> Array:
    return segments(how, x, ids, steady(np.max(ids, initial=-1) + 1) if count is None else count, 0)


def _sparse_segments(how: str, x: Array, indices: Array, ids: Array, count: Array = None) -> Array:
    return _sorted_segments(how, take(x, indices), ids, count)


def _shared(how: str, g: Array, ids: Array) -> Array:
    """What each row of a segment gets of the segment's gradient."""
    ids = positions(ids, g.shape[0])
    return _at(_scaled(how, g, ids, g.shape[0]), ids)


def _sparse_segments_gradient(how: str, g: Array, indices: Array, ids: Array, count: Array) -> Array:
    return segments("Sum", _shared(how, g, ids), indices, count)


def _sparse_segments_rows(how: str, g: Array, indices: Array, ids: Array, count: Array) -> list[Array]:
    """The gradient for the distinct indices alone, and those in order."""
    distinct, rows = bind("MergeRows", positions(sizing(indices), count.astype(INDEX)), _shared(how, g, ids))
    return [rows, distinct.astype(indices.dtype)]


for _how in ("Sum", *_MERGES):
    rule(f"UnsortedSegment{_how}")(partial(segments, _how))
for _how in ("Sum", "Mean", *_MERGES):
    rule(f"Segment{_how}")(partial(_sorted_segments, _how))
for _how in ("Sum", "Mean", "SqrtN"):
    rule(f"SparseSegment{_how} SparseSegment{_how}WithNumSegments")(partial(_sparse_segments, _how))
    rule(f"SparseSegment{_how}Grad")(partial(_sparse_segments_gradient, _how))
    rule(f"SparseSegment{_how}GradV2", "output sorted_unique_indices")(partial(_sparse_segments_rows, _how))


@rule("UniqueWithCounts", "y idx count")
def _unique(x: Array, *, out_idx: np.dtype = INT32) -> list[Array]:
    """In the order of first appearance."""
    x = sizing(x)
    firsts = firsts_of(x)
    is_first = (firsts == places_of(x)).astype(INDEX)
    ids, distinct = _at(np.cumsum(is_first) - 1, firsts), bind("Repeat", x, is_first)
    return [distinct, ids.astype(out_idx), bind("Scatter", distinct, ids, np.ones_like(ids)).astype(out_idx)]


rule("Unique", "y idx")(_unique)


@rule("ListDiff", "out idx")
def _list_difference(x: Array, others: Array, *, out_idx: np.dtype = INT32) -> list[Array]:
    kept = sizing(~np.isin(x, others)).astype(INDEX)
    return [bind("Repeat", x, kept), bind("Repeat", places_of(kept), kept).astype(out_idx)]


@rule("Bincount")
def _bincount(x: Array, size: Array, weights: Array, *, binary_output: bool = False) -> Array:
    amounts = np.ones_like(x, weights.dtype) if 0 in dims(weights) else weights
    counts = segments("Sum", amounts, np.where(x < size, positions(x, 2**62), NO_ROW), size)
    return (counts != 0).astype(counts.dtype) if binary_output else counts


@rule("DenseBincount")
def _dense_bincount(x: Array, size: Array, weights: Array, *, binary_output: bool = False) -> Array:
    if x.ndim < 2:
        return _bincount(x, size, weights, binary_output=binary_output)
    count = one(size)
    ids = np.where(x < count, positions(x, 2**62) + count * np.arange(len(x))[:, None], len(x) * count)
    return _bincount(ids, np.asarray(len(x) * count), weights, binary_output=binary_output).reshape(len(x), count)


@rule("HistogramFixedWidth")
def _histogram(x: Array, limits: Array, bins: Array, *, dtype: np.dtype = INT32) -> Array:
    step = (limits[1] - limits[0]).astype(np.float64) / one(bins)
    ids = np.minimum((np.maximum(x, limits[0]) - limits[0]).astype(np.float64) / step, one(bins) - 1).astype(INDEX)
    return segments("Sum", np.ones_like(ids, dtype), ids, known(bins))
