"""Reductions, running reductions and statistics."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from sparcel.graph.dispatch.joining import part
from sparcel.graph.dispatch.table import axes_of, cast, fixed_size, floating, implements, in_float32, no_half, root
from sparcel.graph.origins import sized_like
from sparcel.graph.tracer import FUNCTIONS, UFUNCS, bind, dims, operand
from sparcel.graph.types import INDEX, Array, size_of
from sparcel.graph.underflow import exp_beside_one

_LARGE_MASK = 1 << 16


def _reduce(op: str, a: Array, axis: Any, keepdims: bool) -> Array:
    axes = axes_of(a, axis)
    result = bind(op, a, axes=axes) if axes else np.copy(a)
    return np.expand_dims(result, axes).copy() if keepdims else result


def _total_dtype(a: Array, dtype: Any) -> Any:
    return dtype or np.zeros(0, a.dtype).sum().dtype


def _widened(a: Array, dtype: Any) -> Array:
    return cast(a, _total_dtype(a, dtype))


def _counts_as_floats(a: Array, axis: Any) -> bool:
    """A large mask's count, such as a rank among all items, is exact in float32, in which its loop can add it."""
    is_large_mask = a.dtype == bool and (size_of(dims(a)) or 0) >= _LARGE_MASK
    return is_large_mask and np.size(a, axes_of(a, axis)) <= 1 << 24


