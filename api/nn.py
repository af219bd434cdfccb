"""Lookups, bags and the usual layers. Activations, norms and losses follow `jax.nn` and Optax."""

import math
from typing import Any

import numpy as np

from sparcel import random
from sparcel.graph.gradients import stop_gradient
from sparcel.graph.ragged import Ragged
from sparcel.graph.recorder import refuse
from sparcel.graph.tracer import bind, dims, operand
from sparcel.graph.tracing import is_training
from sparcel.graph.types import Array

__all__ = [
    "bag",
    "cosine_similarity",
    "dropout",
    "elu",
    "gelu",
    "hinge_loss",
    "huber_loss",
    "l2_loss",
    "leaky_relu",
    "log_sigmoid",
    "log_softmax",
    "logsumexp",
    "lookup",
    "one_hot",
    "relu",
    "sigmoid",
    "sigmoid_binary_cross_entropy",
    "silu",
    "softmax",
    "softmax_cross_entropy",
    "softmax_cross_entropy_with_integer_labels",
    "softplus",
    "squared_error",
    "standardize",
    "top_k",
]


def lookup(table: Array, ids: Array, padding: int | None = None) -> Array:
    """`table[ids]`. An id equal to `padding` reads zeros, and touches no row."""
    table, ids = operand(table), operand(ids)
    if ids.dtype.kind not in "iu":
        raise refuse(f"ids must be integers, but these are {ids.dtype}")
    return bind(
        "Gather", table, bind("CheckIds", ids, table.shape[0], padding=None if padding is None else int(padding))
    )


def bag(table: Array, ragged: Ragged, mode: str = "sum", weights: Array | Ragged | None = None) -> Array:
    """The sum or the mean of each example's rows, each times its weight. An empty bag gives 0."""
    if mode not in ("sum", "mean") or not isinstance(ragged, Ragged):
        raise refuse(f"bag takes an sp.Ragged and the mode 'sum' or 'mean'; got {type(ragged).__name__} and {mode!r}")
    rows = lookup(table, ragged.values)
    within = tuple(range(1, rows.ndim))
    if weights is not None:
        weights = operand(weights.values if isinstance(weights, Ragged) else weights)
        rows = rows * np.expand_dims(weights.astype(rows.dtype), within)
    sums = bind("SegmentSum", rows, ragged.lengths)
    return sums if mode == "sum" else sums / np.expand_dims(np.maximum(ragged.lengths, 1).astype(sums.dtype), within)


def dropout(x: Array, rate: float) -> Array:
    """While training, zero each value with probability `rate` and scale up the rest."""
    if not 0 <= rate <= 1:
        raise refuse(f"a dropout rate is from 0 to 1, not {rate!r}")
    if not rate or not is_training():
        return x
    return np.where(random.uniform(np.shape(x)) >= rate, x * (1 / (1 - rate) if rate < 1 else 0), 0)


def top_k(x: Array, k: int) -> tuple[Array, Array]:
    """The `k` largest values along the last axis, largest first, and their positions. Ties go to the lower one."""
    x = operand(x)
    if not x.ndim or not 0 <= k <= (k if dims(x)[-1] is None else dims(x)[-1]):
        raise refuse(f"there are no {k} largest along the last axis of the shape {dims(x)}")
    positions = bind("TopK", x, k=int(k))
    return bind("Gather", x, positions, batch=x.ndim - 1), positions


def one_hot(x: Array, num_classes: int, *, dtype: Any = np.float32, axis: int = -1) -> Array:
    return np.moveaxis((operand(x)[..., None] == np.arange(num_classes)).astype(dtype), -1, axis)


def relu(x: Array) -> Array:
    """Its gradient at 0 is 0."""
    return np.where(x <= 0, 0, x)


def leaky_relu(x: Array, negative_slope: float = 0.01) -> Array:
    return np.where(x >= 0, x, negative_slope * x)


