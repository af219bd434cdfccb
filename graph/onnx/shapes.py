"""Ops that read shapes, make arrays of a shape, or move elements by a fixed pattern."""

import math
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from sparcel.graph import windows
from sparcel.graph.onnx.table import LOWERINGS, cut, ints, number, one_of, op, take
from sparcel.graph.onnx.tensors import dtype_of
from sparcel.graph.tracer import dims, operand
from sparcel.graph.types import INDEX, Array, size_of

LOWERINGS.update(
    Shape=lambda x, *, start=0, end=None: operand(list(x.shape[start:end])).astype(INDEX),
    Size=lambda x: operand(math.prod(x.shape)).astype(INDEX),
    Transpose=lambda x, *, perm=None: np.transpose(x, perm),
    Unsqueeze=lambda x, axes: np.expand_dims(x, tuple(ints(axes))),
    Flatten=lambda x, *, axis=1: x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:])),
    Expand=lambda x, shape: np.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(ints(shape)))),
    Tile=lambda x, repeats: np.tile(x, ints(repeats)),
    EyeLike=lambda x, *, dtype=0, k=0: np.eye(x.shape[0], x.shape[1], k, dtype_of(dtype) if dtype else x.dtype),
)


@op("Squeeze")
def _squeeze(x: Array, axes: Any = None) -> Array:
    given = [] if axes is None else ints(axes)
    return np.squeeze(x, tuple(given or (k for k, size in enumerate(x.shape) if number(size) == 1)))


@op("Reshape")
def _reshape(x: Array, shape: Any, *, allowzero: int = 0) -> Array:
    wanted = ints(shape)
    copied = [k for k, n in enumerate(wanted) if n == 0 and not allowzero]
    rest = size_of(tuple(n for k, n in enumerate(dims(x)) if k not in copied))
    if -1 in wanted and rest and 0 in dims(x):  # an empty batch says nothing about the size that is left open
        wanted[wanted.index(-1)] = rest // math.prod(n for n in wanted if n > 0)
    return x.reshape([x.shape[k] if k in copied else n for k, n in enumerate(wanted)])


@op("ConstantOfShape")
def _constant_of_shape(shape: Array, *, value: Any = None) -> Array:
    return np.broadcast_to(np.float32(0) if value is None else value.reshape(()), ints(shape))


@op("Range")
def _range(start: Array, limit: Array, delta: Array, *, stash_type: int = 1) -> Array:
    first, stop, step = number(start), number(limit), number(delta)
    count = math.ceil((stop - first) / step) if start.dtype.kind == "f" else len(range(first, stop, step))
    return (first + np.arange(max(count, 0)) * step).astype(start.dtype)


@op("Concat")
def _concat(*xs: Array, axis: int = 1) -> Array:
    filled = [x for x in xs if dims(x) != (0,) and dims(x)[axis] != 0]  # exporters join an empty vector to any rank
    return np.concatenate(filled, axis) if len(filled) > 1 else (filled or xs)[0]


def pieces(x: Array, sizes: list[int], axis: int) -> list[Array]:
    if sum(sizes) != x.shape[axis] or min(sizes, default=0) < 0:
        raise ValueError(f"parts of the sizes {sizes} do not make up an axis of size {x.shape[axis]}")
    return [cut(x, axis, start, stop) for start, stop in pairwise(accumulate(sizes, initial=0))]


@op("Split")
def _split(x: Array, split: Any = None, *, axis: int = 0, num_outputs: int = 0, outputs: int) -> tuple[Array, ...]:
    size, count = x.shape[axis], num_outputs or outputs
    most = -(-size // count)
    even = [min(most, max(size - k * most, 0)) for k in range(count)]
    return tuple(pieces(x, (split is not None and ints(split)) or even, axis))


@op("Slice")
def _slice(x: Array, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Array:
    starts = ints(starts)
    axes, steps = (
        range(len(starts)) if axes is None else ints(axes),
        [1] * len(starts) if steps is None else ints(steps),
    )
    key = [slice(None)] * x.ndim
    for axis, start, end, step in zip(axes, starts, ints(ends), steps, strict=True):
        key[axis] = slice(max(start, -x.shape[axis]), end, step)  # going backwards, Python would start before 0
    return x[tuple(key)]


@op("Pad")
def _pad(x: Array, pads: Any, value: Array = None, axes: Any = None, *, mode: str = "constant") -> Array:
    widths = np.zeros((x.ndim, 2), INDEX)
    widths[slice(None) if axes is None else ints(axes)] = np.reshape(ints(pads), (2, -1)).T
    if one_of("mode", mode, ("constant", "edge", "reflect", "wrap")) == "constant":
        fill = 0 if value is None or not np.size(value) else value if isinstance(value, float) else value.reshape(())
        plain_zero = isinstance(fill, (float, np.ndarray)) and fill == 0
        return windows.pad(x, widths.tolist(), 0 if plain_zero else fill).astype(x.dtype, copy=False)
    x = windows.pad(x, np.minimum(widths, 0).tolist())
    for axis in np.flatnonzero((widths > 0).any(1)).tolist():
        x = take(x, np.pad(np.arange(x.shape[axis]), np.maximum(widths[axis], 0), mode), axis)  # type: ignore[call-overload]
    return x


@op("Trilu")
def _trilu(x: Array, k: Array = None, *, upper: int = 1) -> Array:
    offsets, k = np.arange(x.shape[-1]) - np.arange(x.shape[-2])[:, None], 0 if k is None else k.reshape(())
    return np.where(offsets >= k if upper else offsets <= k, x, np.zeros((), x.dtype))


@op("DepthToSpace")
def _depth_to_space(x: Array, *, blocksize: int, mode: str = "DCR") -> Array:
    (batch, channels, height, width), b = x.shape, blocksize
    if one_of("mode", mode, ("DCR", "CRD")) == "DCR":
        x = x.reshape(batch, b, b, channels // b**2, height, width).transpose(0, 3, 4, 1, 5, 2)
    else:
        x = x.reshape(batch, channels // b**2, b, b, height, width).transpose(0, 1, 4, 2, 5, 3)
    return x.reshape(batch, channels // b**2, height * b, width * b)


@op("SpaceToDepth")
def _space_to_depth(x: Array, *, blocksize: int, mode: str = "DCR") -> Array:
    (batch, channels, height, width), b = x.shape, blocksize
    order = one_of("mode", mode, {"DCR": (0, 3, 5, 1, 2, 4), "CRD": (0, 1, 3, 5, 2, 4)})
    x = x.reshape(batch, channels, height // b, b, width // b, b).transpose(order)
    return x.reshape(batch, channels * b**2, height // b, width // b)
