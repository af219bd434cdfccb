"""Reading and writing by index."""

import math
from functools import partial
from typing import Any

import numpy as np

from sparcel.graph.dispatch.indexing import unravel
from sparcel.graph.dispatch.writing import running_products
from sparcel.graph.origins import sized_like
from sparcel.graph.sparse_apply import SMALLEST_TABLE
from sparcel.graph.tensorflow.rules.arithmetic import divide
from sparcel.graph.tensorflow.rules.segments import combined, writers
from sparcel.graph.tensorflow.rules.sizes import entries, filled, ints, known, one, sizes, sizing
from sparcel.graph.tensorflow.rules.table import flat, positions, rule, rules, take, widened
from sparcel.graph.tracer import asarray, bind, dims
from sparcel.graph.types import INDEX, Array


def _key(begin: Array, end: Array, strides: Array, masks: tuple[int, ...]) -> tuple[Any, ...]:
    """A strided slice as NumPy's key. A single position may stay traced, as a loop's counter is."""
    key: list[Any] = []
    for k, step in enumerate(ints(strides)):
        from_start, to_end, ellipsis, new_axis, single = (mask >> k & 1 for mask in masks)
        if ellipsis or new_axis:
            key.append(... if ellipsis else None)
        elif single:
            key += entries(begin[k])
        else:
            key.append(slice(None if from_start else one(begin[k]), None if to_end else one(end[k]), step))
    return tuple(key)


def _strided(
    action: Any, x: Array, begin: Array, end: Array, strides: Array, *new: Array,
    begin_mask: int = 0, end_mask: int = 0, ellipsis_mask: int = 0, new_axis_mask: int = 0, shrink_axis_mask: int = 0,
) -> Array:  # fmt: skip
    return action(
        x, _key(begin, end, strides, (begin_mask, end_mask, ellipsis_mask, new_axis_mask, shrink_axis_mask)), *new
    )


def _is_plain(entry: Any) -> bool:
    return entry is None or entry is ... or isinstance(entry, (int, slice))


def _sliced(x: Array, key: tuple[Any, ...]) -> Array:
    """Traced positions are taken one by one, because NumPy would move the axes between two of them."""
    for k in reversed(range(len(key))):
        if not _is_plain(key[k]):
            after = sum(entry is not None for entry in key[k + 1 :])
            axis = x.ndim - 1 - after if any(e is ... for e in key[:k]) else sum(e is not None for e in key[:k])
            x, key = np.take(asarray(x), key[k], axis), key[:k] + key[k + 1 :]
    return x[key]


def _assigned(x: Array, key: tuple[Any, ...], new: Array) -> Array:
    x = asarray(x).copy()
    x[tuple(entry if _is_plain(entry) else one(entry) for entry in key)] = new
    return x


strided_assign = partial(_strided, _assigned)


@rule("GatherV2 Gather ResourceGather")
def _gather(x: Array, ids: Array, axis: Array = None, *, batch_dims: int = 0) -> Array:
    batch = batch_dims + ids.ndim * (batch_dims < 0)
    along = batch if axis is None else range(x.ndim)[one(axis)]
    if not batch:
        return take(x, ids, along)
    rows = bind("Gather", np.moveaxis(x, along, batch), positions(ids, x.shape[along]), batch=batch)
    return np.moveaxis(rows, range(batch, ids.ndim), range(along, along + ids.ndim - batch))


def as_rows(x: Array, indices: Array) -> tuple[Array, Array]:
    """`x` with the axes that the last axis of `indices` addresses as one, and the positions along that."""
    depth = indices.shape[-1]
    ids = positions(indices[..., 0], x.shape[0]) if depth else np.zeros_like(indices.sum(-1), INDEX)
    for axis in range(1, depth):
        ids = ids * x.shape[axis] + positions(indices[..., axis], x.shape[axis])
    return flat(x, depth), ids


def scattered(how: str, x: Array, ids: Array, new: Array) -> Array:
    """`x` with the rows `new` written, added, ... at checked positions."""
    new = flat(bind("Broadcast", new, bind("Gather", x, ids)), ids.ndim)
    ids = ids.reshape(-1)
    if how in ("Add", "Sub"):
        return (np.add if how == "Add" else np.subtract)(x, bind("Scatter", x, ids, new))
    if how in ("Min", "Max"):
        merge = np.minimum if how == "Min" else np.maximum
        rows, touched = combined(merge, new, ids, x.shape[0])
        return np.where(touched, merge(x, rows), x)
    if how in ("Mul", "Div"):
        wide = np.dtype(f"{x.dtype.kind}8")
        ids, products = running_products(ids, new.astype(wide))  # TensorFlow never has them, so they must not overflow
        new = (np.multiply if how == "Mul" else divide)(bind("Gather", x, ids).astype(wide), products).astype(x.dtype)
    return _updated(x, ids, new)


