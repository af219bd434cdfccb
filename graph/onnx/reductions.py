"""Reductions, running sums, ordering and softmax."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from sparcel.graph.dispatch.table import in_float32, no_half, root
from sparcel.graph.onnx.table import LOWERINGS, along, cut, ints, number, op, widened
from sparcel.graph.tracer import bind, dims
from sparcel.graph.types import Array, size_of

Axes = tuple[int, ...]
_SHORT_SOFTMAX = 64  # these round float16 as the standard does; a longer one would lose part of its gradient


def _primitive(name: str) -> Callable[[Array, Axes], Array]:
    """Unlike NumPy's functions, these keep the dtype and have a value for an empty array."""
    return lambda x, axes: np.expand_dims(bind(name, x, axes=axes), axes) if axes else x


_sum, _max = _primitive("Sum"), _primitive("Max")


def _mean(x: Array, axes: Axes) -> Array:
    return _sum(x, axes) / math.prod(x.shape[k] for k in axes)


def _shifted(x: Array, axes: Axes) -> tuple[Array, Array]:
    peak = bind("StopGradient", _max(x, axes))
    peak = np.where(np.isfinite(peak), peak, 0)
    return x - peak, peak


def _log_sum_exp(x: Array, axes: Axes) -> Array:
    shifted, peak = _shifted(x * 1.0, axes)
    return np.log(_sum(np.exp(shifted), axes)) + peak


def _reduction(function: Callable[[Array, Axes], Array]) -> Callable[..., Array]:
    def apply(x: Array, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Array:
        named = [] if axes is None else ints(axes)
        over = tuple(sorted({range(x.ndim)[k] for k in named or range(0 if noop_with_empty_axes else x.ndim)}))
        y = function(no_half(x), over).astype(x.dtype, copy=False)
        return y if keepdims else np.squeeze(y, over)

    return apply


_REDUCTIONS: dict[str, Callable[[Array, Axes], Array]] = {
    "L1": lambda x, axes: _sum(np.abs(x), axes),
    "L2": lambda x, axes: root(_sum(x * x, axes)),
    "LogSum": lambda x, axes: np.log(_sum(x, axes)),
    "LogSumExp": _log_sum_exp,
    "Max": _max,
    "Mean": _mean,
    "Min": _primitive("Min"),
    "Prod": _primitive("Prod"),
    "Sum": _sum,
    "SumSquare": lambda x, axes: _sum(x * x, axes),
}
LOWERINGS.update({f"Reduce{name}": _reduction(function) for name, function in _REDUCTIONS.items()})


def _position(find: Callable[..., Array]) -> Callable[..., Array]:
    def apply(x: Array, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Array:
        if select_last_index:
            return x.shape[axis] - 1 - find(np.flip(x, axis), axis, keepdims=bool(keepdims))
        return find(x, axis, keepdims=bool(keepdims))

    return apply


def _running(accumulate: Callable[..., Array], neutral: int) -> Callable[..., Array]:
    @widened
    def apply(x: Array, axis: Any, *, exclusive: int = 0, reverse: int = 0) -> Array:
        axis = number(axis)
        y = accumulate(np.flip(x, axis) if reverse else x, axis).astype(x.dtype)
        if exclusive:
            y = np.concatenate([np.full_like(cut(y, axis, 0, 1), neutral), cut(y, axis, 0, -1)], axis)
        return np.flip(y, axis) if reverse else y

    return apply


LOWERINGS.update(
    ArgMax=_position(np.argmax),
    ArgMin=_position(np.argmin),
    CumSum=_running(np.cumsum, 0),
    CumProd=_running(np.cumprod, 1),
)


@op("TopK")
def _top_k(x: Array, k: Any, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> tuple[Array, Array]:
    keys = np.moveaxis(x if largest else -x if x.dtype.kind == "f" else ~x, axis, -1)
    positions = np.moveaxis(bind("TopK", keys, k=number(k)), -1, axis)
    return np.take_along_axis(x, positions, axis), positions


def _softmax_axes(x: Array, axis: int | None, opset: int) -> Axes:
    """Before opset 13, all the axes from `axis` on counted as one."""
    if opset >= 13:
        return (range(x.ndim)[-1 if axis is None else axis],)
    return tuple(range(x.ndim)[min(1, x.ndim - 1) if axis is None else axis :])


@op("Softmax")
def softmax(x: Array, *, axis: int | None = None, opset: int = 13) -> Array:
    axes = _softmax_axes(x, axis, opset)
    is_short = (size_of(tuple(dims(x)[k] for k in axes)) or math.inf) <= _SHORT_SOFTMAX
    return (_shares if is_short else in_float32(_shares))(np.exp(_shifted(x, axes)[0]), axes)


def _shares(weights: Array, axes: Axes) -> Array:
    total = _sum(weights, axes)
    # A row that is all masked gives NaN, which exporters then replace. Its gradient must not be NaN too.
    return weights / np.where(total == 0, 1, total) + np.where(total == 0, weights.dtype.type(np.nan), 0)


@op("LogSoftmax")
@widened
def log_softmax(x: Array, *, axis: int | None = None, opset: int = 13) -> Array:
    axes = _softmax_axes(x, axis, opset)
    shifted = _shifted(x, axes)[0]
    peaks = (shifted == 0).astype(x.dtype)  # with a peak's 1 kept out of the sum, a probability near 1 keeps its digits
    return shifted - np.log1p(_sum(np.exp(shifted) - peaks, axes) + (_sum(peaks, axes) - 1))


@op("Hardmax")
def _hardmax(x: Array, *, axis: int | None = None, opset: int) -> Array:
    first, *rest = _softmax_axes(x, axis, opset)
    flat = x.reshape(*x.shape[:first], -1) if rest else x
    best = np.argmax(flat, first, keepdims=True) == along(np.arange(flat.shape[first]), first, flat.ndim)
    return best.astype(x.dtype).reshape(x.shape)