def _total(
    op: str,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    *,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Array:
    a, combine = operand(a), np.add if op == "Sum" else np.multiply
    dtype = _total_dtype(a, dtype)
    a = cast(a, np.float32 if dtype == INDEX and _counts_as_floats(a, axis) else dtype)
    result = _reduce(op, a if where is True else np.where(where, a, cast(combine.identity, a.dtype)), axis, keepdims)
    return cast(result, dtype) if initial is None else combine(cast(result, dtype), cast(initial, dtype))


_sum = implements(np.sum)(partial(_total, "Sum"))
implements(np.prod)(partial(_total, "Prod"))


def _extreme(
    op: str, a: Array, axis: Any = None, *, keepdims: bool = False, initial: Any = None, where: Any = True
) -> Array:
    if initial is None and (where is not True or any(dims(a)[k] == 0 for k in axes_of(a, axis))):
        raise ValueError("an extreme of what may be no values needs `initial`")
    if initial is None:
        best = _reduce(op, a, axis, keepdims)
        for k in (k for k in axes_of(a, axis) if dims(a)[k] is None):
            best = bind("Require", best, a.shape[k] > 0, message="an extreme of no values needs `initial`")
        return best
    initial = cast(initial, a.dtype)
    best = _reduce(op, a if where is True else np.where(where, a, initial), axis, keepdims)
    return (np.maximum if op == "Max" else np.minimum)(best, initial)


def _count(a: Array, axis: Any, keepdims: bool, where: Any) -> Any:
    if where is True:
        count = np.size(a, axes_of(a, axis))
        return count if isinstance(count, int) else cast(count, a.dtype)
    return _sum(np.ones_like(a), axis, keepdims=keepdims, where=where)


@implements(np.mean)
def _mean(a: Array, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, where: Any = True) -> Array:
    a = cast(a, dtype) if dtype else floating(a)
    wide = no_half(a)
    return cast(_sum(wide, axis, keepdims=keepdims, where=where) / _count(wide, axis, keepdims, where), a.dtype)


@implements(np.var)
def _var(
    a: Array, axis: Any = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False, where: Any = True
) -> Array:
    a = cast(a, dtype) if dtype else floating(a)
    wide = cast(a, np.promote_types(a.dtype, np.float32))
    centred = wide - _mean(wide, axis, keepdims=True, where=where)
    squares = _sum(np.square(centred if where is True else np.where(where, centred, 0)), axis, keepdims=keepdims)
    return cast(squares / cast(np.maximum(_count(wide, axis, keepdims, where) - ddof, 0), wide.dtype), a.dtype)


@implements(np.average)
def _average(a: Any, axis: Any = None, weights: Any = None, *, keepdims: bool = False) -> Array:
    a = operand(a)
    if weights is None:
        return _mean(a, axis, keepdims=keepdims)
    weights = operand(weights)
    axes = range(a.ndim) if axis is None or dims(weights) == dims(a) else normalize_axis_tuple(axis, a.ndim)
    if dims(weights) != tuple(dims(a)[k] for k in axes):
        raise ValueError(f"weights of shape {dims(weights)} do not fit the shape {dims(a)} along axis {axis}")
    weights = sized_like(weights, np.moveaxis(a, axes, range(len(axes))), "the weights do not fit the values")
    weights = np.moveaxis(np.expand_dims(weights, tuple(range(weights.ndim, a.ndim))), range(weights.ndim), axes)
    dtype = np.result_type(floating(a).dtype, weights.dtype)
    return _sum(cast(a, dtype) * weights, axis, keepdims=keepdims) / _sum(weights, axis, dtype, keepdims=keepdims)


@implements(np.cumsum)
def _cumsum(a: Array, axis: int | None = None, dtype: Any = None) -> Array:
    a = _widened(a.ravel() if axis is None else a, dtype)
    return bind("CumSum", a, axis=normalize_axis_index(axis or 0, a.ndim))


def _running(ufunc: np.ufunc, a: Array, axis: int | None = 0) -> Array:
    """By doubling, so that the graph grows with the logarithm of the length."""
    a, axis, reach = (
        cast(a.ravel() if axis is None else a, ufunc(*[np.ones(1, a.dtype)] * 2).dtype).copy(),
        axis or 0,
        1,
    )
    while reach < fixed_size(a, axis):
        later = ufunc(part(a, axis, None, -reach), part(a, axis, reach, None))
        a, reach = np.concatenate([part(a, axis, None, reach), later], axis), 2 * reach
    return a


@in_float32
def logsumexp(a: Array, axis: Any = 0, *, keepdims: bool = False) -> Array:
    """Where every term is -inf, the gradient is 0."""
    a = floating(a)
    peak = bind("StopGradient", np.max(a, axis, keepdims=True, initial=-np.inf))
    peak = np.where(np.isfinite(peak), peak, 0)
    total = exp_beside_one(a - peak).sum(axis, keepdims=True)
    result = np.where(total == 0, -np.inf, np.log(np.where(total == 0, 1, total)) + peak)
    return result if keepdims else result.squeeze(axes_of(a, axis))[()]


def _truth(op: str, a: Array, axis: Any = None, *, keepdims: bool = False, where: Any = True) -> Array:
    return _reduce(op, cast(a, bool) if where is True else np.where(where, cast(a, bool), op == "Min"), axis, keepdims)


def _without_nan(function: Callable[..., Array]) -> Callable[..., Array]:
    return lambda a, *args, where=True, **kwargs: function(a, *args, where=(a == a) & where, **kwargs)


def _nan_extreme(op: str, a: Array, axis: Any = None, *, keepdims: bool = False) -> Array:
    if a.dtype.kind != "f":
        return _extreme(op, a, axis, keepdims=keepdims)
    best = _extreme(op, a, axis, keepdims=keepdims, initial=-np.inf if op == "Max" else np.inf, where=a == a)
    return np.where(_truth("Max", a == a, axis, keepdims=keepdims), best, np.nan)


@implements(np.cov)
def _cov(m: Any, y: Any = None, rowvar: bool = True, bias: bool = False, ddof: int | None = None) -> Array:
    given = [cast(x, np.float64) for x in (m, y) if x is not None]
    rows = np.concatenate([x.T if x.ndim == 2 and not rowvar else np.atleast_2d(x) for x in given])
    centred = rows - rows.mean(1, keepdims=True)
    return np.squeeze(centred @ centred.T / (rows.shape[1] - ((not bias) if ddof is None else ddof)))


@implements(np.corrcoef)
def _corrcoef(x: Any, y: Any = None, rowvar: bool = True) -> Array:
    covariance = _cov(x, y, rowvar)
    spread = np.sqrt(np.diagonal(np.atleast_2d(covariance)))
    return (covariance / spread / spread[:, None]).reshape(dims(covariance))


implements(np.max, np.amax)(partial(_extreme, "Max"))
implements(np.min, np.amin)(partial(_extreme, "Min"))
FUNCTIONS.update(
    {
        np.ptp: lambda a, axis=None, *, keepdims=False: a.max(axis, keepdims=keepdims) - a.min(axis, keepdims=keepdims),
        np.any: partial(_truth, "Max"),
        np.all: partial(_truth, "Min"),
        np.std: lambda *args, **kwargs: root(_var(*args, **kwargs)),
        np.nansum: _without_nan(_sum),
        np.nanmean: _without_nan(_mean),
        np.nanvar: _without_nan(_var),
        np.nanstd: _without_nan(np.std),
        np.nanmax: partial(_nan_extreme, "Max"),
        np.nanmin: partial(_nan_extreme, "Min"),
        np.count_nonzero: lambda a, axis=None, *, keepdims=False: _sum(cast(a, bool), axis, INDEX, keepdims=keepdims),
        np.cumprod: lambda a, axis=None, dtype=None: _running(np.multiply, _widened(a, dtype), axis),
    }
)


def _reduce_method(function: Any, a: Any, axis: Any = 0, dtype: Any = None, **options: Any) -> Array:
    """NumPy's own functions come here too, with a plain `a`, if only their `where` is traced."""
    result = FUNCTIONS[function](operand(a) if dtype is None else cast(a, dtype), axis, **options)
    return result if dtype is None else cast(result, dtype)


_REDUCTIONS: dict[str, Callable[..., Array]] = {"add": np.sum, "multiply": np.prod, "maximum": np.max}
for _name, _function in (_REDUCTIONS | {"minimum": np.min, "logical_or": np.any, "logical_and": np.all}).items():
    UFUNCS[f"{_name}.reduce"] = partial(_reduce_method, _function)
UFUNCS["logaddexp.reduce"] = logsumexp
UFUNCS["add.accumulate"] = lambda a, axis=0, dtype=None: _cumsum(a, axis, dtype)
UFUNCS["multiply.accumulate"] = lambda a, axis=0, dtype=None: np.cumprod(a, axis, dtype)
for _ufunc in (np.maximum, np.minimum, np.logaddexp, np.logical_or, np.logical_and):
    UFUNCS[f"{_ufunc.__name__}.accumulate"] = partial(_running, _ufunc)