def _updated(x: Array, ids: Array, new: Array) -> Array:
    """A few of many rows are written, which costs a table only those. Otherwise each row picks its writer."""
    if (dims(x)[0] or 0) >= max(SMALLEST_TABLE, 2 * (dims(ids)[0] or 0)):
        x = asarray(x).copy()
        x[ids] = new
        return x
    writer = writers(ids, x.shape[0])
    return np.where(widened(writer >= 0, x), bind("Gather", new, writer), x)


def scattered_nd(how: str, x: Array, indices: Array, new: Array) -> Array:
    indices = (
        indices[:, None] if indices.ndim == 1 and new.ndim == x.ndim and len(indices) == len(new) != 1 else indices
    )
    return scattered(how, *as_rows(x, indices), new).reshape(x.shape)


@rule("SparseToDense")
def _sparse_to_dense(indices: Array, shape: Array, values: Array, default: Array) -> Array:
    indices = indices if indices.ndim == 2 else indices.reshape(-1, 1)
    return scattered_nd("Update", filled(sizes(shape), default), indices, values)


@rule("OneHot")
def _one_hot(ids: Array, depth: Array, on: Array, off: Array, *, axis: int = -1) -> Array:
    chosen: np.ndarray = ids[..., None] == np.arange(one(depth))
    return np.where(np.moveaxis(chosen, -1, axis), on, off)


@rule("Where")
def _where(x: Array) -> Array:
    x = sizing(x.astype(bool))
    return np.stack(np.nonzero(x), 1) if x.ndim else np.argwhere(known(x))


@rule("ReverseSequence")
def _reverse_sequence(x: Array, lengths: Array, *, seq_dim: int, batch_dim: int = 0) -> Array:
    x = np.moveaxis(x, (batch_dim, seq_dim), (0, 1))
    steps, lengths = np.arange(x.shape[1]), lengths[:, None]
    ids = positions(np.where(steps < lengths, lengths - 1 - steps, steps), x.shape[1])
    return np.moveaxis(bind("Gather", x, ids, batch=1), (0, 1), (batch_dim, seq_dim))


@rule("DynamicPartition", counted_by="num_partitions")
def _partition(x: Array, parts: Array, *, num_partitions: int) -> list[Array]:
    rows, parts = flat(x, parts.ndim), positions(sizing(parts), num_partitions).reshape(-1)
    return [bind("Repeat", rows, (parts == k).astype(INDEX)) for k in range(num_partitions)]


@rule("DynamicStitch ParallelDynamicStitch")
def _stitch(*inputs: Array) -> Array:
    indices, data = inputs[: len(inputs) // 2], inputs[len(inputs) // 2 :]
    ids = np.concatenate([part.reshape(-1) for part in indices])
    rows = np.concatenate([flat(x, part.ndim) for part, x in zip(indices, data, strict=True)])
    size = sizing(np.max(ids, initial=-1) + 1)
    rows = sized_like(rows, ids, "there are not as many rows as indices")
    return bind("Gather", rows, writers(positions(ids, size), size))


def unraveled(ids: Array, shape: list[Any]) -> list[Array]:
    return list(unravel(positions(ids, math.prod(shape)), shape))


@rule("UnravelIndex")
def _unravel(ids: Array, shape: Array) -> Array:
    return np.stack(unraveled(ids, ints(shape))).astype(ids.dtype)


rules({f"TensorScatter{how}": partial(scattered_nd, how) for how in ("Update", "Add", "Sub", "Min", "Max")})
rules(
    {
        "StridedSlice": partial(_strided, _sliced),
        "StridedSliceGrad": partial(_strided, lambda like, key, g: _assigned(filled(sizes(like), 0, g.dtype), key, g)),
        "TensorStridedSliceUpdate": strided_assign,
        "GatherNd ResourceGatherNd": lambda x, indices: bind("Gather", *as_rows(x, indices)),
        "ScatterNd": lambda indices, new, shape: scattered_nd("Add", filled(sizes(shape), 0, new.dtype), indices, new),
        "ScatterNdNonAliasingAdd": partial(scattered_nd, "Add"),
    }
)
