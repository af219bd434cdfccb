"""Convolution and pooling: ONNX's attributes as the geometry that `graph.windows` takes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sparcel.graph import windows
from sparcel.graph.dispatch.table import root
from sparcel.graph.onnx.indexing import scatter_rows
from sparcel.graph.onnx.table import LOWERINGS, along, ints, one_of, op, widened
from sparcel.graph.tracer import bind
from sparcel.graph.types import Array

Sizes = Sequence[int]
_PADDINGS = ("", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


@dataclass(frozen=True)
class Geometry:
    kernel: Sizes
    strides: Sizes
    pads: Sequence[tuple[int, int]]
    dilations: Sizes

    @classmethod
    def of(cls, kernel: Sizes, strides: Sizes, pads: Sizes, dilations: Sizes) -> "Geometry":
        rank = len(kernel)
        pairs = list(zip(pads[:rank], pads[rank:], strict=True)) or [(0, 0)] * rank
        return cls(kernel, strides or [1] * rank, pairs, dilations or [1] * rank)

    @property
    def reaches(self) -> list[int]:
        return [(k - 1) * d + 1 for k, d in zip(self.kernel, self.dilations, strict=True)]

    def padded(self, pads: Sequence[tuple[int, int]]) -> "Geometry":
        return Geometry(self.kernel, self.strides, pads, self.dilations)

    def over(self, x: Array, auto_pad: str) -> "Geometry":
        if not one_of("auto_pad", auto_pad, _PADDINGS).startswith("SAME"):
            return self.padded([(0, 0)] * len(self.kernel)) if auto_pad == "VALID" else self
        axes = zip(x.shape[2:], self.strides, self.reaches, strict=True)
        return self.padded([_halves(max((n - 1) // s * s + reach - n, 0), auto_pad) for n, s, reach in axes])

    def rounded(self, x: Array, ceil_mode: int) -> "Geometry":
        """With more padding for a last window that overhangs, unless it would start in the padding."""
        pads = []
        for n, stride, reach, (before, after) in zip(x.shape[2:], self.strides, self.reaches, self.pads, strict=True):
            last = -(-(n + before + after - reach) // stride) * stride
            last -= stride * (last >= n + before)
            pads.append((before, last + reach - n - before if ceil_mode else after))
        return self.padded(pads)

    def pool(self, function: Any, x: Array) -> Array:
        return function(x, self.kernel, self.strides, self.pads, self.dilations)


def _halves(total: int, auto_pad: str) -> tuple[int, int]:
    less = total // 2
    return (less, total - less) if auto_pad == "SAME_UPPER" else (total - less, less)


@op("Conv")
@widened
def conv(
    x: Array,
    w: Array,
    bias: Array = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sizes = (),
    group: int = 1,
    kernel_shape: Sizes = (),
    pads: Sizes = (),
    strides: Sizes = (),
) -> Array:
    g = Geometry.of(w.shape[2:], strides, pads, dilations).over(x, auto_pad)
    y = windows.convolve(x, w, g.strides, g.pads, g.dilations, group)
    return y if bias is None else y + along(bias, 1, y.ndim)


@op("ConvTranspose")
@widened
def _conv_transpose(
    x: Array,
    w: Array,
    bias: Array = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sizes = (),
    group: int = 1,
    kernel_shape: Sizes = (),
    output_padding: Sizes = (),
    output_shape: Sizes = (),
    pads: Sizes = (),
    strides: Sizes = (),
) -> Array:
    g = Geometry.of(w.shape[2:], strides, pads, dilations)
    extra, crops = output_padding or [0] * len(g.kernel), list(g.pads)
    same = one_of("auto_pad", auto_pad, _PADDINGS).startswith("SAME")
    for k, (n, stride) in enumerate(zip(x.shape[2:], g.strides, strict=True)):
        if output_shape or same:
            total = (
                (n - 1) * stride
                + extra[k]
                + g.reaches[k]
                - (output_shape[k - len(crops)] if output_shape else n * stride)
            )
            crops[k] = _halves(total, auto_pad) if total >= 0 else (0, total)
        crops[k] = (crops[k][0], crops[k][1] - extra[k])
    y = windows.convolve_transposed(x, w, g.strides, crops, g.dilations, group)
    return y if bias is None else y + along(bias, 1, y.ndim)


@op("MaxPool")
def _max_pool(
    x: Array,
    *,
    kernel_shape: Sizes,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sizes = (),
    pads: Sizes = (),
    storage_order: int = 0,
    strides: Sizes = (),
    outputs: int,
) -> Any:
    g = Geometry.of(kernel_shape, strides, pads, dilations).over(x, auto_pad).rounded(x, ceil_mode)
    y = g.pool(windows.max_pool, x)
    if outputs == 1:
        return y

    def flat_windows(z: Array, fill: Any) -> Array:
        found = windows.windows(windows.pad(z, g.pads, fill), g.kernel, g.strides, g.dilations)
        return found.reshape(*z.shape[:2], -1, *y.shape[2:])

    size = math.prod(x.shape[2:])
    places = flat_windows(np.arange(size).reshape(1, 1, *x.shape[2:], order="F" if storage_order else "C"), -1)
    best = np.argmax((flat_windows(x, windows.lowest(x.dtype)) == y[:, :, None]) & (places >= 0), 2, keepdims=True)
    planes = np.arange(math.prod(x.shape[:2])).reshape(*x.shape[:2], *[1] * len(g.kernel)) * size
    return y, np.take_along_axis(places, best, 2)[:, :, 0] + planes


@op("AveragePool")
@widened
def _average_pool(
    x: Array,
    *,
    kernel_shape: Sizes,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Sizes = (),
    pads: Sizes = (),
    strides: Sizes = (),
) -> Array:
    stated = Geometry.of(kernel_shape, strides, pads, dilations).over(x, auto_pad)
    g = stated.rounded(x, ceil_mode)
    # Where the last window overhangs the padding, PyTorch leaves that part out of the count, and ONNX's test data
    # count it. Those have it only in dilated windows, which PyTorch lacks, so each is followed on its own ground.
    stated = g if max(g.dilations) > 1 else stated
    counted = windows.pad(np.ones(x.shape[2:], x.dtype), stated.pads, count_include_pad)
    overhang = [(0, new - old) for (_, new), (_, old) in zip(g.pads, stated.pads, strict=True)]
    return g.pool(windows.sum_pool, x) / g.padded(overhang).pool(windows.sum_pool, counted)


@op("LpPool")
@widened
def _lp_pool(
    x: Array,
    *,
    kernel_shape: Sizes,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sizes = (),
    p: int = 2,
    pads: Sizes = (),
    strides: Sizes = (),
) -> Array:
    g = Geometry.of(kernel_shape, strides, pads, dilations).over(x, auto_pad).rounded(x, ceil_mode)
    return root(g.pool(windows.sum_pool, np.abs(x) ** p), 1 / p)


def _space(x: Array) -> tuple[int, ...]:
    return tuple(range(2, x.ndim))


LOWERINGS.update(
    GlobalAveragePool=lambda x: np.mean(x, _space(x), keepdims=True),
    GlobalMaxPool=lambda x: np.max(x, _space(x), keepdims=True),
    GlobalLpPool=widened(lambda x, *, p=2: root(np.sum(np.abs(x) ** p, _space(x), keepdims=True), 1 / p)),
)


@op("MaxUnpool")
def _max_unpool(
    x: Array, indices: Array, shape: Any = None, *, kernel_shape: Sizes, pads: Sizes = (), strides: Sizes = ()
) -> Array:
    g = Geometry.of(kernel_shape, strides, pads, ())
    space = [(n - 1) * s + k - sum(p) for n, s, k, p in zip(x.shape[2:], g.strides, g.kernel, g.pads, strict=True)]
    shape = [*x.shape[:2], *space] if shape is None else ints(shape)
    zeros = np.zeros(math.prod(shape), x.dtype)
    return scatter_rows(zeros, bind("CheckIds", indices, zeros.size), x).reshape(shape)


@op("Col2Im")
def _col2im(x: Array, image: Any, block: Any, *, dilations: Sizes = (), pads: Sizes = (), strides: Sizes = ()) -> Array:
    g = Geometry.of(ints(block), strides, pads, dilations)
    space = [n + sum(p) for n, p in zip(ints(image), g.pads, strict=True)]
    counts = [(n - reach) // s + 1 for n, reach, s in zip(space, g.reaches, g.strides, strict=True)]
    x = x.reshape(len(x), x.shape[1] // math.prod(g.kernel), *g.kernel, *counts)
    return windows.pad(windows.overlap_add(x, space, g.strides, g.dilations), [(-a, -b) for a, b in g.pads])
