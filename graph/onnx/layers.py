"""Products and normalisations."""

from typing import Any

import numpy as np

from sparcel.graph.onnx.table import along, one_of, op, widened
from sparcel.graph.types import Array
from sparcel.graph.windows import sum_pool


@op("MatMul")
@widened
def _matmul(a: Array, b: Array) -> Array:
    return a @ b


@op("Gemm")
@widened
def _gemm(
    a: Array,
    b: Array,
    c: Array = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    broadcast: int = 1,
) -> Array:
    y = (a.mT if transA and a.ndim > 1 else a) @ (b.T if transB else b)
    y = y if alpha == 1 else alpha * y
    if c is not None and beta:
        y = y + (c if beta == 1 else beta * c)
    return y.astype(a.dtype, copy=False)


@op("Einsum")
@widened
def _einsum(*xs: Array, equation: str) -> Array:
    return np.einsum(equation.replace(" ", ""), *xs, optimize=True)


def standardized(x: Array, axes: Any, epsilon: float) -> tuple[Array, Array, Array]:
    """`x` with mean 0 and variance 1 along `axes`, then the mean and the variance that it had."""
    mean = np.mean(x, tuple(axes), keepdims=True)
    centred = x - mean
    variance = np.mean(np.square(centred), tuple(axes), keepdims=True)
    return centred * (1 / np.sqrt(variance + epsilon)), mean, variance


def _by_channel(x: Array, scale: Array, bias: Array) -> Array:
    return (x * along(scale, 1, x.ndim) + along(bias, 1, x.ndim)).astype(x.dtype, copy=False)


@op("BatchNormalization")
@widened
def _batch_norm(
    x: Array,
    scale: Array,
    bias: Array,
    mean: Array,
    variance: Array,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    spatial: int = 1,
    is_test: int = 1,
    outputs: int,
) -> Any:
    if x.ndim == 1 or not spatial:  # statistics for each element of an example
        return ((x - mean) / np.sqrt(variance + epsilon) * scale + bias).astype(x.dtype)
    if not training_mode and outputs == 1:
        factor = scale / np.sqrt(variance + epsilon)
        return _by_channel(x - along(mean, 1, x.ndim).astype(x.dtype), factor, bias)
    y, *seen = standardized(x, (0, *range(2, x.ndim)), epsilon)
    running = (old * momentum + new.ravel() * (1 - momentum) for old, new in zip((mean, variance), seen, strict=True))
    return _by_channel(y, scale, bias), *running


@op("InstanceNormalization")
@widened
def _instance_norm(x: Array, scale: Array, bias: Array, *, epsilon: float = 1e-5) -> Array:
    return _by_channel(standardized(x, range(2, x.ndim), epsilon)[0], scale, bias)


@op("GroupNormalization")
@widened
def _group_norm(
    x: Array, scale: Array, bias: Array, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Array:
    y = standardized(x.reshape(len(x), num_groups, -1), [2], epsilon)[0].reshape(x.shape)
    width = x.shape[1] // len(scale)  # before opset 21 there was a scale for each group
    return _by_channel(y, np.repeat(scale, width), np.repeat(bias, width))


@op("LayerNormalization")
def layer_norm(
    x: Array, scale: Array, bias: Array = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Array, ...]:
    wide = x.astype(np.promote_types(x.dtype, np.float32), copy=False)
    y, mean, variance = standardized(wide, range(x.ndim)[axis:], epsilon)
    y = y.astype(x.dtype, copy=False) * scale
    statistics = (mean, 1 / np.sqrt(variance + epsilon))
    return y if bias is None else y + bias, *(s.astype(np.float32, copy=False) for s in statistics)


@op("RMSNormalization", "SimplifiedLayerNormalization")
def rms_norm(x: Array, scale: Array, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Array:
    wide = x.astype(np.promote_types(x.dtype, np.float32), copy=False)
    power = np.mean(np.square(wide), tuple(range(x.ndim)[axis:]), keepdims=True)
    return (wide / np.sqrt(power + epsilon)).astype(scale.dtype, copy=False) * scale


@op("LpNormalization")
@widened
def _lp_norm(x: Array, *, axis: int = -1, p: int = 2) -> Array:
    norm = np.linalg.norm(x, one_of("p", p, (1, 2)), axis, keepdims=True)
    return x / np.where(norm == 0, 1, norm)


@op("LRN")
@widened
def _lrn(x: Array, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Array:
    squares = sum_pool(np.moveaxis(np.square(x), 1, -1), [size], [1], [((size - 1) // 2, size // 2)], [1])
    return x / (bias + alpha / size * np.moveaxis(squares, -1, 1)) ** beta
