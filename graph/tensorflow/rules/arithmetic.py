"""Element-wise ops, and the nodes that TensorFlow writes for their gradients."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from sparcel.graph.dispatch.table import relu
from sparcel.graph.ops.elementwise import unless_masked
from sparcel.graph.tensorflow.rules.sizes import known
from sparcel.graph.tensorflow.rules.table import FLOAT32, INT32, pulled_back, required, rule, rules
from sparcel.graph.tracer import bind
from sparcel.graph.types import Array

_SELU_SCALE, _SELU_ALPHA = 1.0507009873554805, 1.6732632423543772
sigmoid, erf = partial(bind, "Expit"), partial(bind, "Erf")

_UFUNCS = (
    "Abs=absolute Neg=negative Sign=sign Square=square Sqrt=sqrt Reciprocal=reciprocal Inv=reciprocal Exp=exp "
    "Expm1=expm1 Log=log Log1p=log1p Sin=sin Cos=cos Tan=tan Sinh=sinh Cosh=cosh Tanh=tanh Asin=arcsin Acos=arccos "
    "Atan=arctan Atan2=arctan2 Asinh=arcsinh Acosh=arccosh Atanh=arctanh Floor=floor Ceil=ceil Rint=rint "
    "IsNan=isnan IsInf=isinf IsFinite=isfinite Add=add AddV2=add Sub=subtract Mul=multiply Pow=power "
    "Less=less LessEqual=less_equal "
    "Greater=greater GreaterEqual=greater_equal Equal=equal NotEqual=not_equal LogicalAnd=logical_and "
    "LogicalOr=logical_or LogicalNot=logical_not BitwiseAnd=bitwise_and BitwiseOr=bitwise_or BitwiseXor=bitwise_xor "
    "Invert=invert"
)
rules({pair.split("=")[0]: getattr(np, pair.split("=")[1]) for pair in _UFUNCS.split()})


def _divisor(x: Array) -> Array:
    return x if x.dtype.kind == "f" else required(x, x != 0, "an integer is divided by zero")


@rule("Div RealDiv")
def divide(a: Array, b: Array) -> Array:
    """Integers round toward zero."""
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // _divisor(b)


def _shift(shift: np.ufunc) -> Callable[..., Array]:
    return lambda x, by: shift(x, np.minimum(np.maximum(by, 0), 8 * x.dtype.itemsize - 1))


def _elu(x: Array) -> Array:
    return np.where(x > 0, x, np.expm1(np.where(x > 0, 0, x)))


def _unless_zero(guard: Array, function: Callable[[Array], Array], x: Array) -> Array:
    """`x` is replaced too, or the gradient would be NaN where the function is not finite."""
    return np.where(guard == 0, 0, function(np.where(guard == 0, 1, x)))


def _times(a: Array, b: Array) -> Array:
    """It is 0 where `a` is, whatever `b` is."""
    return a * np.where((a == 0) & ~np.isfinite(b), 0, b)


def _times_log(a: Array, log: np.ufunc, b: Array) -> Array:
    return a * log(np.where((a == 0) & ~np.isfinite(log(b)), 1, b))


def _first_unless(loses: Array, a: Array, b: Array) -> Array:
    """In a tie, the first has all the gradient."""
    return np.where(loses | np.isnan(b), b, a)


def _erfc(x: Array) -> Array:
    """From 3 on, 1 - erf loses its digits, and Laplace's continued fraction has them all."""
    wide = x.astype(np.float64)
    far = np.maximum(wide, 3)
    fraction = reduce(lambda rest, k: far + k / 2 / rest, range(32, 0, -1), far)
    return np.where(wide < 3, 1 - erf(wide), np.exp(-far * far) / math.sqrt(math.pi) / fraction).astype(x.dtype)


def _buckets(x: Array, *, boundaries: Sequence[float]) -> Array:
    """TensorFlow compares integers as float32."""
    x = x if x.dtype.kind == "f" else x.astype(FLOAT32)
    return np.searchsorted(np.array(boundaries, FLOAT32), x, "right").astype(INT32)


