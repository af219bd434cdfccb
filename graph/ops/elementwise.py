"""Ops that work on each element of their broadcast operands."""

import math
from collections.abc import Callable
from functools import lru_cache, partial, reduce
from typing import Any

import numpy as np

from sparcel.graph.origins import extents
from sparcel.graph.registry import Axes, define, each
from sparcel.graph.tracer import bind, dims
from sparcel.graph.types import INDEX, Array, Shape, Type, Typed, broadcast_shapes, type_of

GradientRule = Callable[..., Array] | None
UFUNC_OPS: dict[str, tuple[str, np.ufunc]] = {}  # a ufunc's name -> its op, and a ufunc with its promotion


def broadcast_axes(*xs: Typed, **_: Any) -> Axes:
    shape = broadcast_shapes(*(x.shape for x in xs))
    labels = [[k if x.shape[k] in (shape[k], None) else None for k in range(-len(x.shape), 0)] for x in xs]
    return Axes(labels, [range(-len(shape), 0)])


def unbroadcast(g: Array, y: Array, x: Array) -> Array:
    """Sum a cotangent of `y` over the axes along which `x` was broadcast."""
    if len(dims(g)) < x.ndim or broadcast_shapes(dims(g), dims(x)) != dims(g):
        g = bind("Broadcast", g, x)
    extra = g.ndim - x.ndim
    g = g.sum(tuple(range(extra))) if extra else g
    stretched = tuple(k for k, n in enumerate(dims(x)) if n == 1 and dims(g)[k] != 1)
    g = g.sum(stretched, keepdims=True) if stretched else g
    for k in range(-x.ndim, 0):
        if dims(x)[k] is None and extents(x)[k] != extents(y)[k]:
            g = np.moveaxis(_summed_if_one(np.moveaxis(g, k, 0), np.moveaxis(x, k, 0)), 0, k)
    return g


def _summed_if_one(rows: Array, like: Array) -> Array:
    """`rows`, or their sum if `like` turns out to have a single row."""
    others = tuple(range(1, rows.ndim))
    if None in dims(rows)[1:] + dims(like)[1:]:  # they may not have been summed yet
        like = bind("Broadcast", like.sum(others, keepdims=True), rows.sum(0))
    is_fixed = dims(rows)[0] is not None
    positions = np.arange(len(rows)) if is_fixed else np.cumsum(full_like(rows.sum(others), 1, INDEX)) - 1
    return bind("Scatter", like, np.minimum(positions, like.shape[0] - 1), rows)


def elementwise(name: str, kernel: Callable[..., Any], *rules: GradientRule, **traits: Any) -> None:
    """Declare an op from its kernel and, for each input, the cotangent `(g, y, *xs)` before unbroadcasting."""

    @lru_cache(maxsize=1024)  # each pass infers every node again
    def result_type(*xs: tuple[Shape, np.dtype], **attrs: Any) -> Type:
        if len(xs) != len(rules):
            raise ValueError(f"it takes {len(rules)} inputs, not {len(xs)}")
        shapes, dtypes = zip(*xs, strict=True)
        return Type(broadcast_shapes(*shapes), kernel(*(np.empty(0, dtype) for dtype in dtypes), **attrs).dtype)

    def infer(*xs: Typed, **attrs: Any) -> Type:
        return result_type(*[(x.shape, x.dtype) for x in xs], **attrs)

    def fitted(k: int, rule: GradientRule) -> GradientRule:
        return rule and (lambda g, y, *xs, **attrs: unbroadcast(rule(g, y, *xs, **attrs), y, xs[k]))

    gradient = each(*(fitted(k, rule) for k, rule in enumerate(rules)))
    define(name, infer, kernel, gradient=gradient, axes=broadcast_axes, **traits)


def ufunc(name: str, function: np.ufunc, *rules: GradientRule, **traits: Any) -> None:
    """A NumPy ufunc as an op. Without rules, its gradient is zero."""
    UFUNC_OPS[function.__name__] = (name, function)
    elementwise(name, function, *(rules or [None] * function.nin), **traits)


def transcendental(name: str, function: np.ufunc, *rules: GradientRule) -> None:
    ufunc(name, function, *rules, exact=False)


def _same(g: Array, *_: Array, **attrs: Any) -> Array:
    return g


def _share(g: Array, wins: Array, ties: Array) -> Array:
    """A tie gives half to each side, as central differences do."""
    return np.where(wins, g, np.where(ties, g * 0.5, 0))


