"""Integer arithmetic for quantised models. Products run in float64, which has a fast kernel and is exact here."""

from typing import Any

import numpy as np

from sparcel.graph.onnx.convolution import conv
from sparcel.graph.onnx.table import along, cut, op
from sparcel.graph.onnx.tensors import dtype_of
from sparcel.graph.types import Array


def _spread(parameter: Array, x: Array, axis: int, block_size: int = 0) -> Array:
    """A scale or a zero point, which is for the whole tensor, for each entry of an axis, or for each block."""
    if block_size:
        return cut(np.repeat(parameter, block_size, axis), axis, 0, x.shape[axis])
    if parameter.size == 1:
        return parameter.reshape(())
    return along(parameter, axis, x.ndim) if parameter.ndim == 1 else parameter


def _saturated(x: Array, zero: Array) -> Array:
    limits = np.iinfo(zero.dtype)
    wide = np.rint(x).astype(np.promote_types(x.dtype, np.float32), copy=False)
    return np.clip(wide + zero.astype(wide.dtype), limits.min, limits.max).astype(zero.dtype)


def _centred(x: Array, zero: Array, axis: int) -> Array:
    return x.astype(np.float64) - (0 if zero is None else _spread(zero, x, axis).astype(np.float64))


@op("QuantizeLinear")
def quantize(
    x: Array,
    scale: Array,
    zero: Array = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Array:
    dtype = dtype_of(precision) if precision else scale.dtype
    unsigned = np.zeros((), dtype_of(output_dtype) if output_dtype else np.uint8)
    steps = x.astype(dtype, copy=False) / _spread(scale, x, axis, block_size).astype(dtype, copy=False)
    return _saturated(steps, unsigned if zero is None else _spread(zero, x, axis, block_size))


@op("DequantizeLinear")
def dequantize(
    x: Array, scale: Array, zero: Array = None, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Array:
    steps = x.astype(np.float32) - (0 if zero is None else _spread(zero, x, axis, block_size).astype(np.float32))
    y = steps * _spread(scale, x, axis, block_size)
    return y.astype(dtype_of(output_dtype) if output_dtype else scale.dtype, copy=False)


@op("DynamicQuantizeLinear")
def dynamic_quantize(x: Array) -> tuple[Array, Array, Array]:
    low, high = np.min(x, initial=0), np.max(x, initial=0)
    scale = np.where(high == low, 1, (high - low) / 255)
    zero = _saturated(-low / scale, np.uint8(0))
    return _saturated(x / scale, zero), scale, zero


@op("MatMulInteger")
def matmul_integer(a: Array, b: Array, a_zero: Array = None, b_zero: Array = None) -> Array:
    return (_centred(a, a_zero, -2) @ _centred(b, b_zero, -1)).astype(np.int32)


@op("QLinearMatMul")
def _qlinear_matmul(
    a: Array, a_scale: Array, a_zero: Array, b: Array, b_scale: Array, b_zero: Array, scale: Array, zero: Array
) -> Array:
    sums = matmul_integer(a, b, a_zero, b_zero)
    factor = _spread(a_scale, a, -2) * _spread(b_scale, b, -1) / _spread(scale, sums, -2)
    return _saturated(sums * factor, _spread(zero, sums, -2))


@op("ConvInteger")
def _conv_integer(x: Array, w: Array, x_zero: Array = None, w_zero: Array = None, **geometry: Any) -> Array:
    return conv(_centred(x, x_zero, 1), _centred(w, w_zero, 0), **geometry).astype(np.int32)


@op("QLinearConv")
def _qlinear_conv(
    x: Array,
    x_scale: Array,
    x_zero: Array,
    w: Array,
    w_scale: Array,
    w_zero: Array,
    scale: Array,
    zero: Array,
    bias: Array = None,
    **geometry: Any,
) -> Array:
    sums = _conv_integer(x, w, x_zero, w_zero, **geometry)
    sums = sums if bias is None else sums + along(bias, 1, sums.ndim)
    return _saturated(sums * _spread(x_scale * w_scale / scale, sums, 1), zero.reshape(()))
