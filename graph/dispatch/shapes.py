"""Reshapes, transposes and broadcasts."""

import math
import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from sparcel.graph.dispatch.joining import part
from sparcel.graph.dispatch.table import axes_of, fixed_size, implements, view
from sparcel.graph.origins import as_requested, extents, is_size_of, measured
from sparcel.graph.tracer import FUNCTIONS, Tracer, bind, dims, operand, with_dims
from sparcel.graph.types import Array, Shape, broadcast_shapes, size_of


def _listed(shape: Any) -> list[Any]:
    return list(shape) if np.iterable(shape) and not isinstance(shape, Tracer) else [shape]


def _requested(shape: Any) -> list[Any]:
    """A shape argument as a list, with `None` for each traced size."""
    return [None if n is None or isinstance(n, Tracer) else operator.index(n) for n in _listed(shape)]


def _as_requested(x: Array, shape: Any) -> Array:
    message = "a traced size in a shape is not the one that follows from the array and the fixed sizes"
    return as_requested(x, _listed(shape), message)


@implements(np.reshape)
def reshape(a: Array, shape: Any, order: str = "C", *, copy: Any = None) -> Array:
    sizes, total = _requested(shape), size_of(dims(a))
    if order == "F":
        return reshape(a.T, _listed(shape)[::-1]).T
    if order != "C":
        raise ValueError(f"the order {order!r} depends on memory layout; use 'C' or 'F'")
    if sizes.count(-1) == 1:
        # Beside a dynamic size, -1 stands for what is left of the fixed ones.
        rest, known = math.prod(n for n in sizes if n not in (-1, None)), math.prod(n for n in dims(a) if n is not None)
        sizes[sizes.index(-1)] = None if total is None and None not in sizes else known // max(rest, 1)
    return view(np.copy(_as_requested(reshaped(a, tuple(sizes)), shape)), a)


def reshaped(a: Array, shape: Shape) -> Array:
    """A Reshape works out only one size that depends on data. With more, a sum drops 1s and a broadcast adds them."""
    if shape == dims(a):
        return a
    if None in dims(a) and None not in shape and min(shape, default=0) >= 0:
        return reshaped(with_dims(reshaped(a, (None,)), (math.prod(shape),)), shape)
    if shape.count(None) < 2 or [n for n in shape if n != 1] != [n for n in dims(a) if n != 1]:
        return bind("Reshape", a, shape=shape)
    gone, new = (tuple(k for k, n in enumerate(sizes) if n == 1) for sizes in (dims(a), shape))
    bare = a.sum(gone, a.dtype) if gone else a
    return _moveaxis(bind("Broadcast", bare, np.zeros((1,) * len(shape), bool)), range(len(new)), new)


@implements(np.ravel)
def _ravel(a: Array, order: str = "C") -> Array:
    return reshape(a, -1, order)


@implements(np.expand_dims)
def _expand_dims(a: Array, axis: Any) -> Array:
    rank = a.ndim + np.size(axis)
    new, old = normalize_axis_tuple(axis, rank), iter(dims(a))
    return reshape(a, [1 if k in new else next(old) for k in range(rank)])


@implements(np.squeeze)
def _squeeze(a: Array, axis: Any = None) -> Array:
    gone = [k for k, n in enumerate(dims(a)) if n == 1] if axis is None else axes_of(a, axis)
    if any(dims(a)[k] != 1 for k in gone):
        raise ValueError(f"axis {axis} of an array of shape {dims(a)} does not have size 1")
    return reshape(a, [n for k, n in enumerate(dims(a)) if k not in gone])


def _at_least(new_axes: list[tuple[int, ...]], *arrays: Any) -> Any:
    made = [np.expand_dims(a, new_axes[a.ndim]) if a.ndim < len(new_axes) else a for a in map(operand, arrays)]
    return made[0] if len(made) == 1 else tuple(made)


@implements(np.transpose)
def _transpose(a: Array, axes: Any = None) -> Array:
    order = range(a.ndim)[::-1] if axes is None else normalize_axis_tuple(axes, a.ndim)
    if list(order) == list(range(a.ndim)):
        return view(np.copy(a), a)
    return view(bind("Transpose", a, order=tuple(order)), a)


@implements(np.swapaxes)
def _swapaxes(a: Array, axis1: int, axis2: int) -> Array:
    order = list(range(a.ndim))
    order[axis1], order[axis2] = order[axis2], order[axis1]
    return _transpose(a, order)


@implements(np.moveaxis)
def _moveaxis(a: Array, source: Any, destination: Any) -> Array:
    moved = dict(zip(normalize_axis_tuple(destination, a.ndim), normalize_axis_tuple(source, a.ndim), strict=True))
    rest = (k for k in range(a.ndim) if k not in moved.values())
    return _transpose(a, [moved[k] if k in moved else next(rest) for k in range(a.ndim)])


