"""Lookups, bags and the usual layers. Activations, norms and losses follow `jax.nn` and Optax."""

import math
import warnings
from typing import Any

import numpy as np

from sparcel import random
from sparcel.graph.dispatch import reductions
from sparcel.graph.dispatch.table import in_float32, relu, root
from sparcel.graph.gradients import stop_gradient
from sparcel.graph.ragged import Ragged
from sparcel.graph.recorder import refuse
from sparcel.graph.tracer import Tracer, bind, dims, operand
from sparcel.graph.tracing import is_training
from sparcel.graph.types import Array, fits
from sparcel.graph.underflow import exp_beside_one
from sparcel.handles import Handle

__all__ = [
    "bag",
    "celu",
    "cosine_distance",
    "cosine_similarity",
    "dot_product_attention",
    "dropout",
    "elu",
    "gelu",
    "glu",
    "hard_sigmoid",
    "hard_silu",
    "hard_swish",
    "hard_tanh",
    "hinge_loss",
    "huber_loss",
    "kl_divergence",
    "l2_loss",
    "leaky_relu",
    "log_cosh",
    "log_sigmoid",
    "log_softmax",
    "logsumexp",
    "lookup",
    "mish",
    "one_hot",
    "relu",
    "relu6",
    "selu",
    "sigmoid",
    "sigmoid_binary_cross_entropy",
    "sigmoid_focal_loss",
    "silu",
    "smooth_labels",
    "soft_sign",
    "softmax",
    "softmax_cross_entropy",
    "softmax_cross_entropy_with_integer_labels",
    "softplus",
    "squared_error",
    "standardize",
    "swish",
    "tanh",
    "top_k",
    "triplet_margin_loss",
]

_ADDED_MASK = -1e4  # the mildest of the usual stand-ins for -inf


def lookup(table: Array, ids: Array, padding: int | None = None) -> Array:
    """`table[ids]`. An id equal to `padding` reads zeros, and touches no row."""
    ids = operand(ids)
    table = table if isinstance(table, Handle) and not isinstance(ids, Tracer) else operand(table)
    if ids.dtype.kind not in "iu":
        raise refuse(f"ids must be integers, but these are {ids.dtype}")
    if not table.ndim:
        raise refuse("a table needs rows, and this is a scalar")
    ids = bind("CheckIds", ids, table.shape[0], padding=None if padding is None else int(padding))
    if isinstance(table, Handle):  # it may be larger than this process's memory
        wanted = np.unique(ids[ids >= 0])
        table, ids = table[wanted], np.where(ids < 0, ids, np.searchsorted(wanted, ids))
    return bind("Gather", table, ids)


def bag(table: Array, ragged: Ragged, mode: str = "sum", weights: Array | Ragged | None = None) -> Array:
    """The sum, the mean or the maximum of each example's rows, each times its weight. An empty bag gives 0."""
    if mode not in ("sum", "mean", "max") or not isinstance(ragged, Ragged):
        given = f"{type(ragged).__name__} and {mode!r}"
        raise refuse(f"bag takes an sp.Ragged and the mode 'sum', 'mean' or 'max'; got {given}")
    rows, lengths = lookup(table, ragged.values), ragged.lengths
    if weights is not None:
        if isinstance(weights, Ragged) and weights.lengths is not lengths:
            same = len(weights) == len(ragged) and np.all(weights.lengths == lengths)
            weights = bind("Require", weights.values, same, message="a bag's weights need the offsets of its ids")
        weights = operand(weights.values if isinstance(weights, Ragged) else weights)
        if not fits(dims(weights), dims(ragged.values)):
            raise refuse(f"a bag needs a weight for each id, and these weights have the shape {dims(weights)}")
        if weights.dtype.kind == "f" and rows.dtype.kind != "f":
            message = f"a bag of {rows.dtype} would drop the fractions of its weights; cast the table to floats"
            weights = bind("Require", weights, weights == np.floor(weights), message=message)
        rows = rows * np.expand_dims(weights.astype(rows.dtype, copy=False), tuple(range(weights.ndim, rows.ndim)))
    if mode == "mean":
        return bind("SegmentSum", rows, lengths, mean=True)
    if mode == "sum":
        return bind("SegmentSum", rows, lengths)
    counts = np.expand_dims(lengths, tuple(range(1, rows.ndim)))
    return np.where(counts > 0, bind("SegmentMax", rows, lengths), 0)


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
    """1 at each id, along a new axis. An id out of range gives zeros."""
    return np.moveaxis((operand(x)[..., None] == np.arange(num_classes)).astype(dtype), -1, axis)