rules(
    {
        "TruncateDiv": lambda a, b: np.trunc(a / b) if a.dtype.kind == "f" else divide(a, b),
        "FloorDiv": lambda a, b: np.floor(a / b) if a.dtype.kind == "f" else a // _divisor(b),
        "FloorMod": lambda a, b: a % _divisor(b),
        "Mod TruncateMod": lambda a, b: np.fmod(a, _divisor(b)),
        "Round": lambda x: np.rint(x) if x.dtype.kind == "f" else x,
        "Maximum": lambda a, b: _first_unless(a < b, a, b) if a.dtype.kind == "f" else np.maximum(a, b),
        "Minimum": lambda a, b: _first_unless(a > b, a, b) if a.dtype.kind == "f" else np.minimum(a, b),
        "Rsqrt": lambda x: np.reciprocal(np.sqrt(x)),
        "SquaredDifference": lambda a, b: np.square(a - b),
        "DivNoNan": lambda a, b: _unless_zero(b, lambda b: a / b, b),
        "MulNoNan": lambda a, b: _times(b, a),
        "Xdivy": lambda a, b: _unless_zero(a, lambda b: a / b, b),
        "Xlogy": lambda a, b: _times_log(a, np.log, b),
        "Xlog1py": lambda a, b: _times_log(a, np.log1p, b),
        "LeftShift": _shift(np.left_shift),
        "RightShift": _shift(np.right_shift),
        "ApproximateEqual": lambda a, b, *, tolerance=1e-5: np.abs(a - b) < tolerance,
        "ClipByValue": lambda x, low, high: np.maximum(np.minimum(x, high), low),
        "Cast": lambda x, *, DstT: x.astype(DstT),
        "SelectV2": lambda chosen, a, b: np.where(chosen, a, b),
        "Select": lambda chosen, a, b: np.where(np.expand_dims(chosen, tuple(range(chosen.ndim, a.ndim))), a, b),
        "OnesLike": lambda x: np.ones_like(x),
        "StopGradient": lambda x: bind("StopGradient", x),
        "CheckNumerics CheckNumericsV2": lambda x, *, message="": required(x, np.isfinite(x), f"{message}: not finite"),
        "Bucketize": _buckets,
        "Erf": lambda x: erf(x),
        "Erfc": _erfc,
        "Sigmoid": lambda x: sigmoid(x),
        "Relu": relu,
        "Relu6": lambda x: np.where(x >= 6, 6, relu(x)),
        "LeakyRelu": lambda x, *, alpha=0.2: np.where(x > 0, x, x * alpha),
        "Elu": _elu,
        "Selu": lambda x: _SELU_SCALE * np.where(x >= 0, x, _SELU_ALPHA * _elu(x)),
        "Softplus": lambda x: np.logaddexp(x, 0),
        "Softsign": lambda x: x / (1 + np.abs(x)),
        "SigmoidGrad": lambda y, g: g * y * (1 - y),
        "TanhGrad": lambda y, g: g * (1 - y * y),
        "SqrtGrad": lambda y, g: 0.5 * g / unless_masked(g, y, y),
        "RsqrtGrad": lambda y, g: reduce(_times, [y] * 3, -0.5 * g),
        "ReciprocalGrad InvGrad": lambda y, g: reduce(_times, [y] * 2, -g),
        "ReluGrad": lambda g, x: np.where(x > 0, g, 0),
        "Relu6Grad": lambda g, x: np.where((x > 0) & (x < 6), g, 0),
        "LeakyReluGrad": lambda g, x, *, alpha=0.2: np.where(x > 0, g, g * alpha),
        "EluGrad": lambda g, y: np.where(y < 0, g * (y + 1), g),
        "SeluGrad": lambda g, y: g * np.where(y < 0, y + _SELU_SCALE * _SELU_ALPHA, _SELU_SCALE),
        "SoftplusGrad": lambda g, x: g * sigmoid(x),
        "SoftsignGrad": lambda g, x: g / np.square(1 + np.abs(x)),
    }
)


@rule("Bitcast")
def _bitcast(x: Array, *, type: np.dtype) -> Array:
    x = np.array(known(x), order="C")
    if x.itemsize == type.itemsize:
        return x.view(type)
    return x[..., None].view(type) if x.itemsize > type.itemsize else x.view(type).squeeze(-1)


def _special(name: str, *xs: Array) -> Array:
    try:
        from scipy import special
    except ImportError:
        raise ValueError("it needs SciPy, which is not installed") from None
    return np.asarray(getattr(special, name)(*(known(x).astype(np.float64) for x in xs))).astype(xs[0].dtype)


# No primitive computes these, so they are computed while lowering.
_SPECIAL = (
    "Lgamma=gammaln Digamma=digamma Polygamma=polygamma Zeta=zeta Igamma=gammainc Igammac=gammaincc Betainc=betainc "
    "Erfinv=erfinv Ndtri=ndtri BesselI0e=i0e BesselI1e=i1e"
)
rules({pair.split("=")[0]: partial(_special, pair.split("=")[1]) for pair in _SPECIAL.split()})


@rule("FakeQuantWithMinMaxVars FakeQuantWithMinMaxVarsPerChannel")
def _fake_quantized(x: Array, low: Array, high: Array, *, num_bits: int = 8, narrow_range: bool = False) -> Array:
    first, last = float(narrow_range), 2.0**num_bits - 1
    scale = (high - low) / (last - first)
    zero = np.floor(np.clip(first - low / scale, first, last) + 0.5)
    start, stop = (first - zero) * scale, (last - zero) * scale
    steps = np.floor((np.minimum(np.maximum(x, start), stop) - start) * (1 / scale) + 0.5)
    rounded = np.where((low == 0) & (high == 0), 0, steps * scale + start)
    passed = np.where(x < start, low, np.where(x > stop, high, x))  # the gradient goes straight through to these
    return bind("StopGradient", rounded) + (passed - bind("StopGradient", passed))


@rule("FakeQuantWithMinMaxArgs")
def _fake_quantized_by_attrs(
    x: Array, *, min: Any = -6, max: Any = 6, num_bits: int = 8, narrow_range: bool = False
) -> Array:
    return _fake_quantized(x, np.float32(min), np.float32(max), num_bits=num_bits, narrow_range=narrow_range)


@rule("FakeQuantWithMinMaxArgsGradient", attrs="min max num_bits narrow_range")
def _fake_quantized_gradient(g: Array, x: Array, **attrs: Any) -> Array:
    return pulled_back(partial(_fake_quantized_by_attrs, **attrs), x, g)