@implements(np.rollaxis)
def _rollaxis(a: Array, axis: int, start: int = 0) -> Array:
    axis, start = normalize_axis_index(axis, a.ndim), start + a.ndim * (start < 0)
    return _moveaxis(a, axis, start - (axis < start))


@implements(np.broadcast_to)
def _broadcast_to(array: Array, shape: Any) -> Array:
    sizes: Shape = tuple(_requested(shape))
    like = np.broadcast_to(np.False_, [1 if n is None else n for n in sizes])
    if broadcast_shapes(dims(array), like.shape) != sizes:
        raise ValueError(f"an array of shape {dims(array)} cannot be broadcast to {sizes}")
    result = bind("Broadcast", array, like)
    for k, size in enumerate(_listed(shape)):
        if (source := measured(size)) and not is_size_of(size, result, k):
            other, axis = source
            line = np.zeros_like(other, bool).any(tuple(j for j in range(other.ndim) if j != axis))
            result = bind("Broadcast", result, np.expand_dims(line, [j for j in range(len(sizes)) if j != k]))
    return view(_as_requested(result, shape), array)


@implements(np.broadcast_arrays)
def _broadcast_arrays(*args: Any) -> tuple[Array, ...]:
    arrays = [operand(arg) for arg in args]
    like = arrays[0]
    for array in arrays[1:]:
        like = bind("Broadcast", like, array)
    return tuple(
        array if extents(array) == extents(like) else view(bind("Broadcast", array, like), array) for array in arrays
    )


@implements(np.meshgrid)
def _meshgrid(*xi: Any, indexing: str = "xy") -> tuple[Array, ...]:
    places = [1, 0, *range(2, len(xi))] if indexing == "xy" and len(xi) > 1 else range(len(xi))
    shaped = [np.reshape(x, [-1 if k == at else 1 for k in range(len(xi))]) for x, at in zip(xi, places, strict=True)]
    return tuple(x.copy() for x in _broadcast_arrays(*shaped))


@implements(np.flip)
def _flip(m: Array, axis: Any = None) -> Array:
    flipped = axes_of(m, axis)
    return m[tuple(slice(None, None, -1 if k in flipped else None) for k in range(m.ndim))]


@implements(np.rot90)
def _rot90(m: Array, k: int = 1, axes: Any = (0, 1)) -> Array:
    for _ in range(k % 4):
        m = _swapaxes(_flip(m, axes[1]), *axes)
    return m[...]


@implements(np.lib.stride_tricks.sliding_window_view)
def _windows(x: Array, window_shape: Any, axis: Any = None) -> Array:
    axes = range(x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim, allow_duplicate=True)
    widths = [*zip(axes, _requested(window_shape), strict=True)]
    result = _stacked_windows(x, widths, x.ndim)
    if widths:  # a product takes axes in any order, and whole rows are far quicker to copy than single elements
        result.recorder.for_products[result.value] = partial(_stacked_windows, np.copy(x), widths, min(axes))
    return view(result, x)


def _stacked_windows(x: Array, widths: Sequence[tuple[int, int]], at: int) -> Array:
    """For pairs of an axis and a width. In memory, the axes within a window come before axis `at`."""
    result = x
    for done, (k, width) in enumerate(widths):
        axis = k + done * (k >= at)
        if (count := fixed_size(result, axis) - width + 1) < 1:
            raise ValueError(f"a window of {width} does not fit axis {k} of an array of shape {dims(x)}")
        result = np.stack([part(result, axis, start, start + count) for start in range(width)], at + done)
    return _moveaxis(result, range(at, at + len(widths)), range(-len(widths), 0))


def _size(a: Array, axis: Any = None) -> Any:
    """That of one axis stays recognisable as its size."""
    first, *others = [a.shape[k] for k in axes_of(a, axis)] or [1]
    return math.prod(others, start=first)


FUNCTIONS.update(
    {
        np.shape: lambda a: a.shape,
        np.ndim: lambda a: a.ndim,
        np.size: _size,
        np.atleast_1d: partial(_at_least, [(0,)]),
        np.atleast_2d: partial(_at_least, [(0, 1), (0,)]),
        np.atleast_3d: partial(_at_least, [(0, 1, 2), (0, 2), (2,)]),
        np.matrix_transpose: lambda x: _swapaxes(x, -1, -2),
        np.linalg.matrix_transpose: np.matrix_transpose,
        np.ix_: lambda *args: tuple(
            np.reshape(np.flatnonzero(x) if x.dtype == bool else x, [-1 if j == k else 1 for j in range(len(args))])
            for k, x in enumerate(map(operand, args))
        ),
        np.fliplr: lambda m: _flip(m, 1),
        np.flipud: lambda m: _flip(m, 0),
    }
)
