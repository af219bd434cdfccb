"""Convolution and pooling in terms of slices and products, for imported graphs.

Arrays are (batch, channels, *space). `pads` has a (before, after) pair for each axis of space, and a negative pad
crops. Nothing here merges the batch axis with another, so a split batch stays split.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from sparcel.graph.alignment import is_large
from sparcel.graph.ops.movement import along
from sparcel.graph.ops.reduction import limits
from sparcel.graph.tracer import bind, dims
from sparcel.graph.types import FULL_FLOATS, Array, Type, with_size

Sizes = Sequence[int]
Pads = Sequence[Sequence[int]]

_FEW = 16  # a wider window is gathered, so that the graph does not grow with it
_MOST_TAPS = 64  # likewise, for a whole filter whose terms are written out
_FEWEST_ELEMENTS, _SHORTEST_ROW = 1 << 16, 12  # with less, the calls for those terms outweigh their work


def pad(x: Array, pads: Pads, fill: Any = 0) -> Array:
    """`pads` are for the last axes."""
    pads = [*[(0, 0)] * (x.ndim - len(pads)), *pads]
    if any(min(pair) < 0 for pair in pads):
        x = pad(x, [(max(a, 0), max(b, 0)) for a, b in pads], fill)
        return x[tuple(slice(max(-a, 0), max(n + min(b, 0), 0)) for n, (a, b) in zip(x.shape, pads, strict=True))]
    if not any(map(any, pads)):
        return x
    pads = [(int(a), int(b)) for a, b in pads]
    shape = [a + n + b for n, (a, b) in zip(x.shape, pads, strict=True)]
    ranges = tuple((a, a + n, None) if a or b else None for n, (a, b) in zip(x.shape, pads, strict=True))
    padded = _placed(x, shape, ranges)
    if isinstance(fill, int) and fill == 0:
        return padded
    inside = np.ones([n if bounds else 1 for n, bounds in zip(x.shape, ranges, strict=True)], bool)
    return np.where(np.pad(inside, pads), padded, np.ones((), x.dtype) * fill)


def _placed(x: Array, shape: Sizes, ranges: Any) -> Array:
    return bind("Unslice", x, np.broadcast_to(np.False_, shape), ranges=ranges)


def _count(size: int, width: int, stride: int, dilation: int) -> int:
    reach = (width - 1) * dilation + 1
    if min(width, stride, dilation) < 1 or reach > size:
        raise ValueError(f"a window of {reach} with the stride {stride} does not fit a size of {size}")
    return (size - reach) // stride + 1


def _taps(x: Array, axis: int, width: int, stride: int, dilation: int) -> list[Array]:
    """For each place in a window, that element of every window."""
    span = (_count(x.shape[axis], width, stride, dilation) - 1) * stride + 1
    return [x[(slice(None),) * axis + (slice(k * dilation, k * dilation + span, stride),)] for k in range(width)]


def _stacked_taps(x: Array, axis: int, width: int, stride: int, dilation: int, at: int) -> Array:
    if width <= _FEW:
        taps = _taps(x, axis, width, stride, dilation)
        return np.stack(taps, at) if width > 1 else np.expand_dims(taps[0], at)
    starts = np.arange(_count(x.shape[axis], width, stride, dilation)) * stride
    return np.moveaxis(np.take(x, np.arange(width)[:, None] * dilation + starts, axis), axis, at)


def windows(x: Array, kernel: Sizes, strides: Sizes, dilations: Sizes, at: int = 2) -> Array:
    """Every window over the last axes. The axes within a window are inserted at `at`."""
    for k, sizes in reversed(list(enumerate(zip(kernel, strides, dilations, strict=True)))):
        x = _stacked_taps(x, x.ndim - len(kernel) + k, *sizes, at)
    return x


def overlap_add(x: Array, space: Sizes, strides: Sizes, dilations: Sizes) -> Array:
    """The transpose of `windows`: (batch, channels, *kernel, *counts) summed into (batch, channels, *space)."""
    for k, (size, stride, dilation) in enumerate(zip(space, strides, dilations, strict=True)):
        axis = x.ndim - 1 - len(space) + k
        taps = [x[:, :, j] for j in range(x.shape[2])]
        span, shape = (taps[0].shape[axis] - 1) * stride + 1, with_size(taps[0].shape, axis, size)
        starts = range(0, len(taps) * dilation, dilation)
        places = [along(axis, len(shape), start, start + span, stride) for start in starts]
        x = reduce(np.add, (_placed(tap, shape, place) for tap, place in zip(taps, places, strict=True)))
    return x


def convolve(x: Array, w: Array, strides: Sizes, pads: Pads, dilations: Sizes, groups: int = 1) -> Array:
    """`w` is (outputs, channels / groups, *kernel). As in every framework, the kernel is not flipped."""
    rank, (outputs, depth, *kernel) = x.ndim - 2, w.shape
    if x.shape[1] != depth * groups:
        raise ValueError(f"filters of shape {w.shape} in {groups} groups do not fit an input of shape {x.shape}")
    if depth == 1 and outputs == groups and _suits_a_loop(x, kernel, strides):
        return _by_channel(pad(x, pads), w, strides, dilations)
    # With the batch beside the axes of space, the product reads the windows where they lie.
    x = np.swapaxes(pad(x, pads), 0, 1)
    columns = windows(x.reshape(groups, depth, *x.shape[1:]), kernel, strides, dilations)
    inner, places = tuple(range(2, 3 + rank)), tuple(range(3 + rank, 4 + 2 * rank))
    w = w.reshape(groups, outputs // groups, depth, *kernel)
    y = bind("Contract", w, columns, left=(0, 1, *inner), right=(0, *inner, *places), out=(0, 1, *places))
    return np.swapaxes(y.reshape(outputs, *y.shape[2:]), 0, 1)


def _suits_a_loop(x: Array, kernel: Sizes, strides: Sizes) -> bool:
    if x.dtype not in FULL_FLOATS or not kernel or math.prod(kernel) > _MOST_TAPS:
        return False
    return is_large(Type(dims(x), x.dtype), _FEWEST_ELEMENTS) and x.shape[-1] >= _SHORTEST_ROW * strides[-1]


def _by_channel(x: Array, w: Array, strides: Sizes, dilations: Sizes) -> Array:
    """With one filter for each channel, a product would use each copied window once. A loop needs no copies."""
    taps = [x]
    for axis, sizes in enumerate(zip(w.shape[2:], strides, dilations, strict=True), 2):
        taps = [tap for whole in taps for tap in _taps(whole, axis, *sizes)]
    weights = w.reshape(len(w), len(taps)).T.reshape(len(taps), len(w), *[1] * len(strides))
    return reduce(np.add, map(np.multiply, taps, weights))


def convolve_transposed(x: Array, w: Array, strides: Sizes, pads: Pads, dilations: Sizes, groups: int = 1) -> Array:
    """The gradient of `convolve` by its input. `w` is (channels, outputs / groups, *kernel), and `pads` crop."""
    (batch, channels, *counts), (_, width, *kernel) = x.shape, w.shape
    taps, places = tuple(range(4, 4 + len(kernel))), tuple(range(4 + len(kernel), 4 + 2 * len(kernel)))
    x, w = x.reshape(batch, groups, channels // groups, *counts), w.reshape(groups, channels // groups, width, *kernel)
    y = bind("Contract", w, x, left=(1, 2, 3, *taps), right=(0, 1, 2, *places), out=(0, 1, 3, *taps, *places))
    space = [(n - 1) * s + (k - 1) * d + 1 for n, s, k, d in zip(counts, strides, kernel, dilations, strict=True)]
    y = overlap_add(y.reshape(batch, groups * width, *kernel, *counts), space, strides, dilations)
    return pad(y, [(-a, -b) for a, b in pads])


def _pool(x: Array, ufunc: np.ufunc, whole: Callable[..., Array], *geometry: Sizes) -> Array:
    """One axis at a time, which costs the sum of the kernel's sizes and not their product."""
    for axis, (width, stride, dilation) in enumerate(zip(*geometry, strict=True), x.ndim - len(geometry[0])):
        if width <= _FEW:
            x = reduce(ufunc, _taps(x, axis, width, stride, dilation))
        else:
            x = whole(_stacked_taps(x, axis, width, stride, dilation, axis), axis).astype(x.dtype)
    return x


def lowest(dtype: np.dtype) -> Any:
    return limits(dtype)[0]


def max_pool(x: Array, kernel: Sizes, strides: Sizes, pads: Pads, dilations: Sizes) -> Array:
    return _pool(pad(x, pads, lowest(x.dtype)), np.maximum, np.max, kernel, strides, dilations)


def sum_pool(x: Array, kernel: Sizes, strides: Sizes, pads: Pads, dilations: Sizes) -> Array:
    return _pool(pad(x, pads), np.add, np.sum, kernel, strides, dilations)
