"""Element-wise ops, casts and random values."""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from sparcel.graph.dispatch.table import relu, root
from sparcel.graph.draws import draw
from sparcel.graph.onnx.table import LOWERINGS, number, one_of, op, widened
from sparcel.graph.onnx.tensors import dtype_of
from sparcel.graph.tracer import bind, is_traced
from sparcel.graph.types import Array


def _unary(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    return lambda x: function(x)  # a ufunc has no signature to check a node against


def _binary(function: Callable[[Array, Array], Array]) -> Callable[..., Array]:
    def apply(a: Array, b: Array, *, broadcast: int = 0, axis: int | None = None) -> Array:
        if broadcast and axis is not None:  # before opset 7, `b` was aligned at an axis of `a`
            b = b.reshape(*b.shape, *[1] * (a.ndim - range(a.ndim)[axis] - b.ndim))
        return function(a, b)

    return apply


def _divide(a: Array, b: Array) -> Array:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b  # integers round towards zero


def _power(a: Array, b: Array) -> Array:
    if a.dtype.kind == "f":
        return root(a, b.item()) if b.size == 1 and b.ndim <= a.ndim and not is_traced(b) else a ** b.astype(a.dtype)
    if b.dtype.kind == "f":
        return (a**b).astype(a.dtype)
    return np.where((b < 0) & (np.abs(a) != 1), 0, a ** np.abs(b).astype(a.dtype))


def sigmoid(x: Array) -> Array:
    return bind("Expit", x)


def softplus(x: Array) -> Array:
    return np.logaddexp(x, 0)


_UNARY: dict[str, Any] = {
    **{name: getattr(np, name.lower()) for name in "Abs Ceil Floor Sign Reciprocal IsNaN".split()},  # noqa: SIM905
    **{name: getattr(np, name.lower()) for name in ("Exp", "Expm1", "Log", "Log1p")},
    **{name: getattr(np, name.lower()) for name in ("Sin", "Cos", "Tan", "Sinh", "Cosh", "Tanh")},
    **{f"A{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    "BitwiseNot": np.invert,
    "Erf": lambda x: bind("Erf", x),
    "Identity": lambda x: x,
    "Mish": lambda x: x * np.tanh(softplus(x)),
    "Neg": np.negative,
    "Not": np.logical_not,
    "Relu": relu,
    "Round": np.rint,
    "Sigmoid": sigmoid,
    "Softplus": softplus,
    "Sqrt": root,
    "Softsign": lambda x: x / (1 + np.abs(x)),
}
_BINARY: dict[str, Any] = {
    "Add": np.add,
    "And": np.logical_and,
    "BitwiseAnd": np.bitwise_and,
    "BitwiseOr": np.bitwise_or,
    "BitwiseXor": np.bitwise_xor,
    "Div": _divide,
    "Equal": np.equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Mul": np.multiply,
    "Or": np.logical_or,
    "Pow": _power,
    "Sub": np.subtract,
    "Xor": np.logical_xor,
}
LOWERINGS.update({kind: _unary(function) for kind, function in _UNARY.items()})
LOWERINGS.update({kind: _binary(function) for kind, function in _BINARY.items()})
LOWERINGS.update(
    Sum=lambda *xs: reduce(np.add, xs),
    Max=lambda *xs: reduce(np.maximum, xs),
    Min=lambda *xs: reduce(np.minimum, xs),
    Mean=lambda *xs: reduce(np.add, xs) / len(xs),
    Where=lambda condition, a, b: np.where(condition, a, b),
    Mod=lambda a, b, *, fmod=0: np.fmod(a, b) if fmod else np.remainder(a, b),
    BitShift=lambda a, b, *, direction: one_of(
        "direction", direction, {"LEFT": np.left_shift, "RIGHT": np.right_shift}
    )(a, b),
    IsInf=lambda x, *, detect_negative=1, detect_positive=1: (
        np.isinf(x) & np.where(x < 0, bool(detect_negative), bool(detect_positive))
    ),
    Cast=lambda x, *, to, saturate=1, round_mode="up": x.astype(dtype_of(to), copy=False),
    CastLike=lambda x, like, *, saturate=1, round_mode="up": x.astype(like.dtype, copy=False),
    LeakyRelu=lambda x, *, alpha=0.01: np.where(x < 0, alpha * x, x),
    ThresholdedRelu=lambda x, *, alpha=1.0: np.where(x > alpha, x, 0),
    HardSigmoid=lambda x, *, alpha=0.2, beta=0.5: np.clip(alpha * x + beta, 0, 1),
    HardSwish=lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    Elu=lambda x, *, alpha=1.0: np.where(x > 0, x, alpha * np.expm1(np.where(x > 0, 0, x))),
    Selu=lambda x, *, alpha=1.6732632423543772, gamma=1.0507009873554805: gamma * LOWERINGS["Elu"](x, alpha=alpha),
)


@op("Gelu")
@widened
def gelu(x: Array, *, approximate: str = "none") -> Array:
    if one_of("approximate", approximate, ("none", "tanh")) == "tanh":
        return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return 0.5 * x * (1 + bind("Erf", x / math.sqrt(2)))


@op("PRelu")
def _prelu(x: Array, slope: Array, *, opset: int) -> Array:
    if opset < 7 and slope.ndim == 1 and x.ndim > 1:  # it held one slope for each channel
        slope = slope.reshape(-1, *[1] * (x.ndim - 2))
    return np.where(x < 0, slope * x, x)


@op("Clip")
def _clip(x: Array, min: Array = None, max: Array = None) -> Array:
    x = x if min is None else np.maximum(x, min)
    return x if max is None else np.minimum(x, max)


@op("Dropout")
def _dropout(x: Array, ratio: Array = None, training: Array = None, *, seed: int = 0, is_test: int = 1) -> Any:
    if training is None or not number(training):
        return x, np.broadcast_to(np.True_, x.shape)
    ratio = np.asarray(0.5) if ratio is None else ratio
    kept = draw(x.shape, np.float32) >= ratio
    return np.where(kept, x * (1 / (1 - ratio)).astype(x.dtype), 0), kept


@op("RandomUniform")
def _uniform(*, shape: Any, dtype: Any = 1, low: float = 0.0, high: float = 1.0, seed: float = 0) -> Array:
    return low + (high - low) * draw(shape, dtype_of(dtype))


@op("RandomNormal")
def _normal(*, shape: Any, dtype: Any = 1, mean: float = 0.0, scale: float = 1.0, seed: float = 0) -> Array:
    return mean + scale * draw(shape, dtype_of(dtype), normal=True)


@op("RandomUniformLike")
def _uniform_like(x: Array, *, dtype: int = 0, low: float = 0.0, high: float = 1.0, seed: float = 0) -> Array:
    return low + (high - low) * draw(x.shape, dtype_of(dtype) if dtype else x.dtype)


@op("RandomNormalLike")
def _normal_like(x: Array, *, dtype: int = 0, mean: float = 0.0, scale: float = 1.0, seed: float = 0) -> Array:
    return mean + scale * draw(x.shape, dtype_of(dtype) if dtype else x.dtype, normal=True)


@op("Bernoulli")
def _bernoulli(p: Array, *, dtype: int = 0, seed: float = 0) -> Array:
    return (draw(p.shape, np.float64) < p).astype(dtype_of(dtype) if dtype else p.dtype)
