"""Fast kernels for the ops that read, route and merge rows. They take and give `Rows` where they can."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from sparcel.graph.alignment import is_large
from sparcel.graph.by_address import gives_rows
from sparcel.graph.ir import Node
from sparcel.graph.ops.lookup import axis_in_memory, check_ids, flat_ids, stacked
from sparcel.graph.simplify import constant
from sparcel.graph.types import INDEX, Shape
from sparcel.runtime import grouping, kernels
from sparcel.runtime.halves import for_dtype, recast
from sparcel.runtime.instructions import Fast, Kernel, in_portions
from sparcel.runtime.lanes import HALF, SINGLE
from sparcel.runtime.native import address_of
from sparcel.runtime.rows import (
    Pending,
    Rows,
    as_rows,
    every_row,
    identities,
    look_up,
    source,
    split,
    vectors,
    zero_row,
)
from sparcel.runtime.sorting import stable_order
from sparcel.runtime.weighted import unweighted

_FEWEST_PIECES = 4096  # of rows; NumPy is as quick to join fewer
_SHORTEST_PIECE = 16  # bytes; the addresses of shorter ones would take more memory than they do


def merged(pairs: Sequence[Any], each: int, shards: int = 1) -> tuple[np.ndarray, Rows, list[int]]:
    """Some gradients of `each` (ids, rows) pairs: their distinct ids, their summed rows, and the bounds of each shard.

    Both stand gradient by gradient, and then shard by shard.
    """
    if pairs[1].dtype == HALF:
        ids, wide, bounds = merged([recast(x, SINGLE) if k % 2 else x for k, x in enumerate(pairs)], each, shards)
        return ids, as_rows(recast(wide, HALF), 1), bounds
    (given, weights), flat = unweighted(pairs[1::2]), vectors(pairs[0::2])
    sources = [source(rows, ids.ndim) for ids, rows in zip(pairs[0::2], given, strict=True)]
    row, dtype = given[0].shape[pairs[0].ndim :], given[0].dtype
    arrays, like = identities(flat + sources), zero_row(row, dtype)
    ids, starts, addresses, sums = grouping.merge(arrays, each, shards, like, weights)
    return ids, Rows(addresses, ids.shape, row, dtype, (given, sources, sums)), starts.tolist()


def joined(pairs: Sequence[Any]) -> tuple[np.ndarray, Rows, list[int]]:
    """Like `merged`, for gradients of one flat pair each, in which no id repeats."""
    given, bounds = pairs[1::2], [*accumulate(map(len, pairs[0::2]), initial=0)]
    ids, sources = every_row(pairs[0::2]), [source(rows, 1) for rows in given]
    return ids, Rows(every_row(sources), ids.shape, given[0].shape[1:], given[0].dtype, (given, sources)), bounds


def _shaped_like(vector: np.ndarray, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    start = 0
    parts = [vector[start : (start := start + x.size)] for x in arrays]
    return parts if arrays[0].ndim == 1 else [part.reshape(x.shape) for part, x in zip(parts, arrays, strict=True)]


def _check_ids(node: Node) -> Kernel | None:
    def check(*xs: np.ndarray) -> list[np.ndarray]:
        flat = vectors([np.asarray(ids, INDEX) for ids in xs[0::2]])
        found = kernels.checked(identities(flat), np.fromiter(xs[1::2], INDEX), padding)
        return [*map(plain, xs[0::2], xs[1::2])] if found is None else _shaped_like(found, xs[0::2])

    plain, padding = partial(check_ids, **node.attrs), node.attrs.get("padding")
    return check if np.can_cast(node.inputs[0].dtype, INDEX) and abs(padding or 0) < 2**63 else None


def _remainder(node: Node) -> Kernel | None:
    """As ids are hashed. NumPy has vector code to divide by one number, but none for the remainder."""
    divisor = constant(node.inputs[1])
    is_simple = divisor is not None and not divisor.shape and divisor > 0 and node.outputs[0].dtype.kind in "iu"
    return (lambda x, n: x - x // n * n) if is_simple and is_large(node.outputs[0]) else None


def _gather(node: Node) -> Kernel | None:
    def one_row_each(*xs: Any) -> list[Any]:
        pairs = zip(xs[0::2], xs[1::2], strict=True)
        return [np.asarray(x)[int(k)] if type(x) is not Pending and k >= 0 else look_up([x], [k])[0] for x, k in pairs]

    if not gives_rows(node):
        return None
    return (lambda *xs: look_up(xs[0::2], xs[1::2])) if node.inputs[1].shape else one_row_each


def _route(node: Node) -> Kernel:
    def route(*given: np.ndarray) -> list[np.ndarray]:
        flat = vectors(given)
        places, rows, starts = grouping.route(identities(flat), shards)
        asked, results = split(rows, starts.tolist()), []
        for k, mine in enumerate(_shaped_like(places, given)):
            results += [mine, *asked[k * shards : (k + 1) * shards]]
        return results

    shards = node.attrs["shards"]
    return in_portions(route, 1, [0])


def _serve(node: Node) -> Kernel:
    def serve(*xs: Any) -> list[Rows]:
        ids = list(xs)
        del ids[::arity]
        return look_up([table for table in xs[::arity] for _ in range(arity - 1)], ids)

    arity = len(node.inputs)
    return serve


def _stitch(node: Node) -> Kernel:
    def stitch(*xs: Any) -> list[Rows]:
        row, dtype, found = xs[1].shape[1:], xs[1].dtype, []
        zeros = zero_row(row, dtype)  # it goes last, where the place -1 finds it
        for k in range(0, len(xs), arity):
            places, replies = xs[k], xs[k + 1 : k + arity]
            sources = [source(reply, 1) for reply in replies]
            addresses = every_row([*sources, zeros]).take(places.reshape(-1))
            found.append(Rows(addresses, places.shape, row, dtype, (replies, sources)))
        return found

    arity = len(node.inputs)
    return stitch


def _deal(node: Node) -> Kernel | None:
    def deal(*pairs: Any) -> list[Any]:
        ids, rows, starts = merged(pairs, each, shards)
        dealt: list[Any] = []
        for start, stop in pairwise(starts):
            part = start + stable_order(ids[start:stop]) if is_ordered else slice(start, stop)
            dealt += ids[part], Rows(rows.addresses[part], (stop - start,), rows.row, rows.dtype, rows)
        return dealt

    each, shards = len(node.inputs) // 2, node.attrs.get("shards", 1)
    is_ordered = node.attrs.get("ordered", node.op == "MergeRows")
    return in_portions(deal, 2 * each, range(0, 2 * each, 2)) if node.outputs[1].dtype.kind != "b" else None


def scatter_targets(like: Any, ids: np.ndarray, rows: Any, batch: int) -> tuple[np.ndarray, int, Shape]:
    """Where each row goes, among how many, and its shape."""
    flat, count, row = flat_ids(like.shape, ids, batch), math.prod(like.shape[: batch + 1]), like.shape[batch + 1 :]
    if rows.shape != ids.shape + row or flat.max(initial=-1) >= count:
        raise ValueError(f"rows of shape {rows.shape} at these ids do not fit an array of shape {like.shape}")
    return flat, count, row


def _scatter(node: Node) -> Kernel | None:
    """Both ways give the same bits, since a mirrored table's devices may hold the same rows in different forms."""

    def scatter(like: Any, ids: np.ndarray, rows: Any) -> np.ndarray:
        flat, count, _ = scatter_targets(like, ids, rows, batch)
        is_turned = type(rows) is np.ndarray and rows.ndim > 1 and axis_in_memory(rows) > 0
        is_few = math.prod(ids.shape[batch:]) <= kernels.CARRIED_AFTER
        if is_few or (is_turned and np.bincount(flat + 1).max(initial=0) <= kernels.CARRIED_AFTER):
            return _added_where_they_lie(flat, stacked(np.asarray(rows), ids.ndim), count).reshape(like.shape)
        return _sums(rows, ids.ndim, flat, count).reshape(like.shape)

    def tally(like: Any, ids: np.ndarray, numbers: Any) -> np.ndarray:
        """Whole numbers add up alike in any order, so they need no sort."""
        flat, count, _ = scatter_targets(like, ids, numbers, batch)
        sums = np.zeros(count + 1, numbers.dtype)  # the last is for NO_ROW
        np.add.at(sums, flat, np.ravel(numbers))
        return sums[:-1].reshape(like.shape)

    batch, y = node.attrs.get("batch", 0), node.outputs[0]
    return tally if y.dtype.kind in "iu" and len(y.shape) == batch + 1 else for_dtype(y.dtype, scatter, slice(2, None))


