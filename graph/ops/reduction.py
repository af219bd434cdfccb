"""Reductions and running sums. Each keeps its operand's dtype, and drops the axes that it reduces."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from sparcel.graph.ops.movement import all_but
from sparcel.graph.registry import Axes, define, each
from sparcel.graph.tracer import bind
from sparcel.graph.types import Array, Type, Typed, type_of

LONG_SUM = 4096  # more terms would drift in their own precision
FULL_ROW = 8  # entries, which fill a register


def _reduced_type(x: Typed, *, axes: tuple[int, ...]) -> Type:
    if list(axes) != [k for k in range(len(x.shape)) if k in axes]:
        raise ValueError(f"{axes} are not axes, in order, of an array of shape {x.shape}")
    return Type(tuple(n for k, n in enumerate(x.shape) if k not in axes), x.dtype)


def _reduction(name: str, kernel: Callable[..., Any], rule: Callable[..., Any], reducer: str, **traits: Any) -> None:
    def labels(x: Typed, *, axes: tuple[int, ...]) -> Axes:
        return Axes([all_but(x)], [[k for k in range(len(x.shape)) if k not in axes]], reducer)

    def gradient(g: Array, y: Array, x: Array, axes: tuple[int, ...]) -> Array:
        return rule(np.expand_dims(g, axes), np.expand_dims(y, axes), x, axes)

    define(name, _reduced_type, kernel, gradient=each(gradient), axes=labels, **traits)


def _across_memory(x: np.ndarray, axes: tuple[int, ...]) -> list[int]:
    """Those of the axes that are no part of one contiguous run."""
    run, others = x.itemsize, []
    for k in sorted(axes, key=x.strides.__getitem__):
        if x.strides[k] == run:
            run *= x.shape[k]
        else:
            others.append(k)
    return others


def _sum(x: np.ndarray, *, axes: tuple[int, ...]) -> np.ndarray:
    """NumPy adds pairwise only along memory. Across it, a long sum drifts, and one in float16 soon stops growing."""
    if x.dtype.kind != "f" or (x.size <= LONG_SUM and x.itemsize > 2):
        return np.add.reduce(x, axes, x.dtype)
    if x.ndim == 2 and axes == (0,) and x.shape[1] < FULL_ROW:  # NumPy would make a call for each row
        x, axes = np.ascontiguousarray(x.T), (1,)
    own, across = np.promote_types(x.dtype, np.float32), _across_memory(x, axes)
    if math.prod(x.shape[k] for k in across) <= LONG_SUM:
        return np.add.reduce(x, axes, own).astype(x.dtype, copy=False)
    longest = max(across, key=x.shape.__getitem__)
    parts = np.add.reduce(x, longest, own if x.shape[longest] <= LONG_SUM else np.float64, keepdims=True)
    return np.add.reduce(parts, axes, np.float64).astype(x.dtype)


def limits(dtype: np.dtype) -> tuple[Any, Any]:
    """What a maximum and a minimum start from, so that an empty piece changes nothing."""
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (False, True) if dtype.kind == "b" else (-np.inf, np.inf)


def _shared_by_ties(g: Array, y: Array, x: Array, axes: tuple[int, ...]) -> Array:
    best = (x == y).astype(np.promote_types(x.dtype, np.float32))  # float16 cannot count them all
    return (best * (g / best.sum(axes, keepdims=True))).astype(x.dtype, copy=False)


def _product_of_others(g: Array, y: Array, x: Array, axes: tuple[int, ...]) -> Array:
    zero = x == 0
    safe = np.where(zero, 1, x)
    counted = zero.astype(x.dtype)  # as floats, which a loop can add
    zeros_elsewhere = counted.sum(axes, keepdims=True) - counted
    # This is 0, written so that second derivatives still see the one other factor that is zero.
    vanishing = np.where(zero, x, 0).sum(axes, keepdims=True) - np.where(zero, x, 0)
    factor = np.where(zeros_elsewhere == 0, 1, np.where(zeros_elsewhere == 1, vanishing, 0))
    return g * factor * (safe.prod(axes, keepdims=True) / safe)


_reduction("Sum", _sum, lambda g, y, x, axes: bind("Broadcast", g, x), "Add", linear=True, exact=False)
_reduction("Prod", lambda x, *, axes: np.multiply.reduce(x, axes, x.dtype), _product_of_others, "Mul", exact=False)
_reduction("Max", lambda x, *, axes: x.max(axes, initial=limits(x.dtype)[0]), _shared_by_ties, "Maximum")
_reduction("Min", lambda x, *, axes: x.min(axes, initial=limits(x.dtype)[1]), _shared_by_ties, "Minimum")

define(
    "CumSum",
    lambda x, *, axis: type_of(x),
    lambda x, *, axis: np.cumsum(x, axis, x.dtype),
    gradient=each(lambda g, y, x, axis: np.flip(np.cumsum(np.flip(g, axis), axis), axis)),
    axes=lambda x, *, axis: Axes([all_but(x, axis)], [all_but(x, axis)]),
    linear=True,
    shaped_like=0,
)
