"""The fused and quantised ops of the domain `com.microsoft`, which onnxruntime's tools write into models."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from sparcel.graph.onnx.arithmetic import gelu, sigmoid
from sparcel.graph.onnx.layers import layer_norm, rms_norm
from sparcel.graph.onnx.quantization import dequantize, dynamic_quantize, matmul_integer, quantize
from sparcel.graph.onnx.reductions import softmax
from sparcel.graph.onnx.table import LOWERINGS, one_of, take, widened
from sparcel.graph.types import Array


def _plus(x: Array, *others: Array) -> Array:
    return sum((other for other in others if other is not None), x)


def _skip_layer_norm(
    x: Array, skip: Array, scale: Array, shift: Array = None, bias: Array = None, *, epsilon: float = 1e-12
) -> Any:
    total = _plus(x, skip, bias)
    return *layer_norm(total, scale, shift, epsilon=epsilon), total


def _skip_rms_norm(x: Array, skip: Array, scale: Array, bias: Array = None, *, epsilon: float = 1e-12) -> Any:
    total = _plus(x, skip, bias)
    return rms_norm(total, scale, epsilon=epsilon), None, None, total


def _embed_layer_norm(
    ids: Array,
    segment_ids: Array,
    words: Array,
    positions: Array,
    segments: Array,
    scale: Array,
    shift: Array,
    mask: Array = None,
    position_ids: Array = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> Any:
    places = np.arange(ids.shape[1]) if position_ids is None else position_ids
    total = _plus(take(words, ids), take(positions, places), None if segments is None else take(segments, segment_ids))
    lengths = np.zeros(len(ids), np.int32) if mask is None else np.sum(mask == 1, 1, np.int32)
    return layer_norm(total, scale, shift, epsilon=epsilon)[0], lengths, total


@widened
def _attention(
    x: Array,
    w: Array,
    bias: Array = None,
    mask: Array = None,
    past: Array = None,
    score_bias: Array = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    qkv_hidden_sizes: Any = (),
    scale: float = 0.0,
    unidirectional: int = 0,
) -> Array:
    batch, length, _ = x.shape
    if past is not None or (mask is not None and (mask.ndim > 3 or len(mask) != batch)):
        raise ValueError("a past state, or a mask that is not by example, is not supported")
    parts = np.split(_plus(x @ w, bias), list(np.cumsum(qkv_hidden_sizes[:2])) or 3, 2)
    q, k, v = (np.swapaxes(part.reshape(batch, length, num_heads, -1), 1, 2) for part in parts)
    scores, steps = _plus(q @ k.mT * (scale or 1 / math.sqrt(q.shape[-1])), score_bias), np.arange(length)
    if mask is not None:
        seen = steps < mask[:, None] if mask.ndim == 1 else mask > 0
        scores = scores + (~seen).reshape(batch, 1, -1, length).astype(x.dtype) * mask_filter_value
    if unidirectional:
        scores = np.where(steps <= steps[:, None], scores, -np.inf)
    return np.swapaxes(softmax(scores) @ v, 1, 2).reshape(batch, length, -1)


@widened
def _fused_matmul(
    a: Array,
    b: Array,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Array:
    def arranged(x: Array, batch: int, swap: int) -> Array:
        x = np.moveaxis(x, 0, -2) if batch else x
        return x.mT if swap and x.ndim > 1 else x

    return alpha * (arranged(a, transBatchA, transA) @ arranged(b, transBatchB, transB))


def _unpacked(packed: Array, bits: int) -> Array:
    """The small integers in each byte, lowest first, along the last axis."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    return ((packed[..., None] >> shifts) & np.uint8(2**bits - 1)).reshape(*packed.shape[:-1], -1)