def relu6(x: Array) -> Array:
    """`min(relu(x), 6)`."""
    return np.where(x >= 6, 6, relu(x))


def leaky_relu(x: Array, negative_slope: float = 0.01) -> Array:
    """`x`, times `negative_slope` below 0."""
    return np.where(x >= 0, x, negative_slope * x)


def elu(x: Array, alpha: float = 1.0) -> Array:
    """`x` above 0, and `alpha * (exp(x) - 1)` below."""
    return np.where(x > 0, x, alpha * np.expm1(np.where(x > 0, 0, x)))


def celu(x: Array, alpha: float = 1.0) -> Array:
    """`x` above 0, and `alpha * (exp(x / alpha) - 1)` below."""
    return alpha * elu(x / alpha)


def selu(x: Array) -> Array:
    """`elu`, scaled to keep a mean of 0 and a variance of 1."""
    return 1.0507009873554805 * elu(x, 1.6732632423543772)


def sigmoid(x: Array) -> Array:
    """`1 / (1 + exp(-x))`, without overflow."""
    return bind("Expit", operand(x) * 1.0)


def softplus(x: Array) -> Array:
    """`log(1 + exp(x))`, without overflow."""
    return np.logaddexp(x, 0)


def log_sigmoid(x: Array) -> Array:
    """`log(sigmoid(x))`, without overflow."""
    return -softplus(-x)


def silu(x: Array) -> Array:
    """`x * sigmoid(x)`."""
    return x * sigmoid(x)


def mish(x: Array) -> Array:
    """`x * tanh(softplus(x))`."""
    return x * np.tanh(softplus(x))


def soft_sign(x: Array) -> Array:
    """`x / (1 + abs(x))`."""
    return x / (1 + np.abs(x))


def hard_sigmoid(x: Array) -> Array:
    """`relu6(x + 3) / 6`."""
    return relu6(x + 3) / 6


def hard_silu(x: Array) -> Array:
    """`x * hard_sigmoid(x)`."""
    return x * hard_sigmoid(x)


def hard_tanh(x: Array) -> Array:
    """`x`, clipped to -1 and 1."""
    return np.where(x > 1, 1, np.where(x < -1, -1, x))


swish, hard_swish, tanh = silu, hard_silu, np.tanh


def glu(x: Array, axis: int = -1) -> Array:
    """The first half along `axis`, times the sigmoid of the second."""
    values, gates = np.split(x, 2, axis)
    return values * sigmoid(gates)


@in_float32
def gelu(x: Array, approximate: bool = True) -> Array:
    """`x` times the normal distribution function at `x`; if `approximate`, by way of `tanh`."""
    if approximate and approximate != "none":  # which is PyTorch's word
        return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return 0.5 * x * (1 + bind("Erf", x / math.sqrt(2)))


def _kept(where: Array) -> Array:
    """Any number but 0 keeps its entry. So a mask that is meant to be added would keep just the wrong ones."""
    where = operand(where)
    if where.dtype.kind == "f":
        message = (
            "a mask is true or 1 where it keeps an entry; add one of 0 and -inf to the scores, or give it as bias="
        )
        where = bind("Require", where, ~(where <= _ADDED_MASK), message=message)
    return where.astype(np.bool_, copy=False)


def _masked(x: Array, where: Array | None) -> Array:
    return operand(x) if where is None else np.where(_kept(where), x, -np.inf)


def _shifted(x: Array, axis: Any, where: Array | None) -> Array:
    x = _masked(x, where)
    peak = stop_gradient(np.max(x, axis, keepdims=True))
    return x - np.where(np.isfinite(peak), peak, 0)


def logsumexp(a: Array, axis: Any = None, *, keepdims: bool = False, where: Array | None = None) -> Array:
    """`log(sum(exp(a)))` over the entries that `where` keeps, without overflow."""
    return reductions.logsumexp(_masked(a, where), axis, keepdims=keepdims)