def unless_masked(g: Array, x: Array, y: Array) -> Array:
    """`y`, or 1 where no gradient comes to an `x` of 0. Nothing times an infinite slope would be NaN."""
    return np.where((g == 0) & (x == 0), 1, y)


def expit(x: Array) -> Array:
    small = np.exp(-np.abs(x))
    return np.where(x >= 0, 1, small) / (1 + small)


def _special(name: str, x: np.ndarray) -> np.ndarray:
    """By SciPy where it is installed, and else slowly by `math`."""
    try:
        from scipy import special
    except ImportError:
        return np.asarray(np.frompyfunc(getattr(math, name), 1, 1)(x), x.dtype)
    return np.asarray(getattr(special, name)(x), x.dtype)


def _log_gamma(x: np.ndarray, *, order: int) -> np.ndarray:
    """Its derivative of this order. Only SciPy's own functions are traced to this op."""
    from scipy import special

    return np.asarray(special.polygamma(order - 1, x) if order else special.gammaln(x), x.dtype)


def _bell(x: Array) -> Array:
    return (2 / math.sqrt(math.pi)) * np.exp(-x * x)


def _lead(a: Array, b: Array) -> Array:
    """The share of exp(a) in exp(a) + exp(b). Two equal infinities share evenly."""
    gap = a - b
    return bind("Expit", np.where(gap != gap, 0, gap))


def _power_by_base(g: Array, y: Array, a: Array, b: Array) -> Array:
    return g * b * a ** np.where(b == 0, 1, b - 1)


