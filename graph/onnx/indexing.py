"""Ops that read and write at positions that are data."""

import math
from typing import Any

import numpy as np

from sparcel.graph.dispatch.writing import running_products
from sparcel.graph.onnx.table import along, indexable, number, one_of, op, take
from sparcel.graph.tracer import Tracer, bind
from sparcel.graph.types import INDEX, Array

_REDUCERS = {"none": None, "add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


@op("Gather")
def _gather(x: Array, indices: Array, *, axis: int = 0) -> Array:
    return take(x, indices, axis)


@op("GatherElements")
def _gather_elements(x: Array, indices: Array, *, axis: int = 0) -> Array:
    axis = range(x.ndim)[axis]
    covered = x[tuple(slice(None if k == axis else n) for k, n in enumerate(indices.shape))]
    return np.take_along_axis(covered, indices, axis)


def _flat(coordinates: list[Array], sizes: tuple[int, ...]) -> Array:
    """Checked positions among the elements of an array of these sizes."""
    flat: Array = np.int64(0)
    for ids, size in zip(coordinates, sizes, strict=True):
        flat = flat * size + bind("CheckIds", ids, size)
    return flat


def _as_rows(x: Array, indices: Array, batch: int = 0) -> tuple[Array, Array]:
    """`x` with the axes that tuples of indices point into as one, and the positions along that."""
    stop = batch + indices.shape[-1]
    ids = _flat([indices[..., k] for k in range(indices.shape[-1])], x.shape[batch:stop])
    rows = x if stop == batch + 1 else x.reshape(*x.shape[:batch], math.prod(x.shape[batch:stop]), *x.shape[stop:])
    return rows, np.broadcast_to(ids, indices.shape[:-1]) if stop == batch else ids


@op("GatherND")
def _gather_nd(x: Array, indices: Array, *, batch_dims: int = 0) -> Array:
    rows, ids = _as_rows(x, indices, batch_dims)
    return bind("Gather", rows, ids, batch=batch_dims) if batch_dims else bind("Gather", rows, ids)


def scatter_rows(rows: Array, ids: Array, updates: Array, reduction: str = "none") -> Array:
    if reduction == "mean":
        wide, ones = np.float64 if rows.dtype.kind == "f" else INDEX, np.ones(len(rows), INDEX)
        counts = along(scatter_rows(ones, ids, np.ones(ids.shape, INDEX), "add"), 0, rows.ndim)
        sums = scatter_rows(rows.astype(wide), ids, updates.astype(wide), "add")
        return (sums // counts if wide is INDEX else sums / counts).astype(rows.dtype)
    combine = one_of("reduction", reduction, _REDUCERS)
    ids, updates = ids.ravel(), updates.reshape(ids.size, *rows.shape[1:])
    if not ids.size:
        return rows
    if combine is np.add:
        return rows + bind("Scatter", rows, ids, updates)
    result = indexable(rows, ids, updates).copy()
    if combine in (np.maximum, np.minimum):
        combine.at(result, ids, updates)
        return result
    if combine:
        ids, products = running_products(ids, updates)
        updates = take(rows, ids) * products
    result[ids] = updates
    return result


@op("ScatterND")
def _scatter_nd(x: Array, indices: Array, updates: Array, *, reduction: str = "none") -> Array:
    return scatter_rows(*_as_rows(x, indices), updates, reduction).reshape(x.shape)


def _one_for_each_row(indices: Array) -> Array | None:
    """The vector that they were expanded from, as PyTorch's users do to add up a graph's messages."""
    if not isinstance(indices, Tracer) or indices.value.node.op != "Broadcast":
        return None
    column = Tracer(indices.recorder, indices.value.node.inputs[0])
    return column.ravel() if column.dims == (indices.dims[0], *[1] * (indices.ndim - 1)) else None


@op("ScatterElements", "Scatter")
def _scatter_elements(x: Array, indices: Array, updates: Array, *, axis: int = 0, reduction: str = "none") -> Array:
    if axis in (0, -x.ndim) and indices.shape[1:] == x.shape[1:] and (ids := _one_for_each_row(indices)) is not None:
        return scatter_rows(x, _flat([ids], x.shape[:1]), updates, reduction)
    coordinates: list[Any] = list(np.indices(indices.shape, sparse=True))
    coordinates[axis] = indices
    return scatter_rows(x.ravel(), _flat(coordinates, x.shape), updates, reduction).reshape(x.shape)


@op("TensorScatter")
def _tensor_scatter(
    cache: Array, update: Array, starts: Array = None, *, axis: int = -2, mode: str = "linear"
) -> Array:
    places = along(np.arange(update.shape[axis]), axis, cache.ndim)
    places = places if starts is None else places + along(starts, 0, cache.ndim)
    if one_of("mode", mode, ("linear", "circular")) == "circular":
        places = places % cache.shape[axis]
    return _scatter_elements(cache, np.broadcast_to(places, update.shape), update, axis=axis)


@op("OneHot")
def _one_hot(indices: Array, depth: Array, values: Array, *, axis: int = -1, opset: int) -> Array:
    count, ids = int(number(depth)), np.expand_dims(indices.astype(INDEX), axis)
    ids = np.where(ids < 0, ids + count, ids) if opset >= 11 else ids
    return np.where(ids == along(np.arange(count), axis, ids.ndim), values[1], values[0])


@op("ReverseSequence")
def reverse_sequence(x: Array, lengths: Array, *, batch_axis: int = 1, time_axis: int = 0) -> Array:
    steps, lengths = along(np.arange(x.shape[time_axis]), time_axis, x.ndim), along(lengths, batch_axis, x.ndim)
    sources = np.where(steps < lengths, lengths - 1 - steps, steps)
    return np.take_along_axis(x, np.broadcast_to(sources, x.shape), time_axis)