@in_float32
def softmax(x: Array, axis: Any = -1, where: Array | None = None) -> Array:
    """`exp(x)`, scaled to sum to 1. Entries that `where` leaves out get 0."""
    return _shares(np.exp(_shifted(x, axis, where)), axis, where is not None)


def _shares(weights: Array, axis: Any, is_masked: bool) -> Array:
    total = weights.sum(axis, keepdims=True)
    return weights / (np.where(total == 0, 1, total) if is_masked else total)


@in_float32
def log_softmax(x: Array, axis: Any = -1, where: Array | None = None) -> Array:
    """The logarithm of `softmax`, without underflow."""
    shifted = _shifted(x, axis, where)
    total = exp_beside_one(shifted).sum(axis, keepdims=True)
    return shifted - np.log(total if where is None else np.where(total == 0, 1, total))


@in_float32
def dot_product_attention(
    query: Array,
    key: Array,
    value: Array,
    bias: Array = None,
    mask: Array = None,
    *,
    scale: float | None = None,
    is_causal: bool = False,
) -> Array:
    """On arrays of shape (batch, length, heads, depth). `bias` and `mask` are (batch, heads, queries, keys)."""
    groups = query.shape[-2] // key.shape[-2]
    if groups > 1:  # several query heads share each key head
        key, value = np.repeat(key, groups, -2), np.repeat(value, groups, -2)
    scores = np.einsum("...qhd,...khd->...hqk", query, key) * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        mask = np.tri(*scores.shape[-2:], dtype=np.bool_) & (True if mask is None else _kept(mask))
    weights = exp_beside_one(_shifted(scores if bias is None else scores + bias, -1, mask))
    return np.einsum("...hqk,...khd->...qhd", _shares(weights, -1, mask is not None or bias is not None), value)


@in_float32
def standardize(
    x: Array, axis: Any = -1, mean: Array = None, variance: Array = None, epsilon: float = 1e-5, where: Array = None
) -> Array:
    """Layer normalisation along the last axis, or with `axis=0`, batch normalisation."""
    where = None if where is None else _kept(where)

    def average(y: Array) -> Array:
        if where is None:
            return np.mean(y, axis, keepdims=True)
        kept = where & np.ones_like(y, np.bool_)
        total = np.where(kept, y, 0.0).sum(axis, keepdims=True)
        return total / np.maximum(kept.sum(axis, keepdims=True), 1).astype(total.dtype)

    mean = average(x) if mean is None else mean
    variance = average(np.square(x - mean)) if variance is None else variance
    return (x - mean) / np.sqrt(variance + epsilon)


def _paired(predictions: Array, targets: Array) -> Array:
    """The targets. A column against a vector broadcasts, and pairs every example with every other."""
    given = dims(operand(predictions)), dims(operand(targets))
    shorter, longer = sorted(given, key=len)
    if longer == (*shorter, 1) and shorter[-1:] not in ((), (1,)):
        shapes = f"predictions of shape {given[0]} and targets of shape {given[1]}"
        warnings.warn(f"{shapes} pair each with all; give them one shape, as by [..., 0]", stacklevel=2)
    return targets


def _error(predictions: Array, targets: Array | None) -> Array:
    return predictions if targets is None else predictions - _paired(predictions, targets)


def squared_error(predictions: Array, targets: Array = None) -> Array:
    """`(predictions - targets) ** 2`."""
    return np.square(_error(predictions, targets))


def l2_loss(predictions: Array, targets: Array = None) -> Array:
    """Half of `squared_error`."""
    return 0.5 * squared_error(predictions, targets)


def huber_loss(predictions: Array, targets: Array = None, delta: float = 1.0) -> Array:
    """`l2_loss` for errors up to `delta`, and linear beyond."""
    error = np.abs(_error(predictions, targets))
    return np.where(error <= delta, 0.5 * error**2, delta * (error - 0.5 * delta))


def log_cosh(predictions: Array, targets: Array = None) -> Array:
    """`log(cosh(predictions - targets))`."""
    error = _error(predictions, targets)
    return np.logaddexp(error, -error) - math.log(2)


