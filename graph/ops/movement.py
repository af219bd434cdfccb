"""Ops that move elements without computing with them."""

import math
from itertools import accumulate
from operator import itemgetter, methodcaller
from typing import Any

import numpy as np

from sparcel.graph.ir import Node
from sparcel.graph.registry import Axes, Staged, define, each
from sparcel.graph.tracer import asarray, bind, dims
from sparcel.graph.types import INDEX, Array, Shape, Type, Typed, common_size, fits, size_of, with_size

# For each axis, the (start, stop, step) of a slice, or None for all of it.
Ranges = tuple[tuple[int | None, int | None, int | None] | None, ...]


def along(axis: int, rank: int, start: int | None, stop: int | None, step: int | None = None) -> Ranges:
    return tuple((start, stop, step) if k == axis else None for k in range(rank))


def slices(ranges: Ranges) -> tuple[slice, ...]:
    return tuple(slice(*bounds) if bounds else slice(None) for bounds in ranges)


def bounds_along(node: Node, axis: int) -> range:
    """The positions that a Slice takes, or an Unslice or a Paste fills."""
    return range(node.inputs[-1].shape[axis])[slices(node.attrs["ranges"])[axis]]


def all_but(x: Typed, *axes: int) -> list[int | None]:
    """Labels that let `x` be split along any other axis."""
    return [None if k in axes else k for k in range(len(x.shape))]


def _reshape_type(x: Typed, *, shape: Shape) -> Type:
    dynamic = shape.count(None)
    if dynamic > 1 or any(n < 0 for n in shape if n) or size_of(shape) != size_of(x.shape):
        raise ValueError(f"an array of shape {x.shape} cannot take the shape {shape}")
    return Type(shape, x.dtype)


def _reshape_axes(x: Typed, *, shape: Shape) -> Axes:
    """An axis is labelled by the size of all that lies outside it, so it matches the outermost of its group."""

    def labels(sizes: Shape) -> list[Any]:
        found: list[Any] = [None] * len(sizes)
        for k, size in enumerate(sizes):
            outside = size_of(sizes[:k])
            if outside and size != 1:
                found[k] = outside if size is not None else (outside, size_of(sizes[k + 1 :]))
        return found

    old, new = labels(x.shape), labels(shape)
    return Axes([[k if k in new else None for k in old]], [[k if k in old else None for k in new]])


def positions(x: Array) -> Array:
    """Each element's position in `x.ravel()`. It is a sum of one vector for each axis, so constants stay short."""
    found = asarray(0)
    for axis, size in enumerate(x.shape):
        others = tuple(k for k in range(x.ndim) if k != axis)
        steps = np.cumsum(np.ones_like(x.any(others), INDEX)) - 1 if dims(x)[axis] is None else np.arange(size)
        steps = np.expand_dims(steps, others)
        found = found * size + steps if axis else asarray(steps)
    return bind("Broadcast", found, x)


def _reshape_gradient(g: Array, y: Array, x: Array, shape: Shape) -> Array:
    if 0 in dims(x):
        return np.zeros_like(x)
    if dims(x).count(None) < 2:
        return bind("Reshape", g, shape=dims(x))
    return bind("Gather", g.ravel(), positions(x))  # a Reshape could not work out both sizes


define(
    "Reshape",
    _reshape_type,
    Staged(lambda shape: methodcaller("reshape", tuple(-1 if n is None else n for n in shape))),
    gradient=each(_reshape_gradient),
    axes=_reshape_axes,
    linear=True,
    view=True,
)


def _transpose_type(x: Typed, *, order: tuple[int, ...]) -> Type:
    if sorted(order) != list(range(len(x.shape))):
        raise ValueError(f"{order} is not an order of {len(x.shape)} axes")
    return Type(tuple(x.shape[k] for k in order), x.dtype)


define(
    "Transpose",
    _transpose_type,
    Staged(lambda order: methodcaller("transpose", order)),
    gradient=each(lambda g, y, x, order: bind("Transpose", g, order=tuple(map(order.index, range(x.ndim))))),
    axes=lambda x, *, order: Axes([all_but(x)], [order]),
    linear=True,
    view=True,
)


def _slice_type(x: Typed, *, ranges: Ranges) -> Type:
    parts = zip(x.shape, slices(ranges), strict=True)
    return Type(tuple(None if n is None else len(range(n)[part]) for n, part in parts), x.dtype)


def _uncut(ranges: Ranges) -> list[int | None]:
    return [None if bounds else k for k, bounds in enumerate(ranges)]


def _unslice_type(x: Typed, like: Typed, *, ranges: Ranges) -> Type:
    if not fits(x.shape, _slice_type(like, ranges=ranges).shape):
        raise ValueError(f"an array of shape {x.shape} does not fill that part of one of shape {like.shape}")
    return Type(like.shape, x.dtype)


def _unslice(x: np.ndarray, like: np.ndarray, *, ranges: Ranges) -> np.ndarray:
    return paste_in_place(x, np.zeros(like.shape, x.dtype), ranges=ranges, adds=False)


