"""Joining, splitting, repeating and padding."""

import operator
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from sparcel.graph import tree
from sparcel.graph.dispatch.table import cast, common_dtype, fixed_size, implements
from sparcel.graph.origins import extents
from sparcel.graph.tracer import FUNCTIONS, Tracer, bind, dims, operand
from sparcel.graph.types import INDEX, Array, with_size


def part(x: Array, axis: int, start: int | None, stop: int | None) -> Array:
    return x[(slice(None),) * normalize_axis_index(axis, x.ndim) + (slice(start, stop),)]


@implements(np.concatenate)
def _concatenate(arrays: Any, axis: int | None = 0, *, dtype: Any = None) -> Array:
    xs = [operand(x) if axis is not None else np.ravel(x) for x in arrays]
    dtype = dtype or common_dtype(*xs)
    return bind("Concat", *(cast(x, dtype) for x in xs), axis=normalize_axis_index(axis or 0, xs[0].ndim))


@implements(np.stack)
def _stack(arrays: Any, axis: int = 0, *, dtype: Any = None) -> Array:
    return _concatenate([np.expand_dims(operand(x), axis) for x in arrays], axis, dtype=dtype)


@implements(np.hstack)
def _hstack(tup: Any) -> Array:
    xs = [np.atleast_1d(operand(x)) for x in tup]
    return _concatenate(xs, min(1, xs[0].ndim - 1))


@implements(np.array_split)
def _array_split(ary: Array, indices_or_sections: Any, axis: int = 0) -> list[Array]:
    cuts = indices_or_sections
    if not np.iterable(cuts):
        cuts = np.cumsum([len(run) for run in np.array_split(np.arange(fixed_size(ary, axis)), cuts)])[:-1]
    return [part(ary, axis, start, stop) for start, stop in pairwise([None, *cuts, None])]


@implements(np.split)
def _split(ary: Array, indices_or_sections: Any, axis: int = 0) -> list[Array]:
    if not np.iterable(indices_or_sections) and fixed_size(ary, axis) % indices_or_sections:
        raise ValueError(f"{dims(ary)[axis]} entries do not split into {indices_or_sections} equal parts")
    return _array_split(ary, indices_or_sections, axis)


@implements(np.tile)
def _tile(a: Array, reps: Any) -> Array:
    counts = [operator.index(n) for n in np.atleast_1d(reps)]
    counts = [1] * (a.ndim - len(counts)) + counts
    a = np.expand_dims(a, tuple(range(len(counts) - a.ndim))).copy()
    for axis, count in enumerate(counts):
        a = _spread(a, axis, count, axis) if count != 1 else a
    return a


def _spread(a: Array, axis: int, count: int, new_axis: int) -> Array:
    """`count` copies along a new axis, which is then merged with `axis`, its neighbour."""
    if not count:  # a Reshape cannot work out a size beside 0
        return part(a, axis, 0, 0).copy()
    if (size := dims(a)[axis]) == 1:  # which a loop then reads where it lies
        return _stretched(a, axis, count)
    copies = _stretched(np.expand_dims(a, new_axis), new_axis, count)
    return copies.reshape(with_size(dims(a), axis, size and size * count))


def _stretched(a: Array, axis: int, count: int) -> Array:
    return bind("Broadcast", a, np.broadcast_to(np.False_, with_size((1,) * a.ndim, axis, count)))


@implements(np.repeat)
def _repeat(a: Any, repeats: Any, axis: int | None = None) -> Array:
    a = np.ravel(a) if axis is None else operand(a)
    axis = normalize_axis_index(axis or 0, a.ndim)
    if isinstance(repeats, Tracer):
        rows = np.moveaxis(a, axis, 0)
        counts = cast(repeats, INDEX)
        if dims(counts) in ((), (1,)) or (dims(counts) == (None,) and extents(counts) != extents(rows)[:1]):
            counts = bind("Broadcast", counts, rows.any(tuple(range(1, rows.ndim))))
        return np.moveaxis(bind("Repeat", rows, counts), 0, axis)
    if np.size(repeats) == 1:
        return _spread(a, axis, operator.index(np.ravel(repeats)[0]), axis + 1)
    return np.take(a, np.repeat(np.arange(fixed_size(a, axis)), repeats), axis)


@implements(np.roll)
def _roll(a: Array, shift: Any, axis: Any = None) -> Array:
    if axis is None:
        return _roll(a.ravel(), shift, 0).reshape(dims(a))
    for step, k in np.broadcast(shift, normalize_axis_tuple(axis, a.ndim, allow_duplicate=True)):
        cut = -int(step) % max(1, fixed_size(a, k))
        a = _concatenate([part(a, k, cut, None), part(a, k, None, cut)], k)
    return a