def elu(x: Array, alpha: float = 1.0) -> Array:
    return np.where(x > 0, x, alpha * np.expm1(np.where(x > 0, 0, x)))


def sigmoid(x: Array) -> Array:
    return bind("Expit", operand(x) * 1.0)


def softplus(x: Array) -> Array:
    return np.logaddexp(x, 0)


def log_sigmoid(x: Array) -> Array:
    return -softplus(-x)


def silu(x: Array) -> Array:
    return x * sigmoid(x)


def gelu(x: Array, approximate: bool = True) -> Array:
    if approximate:
        return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return 0.5 * x * (1 + bind("Erf", x / math.sqrt(2)))


def _shifted(x: Array, axis: Any, where: Array | None) -> tuple[Array, Array]:
    x = operand(x) if where is None else np.where(where, x, -np.inf)
    peak = stop_gradient(np.max(x, axis, keepdims=True))
    peak = np.where(np.isfinite(peak), peak, 0)
    return x - peak, peak


def logsumexp(a: Array, axis: Any = None, *, keepdims: bool = False, where: Array | None = None) -> Array:
    shifted, peak = _shifted(a, axis, where)
    result = np.log(np.exp(shifted).sum(axis, keepdims=True)) + peak
    return result if keepdims else np.squeeze(result, axis)


def softmax(x: Array, axis: Any = -1, where: Array | None = None) -> Array:
    weights = np.exp(_shifted(x, axis, where)[0])
    total = weights.sum(axis, keepdims=True)
    return weights / (total if where is None else np.where(total == 0, 1, total))


def log_softmax(x: Array, axis: Any = -1, where: Array | None = None) -> Array:
    shifted = _shifted(x, axis, where)[0]
    total = np.exp(shifted).sum(axis, keepdims=True)
    return shifted - np.log(total if where is None else np.where(total == 0, 1, total))


def standardize(x: Array, axis: Any = -1, mean: Array = None, variance: Array = None, epsilon: float = 1e-5) -> Array:
    """Layer normalisation along the last axis, or with `axis=0`, batch normalisation."""
    mean = np.mean(x, axis, keepdims=True) if mean is None else mean
    variance = np.mean(np.square(x - mean), axis, keepdims=True) if variance is None else variance
    return (x - mean) / np.sqrt(variance + epsilon)


def squared_error(predictions: Array, targets: Array = None) -> Array:
    return np.square(predictions if targets is None else predictions - targets)


def l2_loss(predictions: Array, targets: Array = None) -> Array:
    return 0.5 * squared_error(predictions, targets)


def huber_loss(predictions: Array, targets: Array = None, delta: float = 1.0) -> Array:
    error = np.abs(predictions if targets is None else predictions - targets)
    return np.where(error <= delta, 0.5 * error**2, delta * (error - 0.5 * delta))


def hinge_loss(predictor_outputs: Array, targets: Array) -> Array:
    return np.maximum(0, 1 - predictor_outputs * targets)


def cosine_similarity(predictions: Array, targets: Array, *, epsilon: float = 0.0, axis: int = -1) -> Array:
    a, b = (x / np.maximum(np.linalg.norm(x, axis=axis, keepdims=True), epsilon) for x in (predictions, targets))
    return (a * b).sum(axis)


def sigmoid_binary_cross_entropy(logits: Array, labels: Array) -> Array:
    return softplus(logits) - operand(labels).astype(operand(logits).dtype) * logits


def softmax_cross_entropy(logits: Array, labels: Array, axis: int = -1) -> Array:
    return -(labels * np.where(labels == 0, 0, log_softmax(logits, axis))).sum(axis)


def softmax_cross_entropy_with_integer_labels(logits: Array, labels: Array, axis: int = -1) -> Array:
    chosen = np.take_along_axis(logits, np.expand_dims(labels, axis), axis).squeeze(axis)
    return logsumexp(logits, axis) - chosen