ufunc("Add", np.add, _same, _same, linear=True)
ufunc("Sub", np.subtract, _same, lambda g, *_: -g, linear=True)
ufunc("Neg", np.negative, lambda g, *_: -g, linear=True)
ufunc("Mul", np.multiply, lambda g, y, a, b: g * b, lambda g, y, a, b: g * a)
ufunc("Div", np.divide, lambda g, y, a, b: g / b, lambda g, y, a, b: -g * y / b)
ufunc("Square", np.square, lambda g, y, x: g * (2 * x))
ufunc("Sqrt", np.sqrt, lambda g, y, x: g / (2 * unless_masked(g, x, y)))
ufunc("Reciprocal", np.reciprocal, lambda g, y, x: -g * (z := unless_masked(g, x, y)) * z)
ufunc("Abs", np.absolute, lambda g, y, x: g * np.sign(x))
ufunc("Sign", np.sign)
ufunc("Remainder", np.remainder, _same, lambda g, y, a, b: -g * (a // b))
ufunc("Fmod", np.fmod, _same, lambda g, y, a, b: -g * np.trunc(a / b))
ufunc("Copysign", np.copysign, lambda g, y, a, b: g * np.sign(a) * np.sign(y), None)
ufunc("Maximum", np.maximum, lambda g, y, a, b: _share(g, a > b, a == b), lambda g, y, a, b: _share(g, b > a, a == b))
ufunc("Minimum", np.minimum, lambda g, y, a, b: _share(g, a < b, a == b), lambda g, y, a, b: _share(g, b < a, a == b))
ufunc("Equal", np.equal)
ufunc("NotEqual", np.not_equal)
ufunc("Less", np.less)
ufunc("LessEqual", np.less_equal)
ufunc("Greater", np.greater)
ufunc("GreaterEqual", np.greater_equal)
for _stepwise in (
    *(np.floor, np.ceil, np.trunc, np.rint, np.floor_divide, np.isnan, np.isinf, np.isfinite, np.signbit),
    *(np.logical_and, np.logical_or, np.logical_xor, np.logical_not),
    *(np.bitwise_and, np.bitwise_or, np.bitwise_xor, np.invert, np.left_shift, np.right_shift),
    *(np.gcd, np.lcm),
):
    ufunc(_stepwise.__name__.title().replace("_", ""), _stepwise)

transcendental("Pow", np.power, _power_by_base, lambda g, y, a, b: g * y * np.log(np.where(a == 0, 1, a)))
transcendental("Exp", np.exp, lambda g, y, x: g * y)
transcendental("Exp2", np.exp2, lambda g, y, x: g * y * math.log(2))
transcendental("Expm1", np.expm1, lambda g, y, x: g * (y + 1))
transcendental("Log", np.log, lambda g, y, x: g / x)
transcendental("Log2", np.log2, lambda g, y, x: g / (x * math.log(2)))
transcendental("Log10", np.log10, lambda g, y, x: g / (x * math.log(10)))
transcendental("Log1p", np.log1p, lambda g, y, x: g / (1 + x))
transcendental("Cbrt", np.cbrt, lambda g, y, x: g / (3 * y * y))
transcendental("Sin", np.sin, lambda g, y, x: g * np.cos(x))
transcendental("Cos", np.cos, lambda g, y, x: -g * np.sin(x))
transcendental("Tan", np.tan, lambda g, y, x: g * (1 + y * y))
transcendental("Sinh", np.sinh, lambda g, y, x: g * np.cosh(x))
transcendental("Cosh", np.cosh, lambda g, y, x: g * np.sinh(x))
transcendental("Tanh", np.tanh, lambda g, y, x: g * (1 - y * y))
transcendental("Arcsin", np.arcsin, lambda g, y, x: g / np.sqrt(1 - x * x))
transcendental("Arccos", np.arccos, lambda g, y, x: -g / np.sqrt(1 - x * x))
transcendental("Arctan", np.arctan, lambda g, y, x: g / (1 + x * x))
transcendental("Arcsinh", np.arcsinh, lambda g, y, x: g / np.sqrt(x * x + 1))
transcendental("Arccosh", np.arccosh, lambda g, y, x: g / np.sqrt(x * x - 1))
transcendental("Arctanh", np.arctanh, lambda g, y, x: g / (1 - x * x))
transcendental("Hypot", np.hypot, lambda g, y, a, b: g * a / (y + (y == 0)), lambda g, y, a, b: g * b / (y + (y == 0)))
transcendental(
    "Arctan2",
    np.arctan2,
    lambda g, y, a, b: g * b / (a * a + b * b),
    lambda g, y, a, b: -g * a / (a * a + b * b),
)
transcendental(
    "LogAddExp",
    np.logaddexp,
    lambda g, y, a, b: g * _lead(a, b),
    lambda g, y, a, b: g * _lead(b, a),
)
elementwise("Expit", expit, lambda g, y, x: g * y * (1 - y), exact=False)
elementwise("Erf", partial(_special, "erf"), lambda g, y, x: g * _bell(x), exact=False)
elementwise("Erfc", partial(_special, "erfc"), lambda g, y, x: -g * _bell(x), exact=False)
elementwise("LogGamma", _log_gamma, lambda g, y, x, order: g * bind("LogGamma", x, order=order + 1), exact=False)

elementwise(
    "Where",
    np.where,
    None,
    lambda g, y, chosen, a, b: np.where(chosen, g, 0),
    lambda g, y, chosen, a, b: np.where(chosen, 0, g),
)
elementwise("Cast", lambda x, *, dtype: x.astype(dtype), _same)
elementwise("StopGradient", lambda x: x, None, view=True, linear=True)


def _broadcast(x: np.ndarray, like: np.ndarray) -> np.ndarray:
    if x.shape == like.shape:
        return x
    if x.ndim:
        return np.broadcast_to(x, np.broadcast(x, like).shape)
    return np.ndarray(like.shape, x.dtype, x.tobytes(), strides=(0,) * like.ndim)  # in a tenth of the time


elementwise("Broadcast", _broadcast, _same, None, view=True, shape_only=(1,))
define(
    "Identity",
    type_of,
    lambda x: x,
    gradient=each(_same),
    axes=broadcast_axes,
    linear=True,
    view=True,
    takes_sparse=True,
)


def _combine_type(first: Typed, *others: Typed, reducer: str) -> Type:
    if reducer not in _REDUCERS or any(x.dtype != first.dtype for x in others):
        raise ValueError(f"it needs inputs of one dtype, and a reducer among {', '.join(_REDUCERS)}")
    return Type(broadcast_shapes(first.shape, *(x.shape for x in others)), first.dtype)


# Partial results in a fixed order, so that every device that combines them gets the same bits.
_REDUCERS = {"Add": np.add, "Mul": np.multiply, "Maximum": np.maximum, "Minimum": np.minimum}
define("Combine", _combine_type, lambda *xs, reducer: reduce(_REDUCERS[reducer], xs))


def full_like(x: Array, value: Any, dtype: Any = None) -> Array:
    """Takes only its shape from `x`, and so is split wherever `x` is."""
    return bind("Broadcast", np.asarray(value, dtype or x.dtype), x)