def hinge_loss(predictor_outputs: Array, targets: Array) -> Array:
    """`max(0, 1 - output * target)`, for targets of -1 and 1."""
    return np.maximum(0, 1 - predictor_outputs * _paired(predictor_outputs, targets))


@in_float32
def cosine_similarity(predictions: Array, targets: Array, *, epsilon: float = 0.0, axis: int = -1) -> Array:
    """The dot product of the unit vectors. A norm counts as at least `epsilon`."""
    a, b = (x / np.maximum(np.linalg.norm(x, axis=axis, keepdims=True), epsilon) for x in (predictions, targets))
    return (a * b).sum(axis)


def cosine_distance(predictions: Array, targets: Array, *, epsilon: float = 0.0, axis: int = -1) -> Array:
    """`1 - cosine_similarity`."""
    return 1 - cosine_similarity(predictions, targets, epsilon=epsilon, axis=axis)


@in_float32
def triplet_margin_loss(
    anchors: Array,
    positives: Array,
    negatives: Array,
    axis: int = -1,
    norm_degree: float = 2,
    margin: float = 1.0,
    eps: float = 1e-6,
) -> Array:
    """By how much each positive fails to be `margin` nearer to its anchor than the negative is."""
    near, far = ((np.abs(anchors - x) ** norm_degree).sum(axis) + eps for x in (positives, negatives))
    return np.maximum(near ** (1 / norm_degree) - far ** (1 / norm_degree) + margin, 0)


def sigmoid_binary_cross_entropy(logits: Array, labels: Array) -> Array:
    """The log loss of each logit, for labels from 0 to 1."""
    return _log_loss(logits, operand(_paired(logits, labels)).astype(operand(logits).dtype))


@in_float32
def _log_loss(logits: Array, labels: Array) -> Array:
    return softplus(logits) - labels * logits


def sigmoid_focal_loss(logits: Array, labels: Array, alpha: float | None = None, gamma: float = 2.0) -> Array:
    """The log loss, times the chance of a miss to the power `gamma`. Positives weigh `alpha`."""
    labels = operand(labels).astype(logits.dtype)
    missed = labels * sigmoid(-logits) + (1 - labels) * sigmoid(logits)
    loss = sigmoid_binary_cross_entropy(logits, labels) * root(missed, gamma)
    return loss if alpha is None else loss * (alpha * labels + (1 - alpha) * (1 - labels))


def smooth_labels(labels: Array, alpha: float, *, axis: int = -1) -> Array:
    """One-hot labels, with a share `alpha` spread evenly over the classes."""
    return (1 - alpha) * labels + alpha / labels.shape[axis]


def softmax_cross_entropy(logits: Array, labels: Array, axis: int = -1, where: Array = None) -> Array:
    """The cross entropy of `softmax(logits)` under the probabilities `labels`."""
    where = None if where is None else _kept(where)
    logs, given = log_softmax(logits, axis, where), operand(labels)
    if given.dtype.kind in "iu" and given.ndim == logs.ndim - 1:  # it may broadcast by chance
        warnings.warn("labels are probabilities; classes need softmax_cross_entropy_with_integer_labels", stacklevel=2)
    ignored = (labels == 0) & np.isinf(logs)
    return -(labels * np.where(ignored if where is None else ignored | ~where, 0, logs)).sum(axis)


@in_float32
def softmax_cross_entropy_with_integer_labels(
    logits: Array, labels: Array, axis: int = -1, where: Array = None
) -> Array:
    """Minus the `log_softmax` of each example's own class. An example whose classes are all left out gives 0."""
    chosen = np.take_along_axis(logits, np.expand_dims(labels, axis), axis).squeeze(axis)
    total = logsumexp(logits, axis, where=where)
    return total - chosen if where is None else np.where(total == -np.inf, 0, total - chosen)


def kl_divergence(log_predictions: Array, targets: Array, axis: int = -1) -> Array:
    """`sum(targets * (log(targets) - log_predictions))`."""
    gap = np.log(np.where(targets == 0, 1, targets)) - np.where(targets == 0, 0, log_predictions)
    return (targets * gap).sum(axis)