@implements(np.pad)
def _pad(array: Array, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Array:
    if mode not in ("constant", "edge", "reflect", "symmetric", "wrap"):
        raise ValueError(f"the mode {mode!r} is not supported")
    widths, fills = (np.broadcast_to(operand(given), (array.ndim, 2)) for given in (pad_width, constant_values))
    if widths.dtype.kind not in "iu" or (widths < 0).any():
        raise ValueError("the widths must be whole numbers that are not negative")
    array = array.copy()
    for axis in np.flatnonzero(widths.any(1)).tolist():
        if mode == "constant":
            edge = array.any(axis, keepdims=True) if dims(array)[axis] in (0, None) else part(array, axis, 0, 1)
            before, after = (
                np.repeat(np.full_like(edge, fills[axis, k], array.dtype), widths[axis, k], axis) for k in (0, 1)
            )
            array = _concatenate([before, array, after], axis)
        else:
            array = np.take(array, np.pad(np.arange(fixed_size(array, axis)), widths[axis], mode), axis)  # type: ignore[call-overload]
    return array


@implements(np.insert)
def _insert(arr: Any, obj: Any, values: Any, axis: int | None = None) -> Array:
    arr, axis = (np.ravel(arr), 0) if axis is None else (operand(arr), axis)
    at, size = operator.index(obj), fixed_size(arr, axis)
    if not -size <= at <= size:
        raise IndexError(f"index {at} is out of range for an axis of size {size}")
    values = cast(values, arr.dtype)
    values = np.moveaxis(np.expand_dims(values, tuple(range(arr.ndim - values.ndim))), 0, axis)
    values = bind("Broadcast", values, arr.any(axis, keepdims=True))
    return _concatenate([part(arr, axis, None, at), values, part(arr, axis, at, None)], axis)


@implements(np.block)
def _block(arrays: Any) -> Array:
    def depth(item: Any) -> int:
        return 1 + depth(item[0]) if isinstance(item, list) else 0

    def joined(item: Any) -> Array:
        if isinstance(item, list):
            return _concatenate([joined(inner) for inner in item], -depth(item))
        return np.expand_dims(operand(item), tuple(range(rank - np.ndim(item))))

    rank = max(depth(arrays), *map(np.ndim, tree.flatten(arrays).values()))
    return joined(arrays).copy()


@implements(np.apply_along_axis)
def _apply_along_axis(func1d: Any, axis: int, arr: Array, *args: Any, **kwargs: Any) -> Array:
    """As in NumPy, a Python loop: the graph holds the function once for each vector."""
    axis, moved = normalize_axis_index(axis, arr.ndim), np.moveaxis(arr, axis, -1)
    found = _stack([func1d(row, *args, **kwargs) for row in moved.reshape(-1, moved.shape[-1])])
    added = np.arange(found.ndim - 1)
    return np.moveaxis(found.reshape(*moved.shape[:-1], *found.shape[1:]), added + arr.ndim - 1, added + axis)


@implements(np.delete)
def _delete(arr: Array, obj: Any, axis: int | None = None) -> Array:
    if isinstance(obj, Tracer):
        raise ValueError("it needs fixed positions; index with a mask of what to keep")
    arr = arr.ravel() if axis is None else arr
    return np.take(arr, np.delete(np.arange(fixed_size(arr, axis or 0)), obj), axis or 0)


FUNCTIONS.update(
    {
        np.vstack: lambda tup: _concatenate([np.atleast_2d(operand(x)) for x in tup], 0),
        np.dstack: lambda tup: _concatenate([np.atleast_3d(operand(x)) for x in tup], 2),
        np.column_stack: lambda tup: _concatenate(
            [x if x.ndim > 1 else x.reshape(-1, 1) for x in map(operand, tup)], 1
        ),
        np.append: lambda arr, values, axis=None: _concatenate([arr, values], axis),
        np.unstack: lambda x, *, axis=0: tuple(np.moveaxis(x, axis, 0)),
        np.vsplit: lambda ary, indices_or_sections: _split(ary, indices_or_sections, 0),
        np.hsplit: lambda ary, indices_or_sections: _split(ary, indices_or_sections, min(1, ary.ndim - 1)),
        np.dsplit: lambda ary, indices_or_sections: _split(ary, indices_or_sections, 2),
    }
)