@widened
def _matmul_n_bits(
    a: Array,
    b: Array,
    scales: Array,
    zeros: Array = None,
    groups: Array = None,
    bias: Array = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> Array:
    if groups is not None:
        raise ValueError("group indices are not supported")
    steps = _unpacked(b.reshape(N, -1), one_of("bits", bits, (2, 4, 8))).reshape(N, -1, block_size).astype(a.dtype)
    if zeros is not None:
        zeros = zeros.reshape(N, -1)
        zeros = (_unpacked(zeros, bits) if zeros.dtype == np.uint8 else zeros)[:, : steps.shape[1], None].astype(
            a.dtype
        )
    w = (steps - (2 ** (bits - 1) if zeros is None else zeros)) * scales.reshape(N, -1, 1)
    return _plus(a @ w.reshape(N, -1)[:, :K].T, bias)


def _matmul_to_float(
    a: Array, b: Array, a_scale: Array, b_scale: Array, a_zero: Array = None, b_zero: Array = None, bias: Array = None
) -> Array:
    return _plus(matmul_integer(a, b, a_zero, b_zero).astype(a_scale.dtype) * (a_scale * b_scale), bias)


def _dynamic_matmul(a: Array, b: Array, b_scale: Array, b_zero: Array = None, bias: Array = None) -> Array:
    steps, scale, zero = dynamic_quantize(a)
    return _matmul_to_float(steps, b, scale, b_scale, zero, b_zero, bias)


def _requantized(kind: str, count: int) -> Callable[..., Array]:
    """An op on floats, between `count` (steps, scale, zero point) triples and the result's scale and zero point."""

    def apply(*xs: Array, channels_last: int = 0, **attributes: Any) -> Array:
        floats = [dequantize(*xs[k : k + 3]) for k in range(0, 3 * count, 3)]
        y = LOWERINGS[kind](*(np.moveaxis(x, -1, 1) if channels_last else x for x in floats), **attributes)
        scale, zero = (*xs[3 * count :], np.zeros((), xs[0].dtype))[:2]
        return quantize(np.moveaxis(y, 1, -1) if channels_last else y, scale, zero)

    return apply


def _quantized_concat(scale: Array, zero: Array, *xs: Array, axis: int) -> Array:
    return quantize(np.concatenate([dequantize(*xs[k : k + 3]) for k in range(0, len(xs), 3)], axis), scale, zero)


def _quantized_gemm(
    a: Array,
    a_scale: Array,
    a_zero: Array,
    b: Array,
    b_scale: Array,
    b_zero: Array,
    c: Array = None,
    scale: Array = None,
    zero: Array = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Array:
    sums = _plus(matmul_integer(a.T if transA else a, b.T if transB else b, a_zero, b_zero), c)
    y = sums.astype(np.float32) * (alpha * a_scale * b_scale)
    return y if scale is None else quantize(y, scale, zero)


_OPS: dict[str, Callable[..., Any]] = {
    "Attention": _attention,
    "BiasGelu": lambda x, bias: gelu(x + bias),
    "DequantizeLinear": dequantize,
    "DynamicQuantizeMatMul": _dynamic_matmul,
    "EmbedLayerNormalization": _embed_layer_norm,
    "FastGelu": lambda x, bias=None: gelu(_plus(x, bias), approximate="tanh"),
    "FusedMatMul": _fused_matmul,
    "Gelu": gelu,
    "MatMulIntegerToFloat": _matmul_to_float,
    "MatMulNBits": _matmul_n_bits,
    "QGemm": _quantized_gemm,
    "QLinearConcat": _quantized_concat,
    "QuantizeLinear": quantize,
    "QuickGelu": lambda x, *, alpha=1.702: x * sigmoid(alpha * x),
    "SkipLayerNormalization": _skip_layer_norm,
    "SkipSimplifiedLayerNormalization": _skip_rms_norm,
    **{f"QLinear{kind}": _requantized(kind, 2) for kind in ("Add", "Mul")},
    **{
        f"QLinear{kind}": _requantized(kind, 1) for kind in ("AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid")
    },
}
LOWERINGS.update({f"com.microsoft.{name}": function for name, function in _OPS.items()})