define(
    "Slice",
    _slice_type,
    Staged(lambda ranges: itemgetter(slices(ranges))),
    gradient=each(lambda g, y, x, ranges: bind("Unslice", g, x, ranges=ranges)),
    axes=lambda x, *, ranges: Axes([_uncut(ranges)], [_uncut(ranges)]),
    linear=True,
    view=True,
)
define(  # zeros in the shape of `like`, with `x` in one slice of them
    "Unslice",
    _unslice_type,
    _unslice,
    gradient=each(lambda g, y, x, like, ranges: bind("Slice", g, ranges=ranges), None),
    axes=lambda x, like, *, ranges: Axes([_uncut(ranges)] * 2, [_uncut(ranges)]),
    shape_only=(1,),
    shaped_like=1,
)


def _paste_type(x: Typed, into: Typed, *, ranges: Ranges, adds: bool) -> Type:
    if x.dtype != into.dtype:
        raise ValueError(f"{x.dtype} cannot be written into {into.dtype}")
    return _unslice_type(x, into, ranges=ranges)


def paste_in_place(x: np.ndarray, into: np.ndarray, *, ranges: Ranges, adds: bool) -> np.ndarray:
    part = into[slices(ranges) or ...]
    if adds:
        part += x
    else:
        part[...] = x
    return into


def _paste_gradient(g: Array, y: Array, x: Array, into: Array, ranges: Ranges, adds: bool) -> Array:
    return g if adds else bind("Paste", np.zeros_like(x), g, ranges=ranges, adds=False)


define(  # `into`, with `x` in one slice of it, or added to that
    "Paste",
    _paste_type,
    lambda x, into, **attrs: paste_in_place(x, np.array(into, order="C"), **attrs),
    gradient=each(lambda g, y, x, into, ranges, adds: bind("Slice", g, ranges=ranges), _paste_gradient),
    axes=lambda x, into, *, ranges, adds: Axes([_uncut(ranges)] * 2, [_uncut(ranges)]),
    linear=True,
    shaped_like=1,
)


def _concat_type(*xs: Typed, axis: int) -> Type:
    first = xs[0]
    if not 0 <= axis < len(first.shape) or any(x.dtype != first.dtype for x in xs):
        raise ValueError(f"it needs inputs of one dtype that have an axis {axis}")
    shapes = dict.fromkeys(with_size(x.shape, axis, None) for x in xs)
    if any(len(x.shape) != len(first.shape) for x in xs) or not all(fits(s, next(iter(shapes))) for s in shapes):
        raise ValueError(f"shapes {' and '.join(str(x.shape) for x in xs)} cannot be joined along axis {axis}")
    shape = tuple(common_size(*sizes) for sizes in zip(*shapes, strict=True))
    sizes = [x.shape[axis] for x in xs]
    return Type(with_size(shape, axis, None if None in sizes else sum(sizes)), first.dtype)


def _concat_gradient(gs: list[Array], ys: Any, xs: list[Array], wanted: list[bool], *, axis: int) -> list[Any]:
    sizes = [dims(x)[axis] for x in xs]
    if None in sizes:
        return list(bind("Unconcat", gs[0], *xs, axis=axis))
    return [
        bind("Slice", gs[0], ranges=along(axis, gs[0].ndim, stop - size, stop)) if want else None
        for size, stop, want in zip(sizes, accumulate(sizes), wanted, strict=True)
    ]


define(
    "Concat",
    _concat_type,
    lambda *xs, axis: np.concatenate(xs, axis),
    gradient=_concat_gradient,
    axes=lambda *xs, axis: Axes([all_but(xs[0], axis)] * len(xs), [all_but(xs[0], axis)]),
    linear=True,
)


def _unconcat_gradient(gs: list[Array], ys: list[Array], xs: Any, wanted: Any, *, axis: int) -> list[Any]:
    parts = [np.zeros_like(y) if g is None else g for g, y in zip(gs, ys, strict=True)]
    return [bind("Concat", *parts, axis=axis), *[None] * len(ys)]


define(  # `x` in parts of the dynamic sizes of `likes`
    "Unconcat",
    lambda x, *likes, axis: [Type(with_size(x.shape, axis, like.shape[axis]), x.dtype) for like in likes],
    lambda x, *likes, axis: np.split(x, list(accumulate(like.shape[axis] for like in likes))[:-1], axis),
    gradient=_unconcat_gradient,
    several=True,
    view=True,
)


def _interleave(*xs: np.ndarray, axis: int) -> np.ndarray:
    result = np.empty(with_size(xs[0].shape, axis, sum(x.shape[axis] for x in xs)), xs[0].dtype)
    for k, x in enumerate(xs):
        result[slices(along(axis, x.ndim, k, None, len(xs)))] = x
    return result


define("Interleave", _concat_type, _interleave)  # undoes a cyclic split

define(
    "Size",
    lambda x, *, axis: Type((), INDEX),
    lambda x, *, axis: np.int64(x.shape[axis]),
    axes=lambda x, *, axis: Axes([[0 if k == axis else None for k in range(len(x.shape))]], [[]]),
)


def rows_of(x: np.ndarray, leading: int = 1) -> np.ndarray:
    """`x` as a matrix, with its `leading` axes as the rows."""
    return x.reshape(math.prod(x.shape[:leading]), math.prod(x.shape[leading:]))
