"""Reductions, statistics, sorting and norms."""

import math
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from sparcel.graph.dispatch.joining import part
from sparcel.graph.dispatch.table import axes_of, cast, fixed_size, floating, implements
from sparcel.graph.tracer import FUNCTIONS, UFUNCS, bind, dims, operand
from sparcel.graph.types import INDEX, Array


def _reduce(op: str, a: Array, axis: Any, keepdims: bool) -> Array:
    axes = axes_of(a, axis)
    result = bind(op, a, axes=axes) if axes else np.copy(a)
    return np.expand_dims(result, axes).copy() if keepdims else result


def _widened(a: Array, dtype: Any) -> Array:
    return cast(a, dtype or np.zeros(0, a.dtype).sum().dtype)


@implements(np.sum)
def _sum(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, where: Any = True) -> Array:
    a = _widened(operand(a), dtype)
    return _reduce("Sum", a if where is True else np.where(where, a, 0), axis, keepdims)


@implements(np.prod)
def _prod(a: Array, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Array:
    return _reduce("Prod", _widened(a, dtype), axis, keepdims)


def _extreme(
    op: str, a: Array, axis: Any = None, *, keepdims: bool = False, initial: Any = None, where: Any = True
) -> Array:
    if initial is None and (where is not True or any(dims(a)[k] == 0 for k in axes_of(a, axis))):
        raise ValueError("an extreme of what may be no values needs `initial`")
    if initial is None:
        return _reduce(op, a, axis, keepdims)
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
    wide = cast(a, np.float32) if a.dtype == np.float16 else a
    return cast(_sum(wide, axis, keepdims=keepdims, where=where) / _count(wide, axis, keepdims, where), a.dtype)


@implements(np.var)
def _var(
    a: Array, axis: Any = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False, where: Any = True
) -> Array:
    a = cast(a, dtype) if dtype else floating(a)
    squares = _sum(np.square(a - _mean(a, axis, keepdims=True, where=where)), axis, keepdims=keepdims, where=where)
    return squares / cast(np.maximum(_count(a, axis, keepdims, where) - ddof, 0), a.dtype)


@implements(np.average)
def _average(a: Any, axis: Any = None, weights: Any = None, *, keepdims: bool = False) -> Array:
    a = operand(a)
    if weights is None:
        return _mean(a, axis, keepdims=keepdims)
    weights = operand(weights)
    if dims(weights) != dims(a):
        if axis is None or dims(weights) != tuple(dims(a)[k] for k in normalize_axis_tuple(axis, a.ndim)):
            raise ValueError(f"weights of shape {dims(weights)} do not fit the shape {dims(a)} along axis {axis}")
        weights = np.moveaxis(np.expand_dims(weights, tuple(range(weights.ndim, a.ndim))), range(weights.ndim), axis)
    dtype = np.result_type(floating(a).dtype, weights.dtype)
    return _sum(cast(a, dtype) * weights, axis, keepdims=keepdims) / _sum(weights, axis, dtype, keepdims=keepdims)


@implements(np.cumsum)
def _cumsum(a: Array, axis: int | None = None, dtype: Any = None) -> Array:
    a = _widened(a.ravel() if axis is None else a, dtype)
    return bind("CumSum", a, axis=normalize_axis_index(axis or 0, a.ndim))


def _running(ufunc: np.ufunc, a: Array, axis: int | None = 0) -> Array:
    """By doubling, so that the graph grows with the logarithm of the length."""
    a, axis, reach = (a.ravel() if axis is None else a).copy(), axis or 0, 1
    while reach < fixed_size(a, axis):
        later = ufunc(part(a, axis, None, -reach), part(a, axis, reach, None))
        a, reach = np.concatenate([part(a, axis, None, reach), later], axis), 2 * reach
    return a


@implements(np.argmax)
def _argmax(a: Array, axis: int | None = None, *, keepdims: bool = False) -> Array:
    best = bind("TopK", a.ravel() if axis is None else np.moveaxis(a, axis, -1), k=1).squeeze(-1)
    return np.expand_dims(best, axes_of(a, axis)) if keepdims else best


@implements(np.argmin)
def _argmin(a: Array, axis: int | None = None, *, keepdims: bool = False) -> Array:
    return _argmax(-a if a.dtype.kind == "f" else ~a, axis, keepdims=keepdims)


@implements(np.argsort)
def _argsort(a: Array, axis: int | None = -1, kind: Any = None, *, stable: Any = None) -> Array:
    if axis is None:
        return bind("ArgSort", a.ravel())
    return np.moveaxis(bind("ArgSort", np.moveaxis(a, axis, -1)), -1, axis)


@implements(np.sort)
def _sort(a: Array, axis: int | None = -1, kind: Any = None, *, stable: Any = None) -> Array:
    return np.take_along_axis(a, _argsort(a, axis), axis)


@implements(np.median)
def _median(a: Array, axis: int | None = None, *, keepdims: bool = False) -> Array:
    ordered = _sort(floating(a), axis)
    size, last = fixed_size(ordered, axis or 0), np.take(ordered, -1, axis or 0)
    middle = np.where(np.isnan(last), last, part(ordered, axis or 0, (size - 1) // 2, size // 2 + 1).mean(axis or 0))
    return np.expand_dims(middle, axes_of(a, axis)) if keepdims else middle


@implements(np.searchsorted)
def _searchsorted(a: Any, v: Any, side: str = "left") -> Array:
    v = operand(v)[..., None]
    return (~(v <= operand(a)) if side == "left" else ~(v < operand(a))).sum(-1)


@implements(np.linalg.norm)
def _norm(x: Array, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Array:
    x = floating(x)
    if ord in (None, "fro") or (ord == 2 and len(axes_of(x, axis)) == 1):
        squares = _sum(x * x, axis, keepdims=keepdims)
        return np.where(squares == 0, 0, np.sqrt(np.where(squares == 0, 1, squares)))  # at 0, the gradient is 0
    if len(axes_of(x, axis)) == 2 and ord in (1, -1, math.inf, -math.inf):
        rows, columns = (0, 1) if axis is None else axis
        sums = _sum(np.abs(x), rows if abs(ord) == 1 else columns, keepdims=True)
        return _reduce("Max" if ord > 0 else "Min", sums, axis, keepdims)
    if len(axes_of(x, axis)) != 1:
        raise ValueError(f"the matrix norm {ord!r} is not supported")
    if abs(ord) == math.inf:
        return _reduce("Max" if ord > 0 else "Min", np.abs(x), axis, keepdims)
    if ord in (0, 1):
        return _sum(np.abs(x) if ord else x != 0, axis, x.dtype, keepdims=keepdims)
    return _sum(np.abs(x) ** ord, axis, keepdims=keepdims) ** (1 / ord)


def _logsumexp(a: Array, axis: Any = 0, *, keepdims: bool = False) -> Array:
    peak = bind("StopGradient", np.max(a, axis, keepdims=True))
    peak = np.where(np.isfinite(peak), peak, 0)
    result = np.log(np.exp(a - peak).sum(axis, keepdims=True)) + peak
    return result if keepdims else result.squeeze(axes_of(a, axis))


implements(np.max, np.amax)(partial(_extreme, "Max"))
implements(np.min, np.amin)(partial(_extreme, "Min"))
FUNCTIONS.update(
    {
        np.ptp: lambda a, axis=None, *, keepdims=False: a.max(axis, keepdims=keepdims) - a.min(axis, keepdims=keepdims),
        np.any: lambda a, axis=None, *, keepdims=False: _reduce("Max", cast(a, bool), axis, keepdims),
        np.all: lambda a, axis=None, *, keepdims=False: _reduce("Min", cast(a, bool), axis, keepdims),
        np.std: lambda *args, **kwargs: np.sqrt(_var(*args, **kwargs)),
        np.nansum: lambda a, axis=None, *, keepdims=False: _sum(a, axis, keepdims=keepdims, where=a == a),
        np.nanmean: lambda a, axis=None, *, keepdims=False: _mean(a, axis, keepdims=keepdims, where=a == a),
        np.count_nonzero: lambda a, axis=None, *, keepdims=False: _sum(a != 0, axis, INDEX, keepdims=keepdims),
        np.cumprod: lambda a, axis=None: _running(np.multiply, _widened(a, None), axis),
        np.partition: lambda a, kth, axis=-1: _sort(a, axis),
        np.argpartition: lambda a, kth, axis=-1: _argsort(a, axis),
        np.digitize: lambda x, bins, right=False: (
            _searchsorted(bins, x, "left" if right else "right")
            if (np.diff(bins) >= 0).all()
            else len(bins) - _searchsorted(bins[::-1], x, "left" if right else "right")
        ),
        np.linalg.vector_norm: lambda x, *, axis=None, keepdims=False, ord=2: _norm(
            x, None if ord == 2 else ord, axis, keepdims
        ),
    }
)
for _name, _function in {"add": np.sum, "multiply": np.prod, "maximum": np.max, "minimum": np.min}.items():
    UFUNCS[f"{_name}.reduce"] = lambda a, axis=0, *, _function=_function, **kwargs: _function(a, axis, **kwargs)
UFUNCS["logaddexp.reduce"] = _logsumexp
UFUNCS["add.accumulate"] = lambda a, axis=0: _cumsum(a, axis)
for _ufunc in (np.multiply, np.maximum, np.minimum, np.logaddexp):
    UFUNCS[f"{_ufunc.__name__}.accumulate"] = partial(_running, _ufunc)
