"""Convolution and pooling. Their gradient ops are Sparcel's own gradients of the same functions."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from sparcel.graph import windows
from sparcel.graph.tensorflow.rules.shapes import channels_last, in_format
from sparcel.graph.tensorflow.rules.sizes import filled, ints
from sparcel.graph.tensorflow.rules.table import pulled_back, rule, rules
from sparcel.graph.types import INDEX, Array


class _Geometry:
    """Where the windows of a `kernel` lie on `x`, which is kept channels first. Attributes list every axis."""

    def __init__(
        self, x: Array, kernel: Sequence[int], strides: Sequence[int], padding: str,
        dilations: Sequence[int] = (), explicit_paddings: Sequence[int] = (), data_format: str = "NHWC",
    ) -> None:  # fmt: skip
        self.format, self.x = data_format, np.moveaxis(channels_last(x, data_format), -1, 1)
        self.kernel = self._of_space(kernel) if len(kernel) == x.ndim else list(kernel)
        self.strides, self.dilations = self._of_space(strides), self._of_space(dilations or [1] * x.ndim)
        if padding == "EXPLICIT":
            self.pads = self._of_space([*zip(explicit_paddings[0::2], explicit_paddings[1::2], strict=True)], (0, 0))
        elif padding in ("SAME", "VALID"):
            sizes = zip(self.x.shape[2:], self.kernel, self.strides, self.dilations, strict=True)
            totals = [max((-(-n // s) - 1) * s + (k - 1) * d + 1 - n, 0) * (padding == "SAME") for n, k, s, d in sizes]
            self.pads = [(total // 2, total - total // 2) for total in totals]
        else:
            raise ValueError(f"the padding {padding!r} is not supported")

    def _of_space(self, given: Sequence[Any], neutral: Any = 1) -> list[Any]:
        batch, *rest = given
        channels = rest.pop(0 if self.format.startswith("NC") else -1)
        if batch != neutral or channels != neutral:
            raise ValueError("windows over the batch or the channels are not supported")
        return rest

    def pooled(self, pool: Callable[..., Array], x: Array) -> Array:
        return pool(x, self.kernel, self.strides, self.pads, self.dilations)

    def patches(self, x: Array, fill: Any) -> Array:
        """(batch, channels, *positions, each window as one axis)"""
        found = windows.windows(windows.pad(x, self.pads, fill), self.kernel, self.strides, self.dilations)
        rank = len(self.kernel)
        return np.moveaxis(found.reshape(*found.shape[:2], math.prod(self.kernel), *found.shape[-rank:]), 2, -1)

    def result(self, y: Array) -> Array:
        return in_format(np.moveaxis(y, 1, -1), self.format)


def _convolve(x: Array, w: Array, **attrs: Any) -> Array:
    at = _Geometry(x, w.shape[:-2], **attrs)
    filters = np.moveaxis(w, (-1, -2), (0, 1))
    return at.result(windows.convolve(at.x, filters, at.strides, at.pads, at.dilations, at.x.shape[1] // w.shape[-2]))


def _depthwise(x: Array, w: Array, **attrs: Any) -> Array:
    return _convolve(x, w.reshape(*w.shape[:-2], 1, w.shape[-2] * w.shape[-1]), **attrs)


def _max_pool(x: Array, ksize: Sequence[int], **attrs: Any) -> Array:
    at = _Geometry(x, ksize, **attrs)
    return at.result(at.pooled(windows.max_pool, at.x))


def _first_max_pool(x: Array, ksize: Sequence[int], **attrs: Any) -> Array:
    """The same values, with a gradient that goes to the first of equal ones, as TensorFlow's does."""
    at = _Geometry(x, ksize, **attrs)
    patches = at.patches(at.x, windows.lowest(x.dtype))
    return at.result(
        np.where(np.argmax(patches, -1, keepdims=True) == np.arange(patches.shape[-1]), patches, 0).sum(-1)
    )


def _average_pool(x: Array, ksize: Sequence[int], **attrs: Any) -> Array:
    at = _Geometry(x, ksize, **attrs)
    return at.result(at.pooled(windows.sum_pool, at.x) / at.pooled(windows.sum_pool, np.ones(at.x.shape[2:], x.dtype)))