def _sums(x: Any, lead: int, targets: np.ndarray, count: int) -> np.ndarray:
    (x,), weights = unweighted([x])
    rows = as_rows(x, lead)
    sums = np.zeros((count, math.prod(rows.row)), rows.dtype)
    kernels.add_rows(rows.addresses, targets, sums, weights)
    return sums


def _added_where_they_lie(ids: np.ndarray, terms: np.ndarray, count: int) -> np.ndarray:
    """The sums have the terms' order in memory, so that a transpose is not copied."""
    axis, row = axis_in_memory(terms), terms.shape[1:]
    outer, inner = math.prod(row[:axis]), math.prod(row[axis:])
    sums, turned = np.empty((outer, count, inner), terms.dtype), np.ascontiguousarray(np.moveaxis(terms, 0, axis))
    kernels.sum_at(sums, ids, turned.reshape(outer, len(ids), inner))
    return np.moveaxis(sums.reshape(*row[:axis], count, *row[axis:]), axis, 0)


def _concat(node: Node) -> Kernel | None:
    """Row by row, so that looked-up rows go straight to their columns. NumPy goes over the result for each part."""

    def concat(*xs: Any) -> np.ndarray:
        if not (Rows in map(type, xs) or (is_long and all(map(_lies_by_row, xs)))):
            return np.concatenate(xs, axis)
        sources, result = [source(x, axis) for x in xs], np.empty(shape, dtype)
        kernels.join_rows(every_row(sources), address_of(result), sizes)
        return result

    def by_address(*xs: Any) -> Rows:
        parts = [as_rows(x, len(shape) - 1) for x in xs]
        addresses = np.concatenate([part.addresses.reshape(part.shape[:-1]) for part in parts], axis)
        return Rows(addresses.reshape(-1), shape[:-1], shape[-1:], dtype, parts)

    axis, shape, dtype = node.attrs["axis"], node.outputs[0].shape, node.outputs[0].dtype
    if gives_rows(node):
        return by_address
    if not axis or any(None in value.shape or value.dtype != dtype for value in node.inputs):
        return None
    sizes = np.array([math.prod(value.shape[axis:]) * dtype.itemsize for value in node.inputs])
    is_long = math.prod(shape[:axis]) * len(sizes) >= _FEWEST_PIECES and sizes.mean() >= _SHORTEST_PIECE
    return concat


def _lies_by_row(x: Any) -> bool:
    return type(x) is np.ndarray and x.strides[-1] == x.itemsize


_NONE, _FIRST, _ODD, _ALL = slice(0), slice(1), slice(1, None, 2), slice(None)
FAST = {
    "CheckIds": Fast(_check_ids, _NONE, _NONE, True),
    "Remainder": Fast(_remainder),
    "Gather": Fast(_gather, _FIRST, _ALL, True),
    "Route": Fast(_route, _NONE, _NONE, True),
    "Serve": Fast(_serve, _FIRST, _ALL, True),
    "Stitch": Fast(_stitch, slice(1, None), _ALL, True),
    "Deal": Fast(_deal, _ODD, _ODD, True),
    "MergeRows": Fast(_deal, _ODD, _ODD, True),
    "Find": Fast(lambda _: grouping.find),
    "Scatter": Fast(_scatter, slice(0, None, 2), _NONE, False),
    "Concat": Fast(_concat, _ALL, _ALL, False),
}
