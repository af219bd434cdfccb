"""Functions of sampled curves and signals."""

from functools import reduce
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from sparcel.graph.dispatch.joining import part
from sparcel.graph.dispatch.table import cast, implements, promoted
from sparcel.graph.tracer import Tracer, asarray, operand
from sparcel.graph.types import Array


@implements(np.diff)
def _diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Array:
    a = operand(a)
    if n < 0:
        raise ValueError(f"the order must not be negative, and is {n}")
    if n and not (prepend is append is None):
        parts = [operand(x) for x in (prepend, a, append) if x is not None]
        a = np.concatenate([x if x.ndim else np.full_like(a.any(axis, keepdims=True), x, x.dtype) for x in parts], axis)
    if n == 1 and axis in (0, -1) and isinstance(a, Tracer) and a.value in a.recorder.lengths:
        return Tracer(a.recorder, a.recorder.lengths[a.value])  # which are split by example, as offsets cannot be
    for _ in range(n):
        a = (np.not_equal if a.dtype == bool else np.subtract)(part(a, axis, 1, None), part(a, axis, None, -1))
    return a


@implements(np.trapezoid)
def _trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Array:
    y = np.moveaxis(operand(y), axis, -1)
    widths = dx if x is None else np.diff(np.moveaxis(x, axis, -1) if np.ndim(x) > 1 else x)
    return (widths * (y[..., 1:] + y[..., :-1]) / 2.0).sum(-1)


@implements(np.interp)
def _interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Array:
    x, xp, fp = (cast(asarray(given), np.float64) for given in (x, xp, fp))
    high = np.minimum(np.searchsorted(xp, x, "right"), len(xp) - 1)
    low = np.maximum(high - 1, 0)
    width = xp[high] - xp[low]
    inside = fp[low] + (fp[high] - fp[low]) * np.where(width == 0, 1, x - xp[low]) / np.where(width == 0, 1, width)
    ends = [fp[0] if left is None else left, fp[-1] if right is None else right]
    return np.select([x < xp[0], x > xp[-1]], ends, inside)


@implements(np.convolve)
def _convolve(a: Any, v: Any, mode: str = "full") -> Array:
    short, long = sorted(promoted(np.atleast_1d(a), np.atleast_1d(v)), key=len)
    spare = len(short) - 1
    margins = {"full": (spare, spare), "same": (spare - spare // 2, spare // 2), "valid": (0, 0)}
    if mode not in margins or long.ndim != 1 or short.ndim != 1:
        raise ValueError("it takes two vectors, and the mode 'full', 'same' or 'valid'")
    return sliding_window_view(np.pad(long, margins[mode]), len(short)) @ short[::-1]


@implements(np.correlate)
def _correlate(a: Any, v: Any, mode: str = "valid") -> Array:
    a, v = operand(a), operand(v)
    return _convolve(a, v[::-1], mode) if len(a) >= len(v) else _convolve(v, a[::-1], mode)[::-1]


@implements(np.polyval)
def _polyval(p: Any, x: Any) -> Array:
    x = operand(x)
    return reduce(lambda total, coefficient: total * x + coefficient, operand(p), np.zeros_like(x))


@implements(np.linspace)
def _linspace(start: Any, stop: Any, num: int = 50, endpoint: bool = True, *, axis: int = 0) -> Array:
    start, stop = promoted(start, stop, 1.0)[:2]
    shares = np.linspace(0, 1, num, endpoint, dtype=start.dtype)
    return np.moveaxis(start[..., None] * (1 - shares) + stop[..., None] * shares, -1, axis)
