"""Fast kernels for the ops that read, route and merge rows. They take and give `Rows` where they can."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np

from sparcel.graph.ir import Node
from sparcel.graph.ops.lookup import check_ids, segment_sum
from sparcel.graph.types import INDEX, Shape
from sparcel.runtime import kernels
from sparcel.runtime.native import address_of
from sparcel.runtime.rows import Rows, as_rows, look_up, zero_row

Kernel = Callable[..., Any]
SUMMABLE = (np.dtype(np.float32), np.dtype(np.float64))


def merged(pairs: Sequence[Any], shards: int = 1) -> tuple[np.ndarray, Rows, np.ndarray]:
    """The distinct ids of some (ids, rows) pairs, shard by shard; their summed rows; and where each shard starts."""
    parts, found = [], []
    for k in range(0, len(pairs), 2):
        parts.append(part := as_rows(pairs[k + 1], pairs[k].ndim))
        found.append(part.addresses)
        if len(part.addresses) != pairs[k].size:
            raise ValueError("a gradient does not have one row for each id")
    # A copy of the ids is contiguous and writable, so one compilation serves them all.
    ids = np.concatenate(pairs[0::2], axis=None) if len(parts) > 1 else pairs[0].flatten()
    addresses = np.concatenate(found) if len(parts) > 1 else part.addresses
    ids, starts, addresses, sums = kernels.merge(ids, addresses, shards, _like(part.row, part.dtype))
    return ids, Rows(addresses, ids.shape, part.row, part.dtype, (parts, sums)), starts


@cache
def _like(row: Shape, dtype: np.dtype) -> np.ndarray:
    return np.empty(math.prod(row), dtype)


def _check_ids(node: Node) -> Kernel | None:
    def check(ids: np.ndarray, size: np.ndarray) -> np.ndarray:
        copy = kernels.checked(ids.reshape(-1), int(size))
        return check_ids(ids, size) if copy is None else copy.reshape(ids.shape)

    return check if node.inputs[0].dtype == INDEX and node.attrs.get("padding") is None else None


def _gather(node: Node) -> Kernel | None:
    def one_row(table: Any, position: np.ndarray) -> Any:
        return table[position] if type(table) is np.ndarray and position >= 0 else look_up(table, position)

    return None if node.attrs.get("batch") else look_up if node.inputs[1].shape else one_row


def _route(node: Node) -> Kernel:
    def route(ids: np.ndarray, shards: int = node.attrs["shards"]) -> list[np.ndarray]:
        places, distinct, starts = kernels.group(ids.reshape(-1), shards)
        return [places.reshape(ids.shape), *[distinct[start:stop] for start, stop in pairwise(starts.tolist())]]

    return route


def _stitch(places: np.ndarray, *replies: Any) -> Rows:
    parts = [as_rows(reply, 1) for reply in replies]
    row, dtype = parts[0].row, parts[0].dtype
    # The zero row goes last, where the place -1 finds it.
    addresses = np.concatenate([part.addresses for part in (*parts, zero_row(math.prod(row) * dtype.itemsize))])
    return Rows(addresses.take(places.reshape(-1)), places.shape, row, dtype, parts)


def _deal(node: Node) -> Kernel | None:
    def deal(*pairs: Any) -> list[Any]:
        ids, rows, starts = merged(pairs, shards)
        dealt: list[Any] = []
        for start, stop in pairwise(starts.tolist()):
            dealt += [ids[start:stop], Rows(rows.addresses[start:stop], (stop - start,), rows.row, rows.dtype, rows)]
        return dealt

    shards = node.attrs.get("shards", 1)
    return deal if node.outputs[1].dtype in SUMMABLE and not node.attrs.get("ordered", node.op == "MergeRows") else None


def _repeat(x: Any, counts: np.ndarray) -> Rows:
    rows = as_rows(x, 1)
    addresses = rows.addresses.repeat(counts)
    return Rows(addresses, addresses.shape, rows.row, rows.dtype, rows)


def _segment_sum(x: Any, counts: np.ndarray) -> np.ndarray:
    rows = as_rows(x, 1)
    if counts.sum() != len(rows.addresses) or counts.min(initial=0) < 0:
        return segment_sum(np.asarray(x), counts)  # which says what is wrong
    targets, like = np.arange(len(counts)).repeat(counts), _like(rows.row, rows.dtype)
    sums = kernels.sum_into(rows.addresses, targets, np.array(counts), like)
    return sums.reshape(len(counts), *rows.row)


def _concat(node: Node) -> Kernel | None:
    """Looked-up rows go straight to their columns of the result."""

    def concat(*xs: Any) -> np.ndarray:
        if Rows not in map(type, xs):
            return np.concatenate(xs, 1)
        parts, result = [as_rows(x, 1) for x in xs], np.empty(shape, dtype)
        kernels.join_rows(np.concatenate([part.addresses for part in parts]), address_of(result), sizes)
        return result

    shape, dtype = node.outputs[0].shape, node.outputs[0].dtype
    if node.attrs["axis"] != 1 or any(None in value.shape or value.dtype != dtype for value in node.inputs):
        return None
    sizes = np.array([math.prod(value.shape[1:]) * dtype.itemsize for value in node.inputs])
    return concat


# For each op: what makes a node's kernel, or None for NumPy's; the inputs that may be Rows or Pending tables.
FAST: dict[str, tuple[Callable[[Node], Kernel | None], slice]] = {
    "CheckIds": (_check_ids, slice(0)),
    "Gather": (_gather, slice(1)),
    "Route": (_route, slice(0)),
    "Serve": (lambda node: lambda table, *ids: [look_up(table, part) for part in ids], slice(1)),
    "Stitch": (lambda node: _stitch, slice(1, None)),
    "Deal": (_deal, slice(1, None, 2)),
    "MergeRows": (_deal, slice(1, None, 2)),
    "Repeat": (lambda node: _repeat, slice(1)),
    "SegmentSum": (lambda node: _segment_sum if node.outputs[0].dtype in SUMMABLE else None, slice(1)),
    "Concat": (_concat, slice(None)),
}
