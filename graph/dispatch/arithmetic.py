"""Ufuncs and other element-wise functions."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from sparcel.graph.dispatch.table import PYTHON_NUMBERS, cast, common_dtype, floating, implements, promoted, view
from sparcel.graph.ops.elementwise import UFUNC_OPS, full_like
from sparcel.graph.ops.reduction import limits
from sparcel.graph.tracer import FUNCTIONS, UFUNCS, asarray, bind, operand
from sparcel.graph.types import FULL_FLOATS, Array, is_supported


def _apply(op: str, ufunc: np.ufunc, *args: Any, dtype: Any = None) -> Array:
    given = [type(x) if type(x) in (int, float) else operand(x).dtype for x in args]
    signature = (*[None] * ufunc.nin, None if dtype is None else np.dtype(dtype))
    *loop, result = ufunc.resolve_dtypes((*given, None), signature=signature)
    if result.kind == "b" and int in given and loop[0].kind in "iu":  # NumPy compares with any Python int
        low, high = limits(loop[0])
        if any(type(x) is int and not low <= x <= high for x in args):
            return ufunc(*((np.inf if x > 0 else -np.inf) if type(x) is int else x for x in args))
    return bind(op, *map(cast, args, loop))


for _name, (_op, _ufunc) in UFUNC_OPS.items():
    UFUNCS[_name] = partial(_apply, _op, _ufunc)


_POWERS: dict[float, Callable[[Array], Array]] = {
    0.5: np.sqrt,
    2: np.square,
    3: lambda x: np.square(x) * x,
}
# float16 would round too coarsely at each step of these. Adding 0 takes the sign off -0.
_WIDE_POWERS: dict[float, Callable[[Array], Array]] = {
    **_POWERS,
    4: lambda x: np.square(np.square(x)),
    1.5: lambda x: np.sqrt(x) * x,
    -0.5: lambda x: np.reciprocal(np.sqrt(x + 0)),
    -1: np.reciprocal,
    -1.5: lambda x: (x**-0.5) ** 3,
    -2: lambda x: np.square(np.reciprocal(x)),
}


def _power(x: Any, exponent: Any, dtype: Any = None) -> Array:
    """The common exponents as ops that are ten times faster, and the same on every CPU."""
    is_number = isinstance(exponent, (*PYTHON_NUMBERS, np.generic, np.ndarray)) and not np.ndim(exponent)
    if is_number and dtype is None and x.dtype.kind == "f" and np.result_type(x.dtype, exponent) == x.dtype:
        powers = _WIDE_POWERS if x.dtype in FULL_FLOATS else _POWERS
        if power := powers.get(np.asarray(exponent).item()):
            return power(x)
    return _apply("Pow", np.power, x, exponent, dtype=dtype)


def _on_floats(function: Callable[..., Array]) -> Callable[..., Array]:
    def converted(*args: Any) -> Array:
        dtype = common_dtype(*args)
        return function(*(cast(x, dtype if dtype.kind == "f" else np.float64) for x in args))

    return converted


def _xlogy(x: Array, y: Array) -> Array:
    return x * np.log(np.where((x == 0) & (y <= 0), 1, y))


_log_gamma = partial(bind, "LogGamma", order=0)

UFUNCS.update(
    power=_power,
    float_power=lambda a, b: cast(a, np.float64) ** cast(b, np.float64),
    positive=np.copy,
    conjugate=np.copy,
    divmod=lambda a, b: (a // b, a % b),
    fmax=lambda a, b: np.where(np.isnan(a), b, np.where(np.isnan(b), a, np.maximum(a, b))),
    fmin=lambda a, b: np.where(np.isnan(a), b, np.where(np.isnan(b), a, np.minimum(a, b))),
    fabs=_on_floats(np.abs),
    heaviside=_on_floats(lambda x, middle: np.where(x == 0, middle, np.maximum(np.sign(x), 0))),
    logaddexp2=_on_floats(lambda a, b: np.logaddexp(a * math.log(2), b * math.log(2)) / math.log(2)),
    deg2rad=_on_floats(lambda x: x * (math.pi / 180)),
    radians=_on_floats(lambda x: x * (math.pi / 180)),
    rad2deg=_on_floats(lambda x: x * (180 / math.pi)),
    degrees=_on_floats(lambda x: x * (180 / math.pi)),
    # scipy.special's, which are ufuncs too
    expit=_on_floats(partial(bind, "Expit")),
    log_expit=_on_floats(lambda x: -np.logaddexp(0, -x)),
    logit=_on_floats(lambda p: np.log(p / (1 - p))),
    erf=_on_floats(partial(bind, "Erf")),
    erfc=_on_floats(partial(bind, "Erfc")),
    ndtr=_on_floats(lambda x: bind("Erfc", x / -math.sqrt(2)) / 2),
    gammaln=_on_floats(_log_gamma),
    psi=_on_floats(partial(bind, "LogGamma", order=1)),
    betaln=_on_floats(lambda a, b: _log_gamma(a) + _log_gamma(b) - _log_gamma(a + b)),
    xlogy=_on_floats(_xlogy),
    xlog1py=_on_floats(lambda x, y: x * np.log1p(np.where((x == 0) & (y <= -1), 0, y))),
    entr=_on_floats(lambda x: np.where(x < 0, -np.inf, -_xlogy(x, x))),
    rel_entr=_on_floats(lambda x, y: np.where((x < 0) | (y < 0), np.inf, _xlogy(x, x) - _xlogy(x, y))),
)


@implements(np.astype)
def astype(x: Array, dtype: Any, *, copy: bool = True) -> Array:
    dtype = np.dtype(dtype)
    if not is_supported(dtype):
        raise ValueError(f"the dtype {dtype} cannot be traced")
    if dtype == x.dtype:
        return np.copy(x) if copy else x
    return bind("Cast", x, dtype=dtype)


@implements(np.copy)
def _copy(a: Array, order: str = "K") -> Array:
    return a.__copy__()


@implements(np.where)
def _where(condition: Any, *choices: Any) -> Array:
    if not choices:
        return np.nonzero(condition)
    return bind("Where", cast(condition, np.bool_), *promoted(*choices))


@implements(np.select)
def _select(condlist: Any, choicelist: Any, default: Any = 0) -> Array:
    *choices, default = promoted(*choicelist, default)
    pairs = reversed(list(zip(condlist, choices, strict=True)))
    return reduce(lambda rest, pair: np.where(pair[0], pair[1], rest), pairs, default)


@implements(np.clip)
def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Array:
    low, high = (min if a_min is None else a_min), (max if a_max is None else a_max)
    a = operand(a)
    if a.dtype.kind in "iu":  # a Python int beyond the dtype's range is no bound
        low = None if type(low) is int and low <= np.iinfo(a.dtype).min else low
        high = None if type(high) is int and high >= np.iinfo(a.dtype).max else high
    a = np.copy(a) if low is None else np.maximum(a, low)
    return a if high is None else np.minimum(a, high)


@implements(np.round, np.around)
def _round(a: Array, decimals: int = 0) -> Array:
    if a.dtype.kind != "f" and decimals >= 0:
        return np.copy(a)
    scale = 10.0 ** abs(decimals)
    return cast(np.rint(a * scale) / scale if decimals >= 0 else np.rint(a / scale) * scale, a.dtype)


@implements(np.nan_to_num)
def _nan_to_num(x: Array, *, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Array:
    if x.dtype.kind != "f":
        return np.copy(x)
    largest = np.finfo(x.dtype).max
    high, low = (largest if posinf is None else posinf), (-largest if neginf is None else neginf)
    return np.select([np.isnan(x), x == np.inf, x == -np.inf], [cast(v, x.dtype) for v in (nan, high, low)], x)


@implements(np.isclose)
def _isclose(a: Any, b: Any, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Array:
    a, b, _ = promoted(a, b, 1.0)
    close = (np.abs(a - b) <= atol + rtol * np.abs(b)) & np.isfinite(b) | (a == b)
    return close | np.isnan(a) & np.isnan(b) if equal_nan else close


@implements(np.sinc)
def _sinc(x: Array) -> Array:
    angle = math.pi * np.where(x == 0, 1, floating(x))
    return np.where(x == 0, 1 - (math.pi * x) ** 2 / 6, np.sin(angle) / angle)


@implements(np.full_like)
def _full_like(a: Array, fill_value: Any, dtype: Any = None, *, shape: Any = None) -> Array:
    fill = cast(fill_value, dtype or a.dtype)
    return bind("Broadcast", fill, a) if shape is None else np.broadcast_to(asarray(fill), shape).copy()


@implements(np.zeros_like, np.empty_like)
def _zeros_like(a: Array, dtype: Any = None, *, shape: Any = None) -> Array:
    return full_like(a, 0, dtype) if shape is None else asarray(np.zeros(shape, dtype or a.dtype))


@implements(np.ones_like)
def _ones_like(a: Array, dtype: Any = None, *, shape: Any = None) -> Array:
    return _full_like(a, 1, dtype, shape=shape)


FUNCTIONS.update(
    {
        np.result_type: common_dtype,
        np.iscomplexobj: lambda x: False,
        np.real: lambda val: view(_copy(val), val),
        np.allclose: lambda *args, **kwargs: _isclose(*args, **kwargs).all(),
        np.array_equal: lambda a1, a2: np.shape(a1) == np.shape(a2) and np.equal(a1, a2).all(),
        np.isneginf: lambda x: x == -np.inf,
        np.isposinf: lambda x: x == np.inf,
    }
)