def _by_input(function: Callable[..., Array], shape: Array, w: Array, g: Array, **attrs: Any) -> Array:
    sizes = ints(shape)
    if len(sizes) == g.ndim - 2:
        sizes = (
            [len(g), w.shape[-2], *sizes] if attrs.get("data_format", "")[:2] == "NC" else [len(g), *sizes, w.shape[-2]]
        )
    like = g.sum(tuple(range(1, g.ndim)), keepdims=True)  # so that the zeros are split as the batch is
    return pulled_back(lambda x: function(x, w, **attrs), np.broadcast_to(np.zeros_like(like), sizes), g)


def _by_filter(function: Callable[..., Array], x: Array, shape: Array, g: Array, **attrs: Any) -> Array:
    return pulled_back(lambda w: function(x, w, **attrs), filled(ints(shape), 0, g.dtype), g)


def _max_pool_gradient(x: Array, y: Array, g: Array, **attrs: Any) -> Array:
    return pulled_back(partial(_first_max_pool, **attrs), x, g)


def _average_pool_gradient(shape: Array, g: Array, **attrs: Any) -> Array:
    return _by_input(lambda x, _, **attrs: _average_pool(x, **attrs), shape, None, g, **attrs)


def _sized_by_inputs(function: Callable[..., Array], *inputs: Array, **attrs: Any) -> Array:
    return function(*inputs[:-2], ksize=ints(inputs[-2]), strides=ints(inputs[-1]), **attrs)


rules(
    {
        "Conv2D Conv3D": _convolve,
        "Conv2DBackpropInput Conv3DBackpropInputV2": partial(_by_input, _convolve),
        "Conv2DBackpropFilter Conv3DBackpropFilterV2": partial(_by_filter, _convolve),
        "DepthwiseConv2dNative": _depthwise,
        "DepthwiseConv2dNativeBackpropInput": partial(_by_input, _depthwise),
        "DepthwiseConv2dNativeBackpropFilter": partial(_by_filter, _depthwise),
        "MaxPool MaxPool3D": _max_pool,
        "MaxPoolV2": partial(_sized_by_inputs, _max_pool),
        "MaxPoolGrad MaxPool3DGrad": _max_pool_gradient,
        "MaxPoolGradV2": partial(_sized_by_inputs, _max_pool_gradient),
        "AvgPool AvgPool3D": _average_pool,
        "AvgPoolGrad AvgPool3DGrad": _average_pool_gradient,
    },
    attrs="ksize strides padding dilations explicit_paddings data_format",
)


@rule("MaxPoolWithArgmax", "output argmax")
def _max_pool_with_positions(
    x: Array, *, ksize: Any, strides: Any, padding: str, Targmax: np.dtype = INDEX, include_batch_in_index: bool = False
) -> list[Array]:
    at = _Geometry(x, ksize, strides, padding)
    numbers = np.arange(x.size).reshape(x.shape) % (x.size if include_batch_in_index else math.prod(x.shape[1:]))
    patches = at.patches(at.x, windows.lowest(x.dtype))
    best = np.argmax(patches, -1, keepdims=True)
    found = np.take_along_axis(at.patches(np.moveaxis(numbers, -1, 1), 0), best, -1)[..., 0]
    return [at.result(patches.max(-1)), at.result(found).astype(Targmax)]


@rule("ExtractImagePatches ExtractVolumePatches")
def _patches(x: Array, *, ksizes: Any, strides: Any, padding: str, rates: Any = ()) -> Array:
    at = _Geometry(x, ksizes, strides, padding, rates)
    patches = np.moveaxis(at.patches(at.x, 0), 1, -1)
    return patches.reshape(*patches.shape[:-2], math.prod(patches.shape[-2:]))


@rule("Dilation2D")
def _dilation(x: Array, w: Array, *, strides: Any, rates: Any, padding: str) -> Array:
    at = _Geometry(x, w.shape[:2], strides, padding, rates)
    heights = w.reshape(-1, w.shape[2]).T[:, None, None]
    inside = at.patches(np.ones((1, 1, *at.x.shape[2:]), bool), 0)
    return at.result(np.where(inside, at.patches(at.x, 0) + heights, windows.lowest(x.dtype)).max(-1))
