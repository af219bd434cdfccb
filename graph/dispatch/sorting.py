"""Sorting and searching. Every `argsort` is stable."""

from typing import Any

import numpy as np

from sparcel.graph.dispatch.table import axes_of, cast, floating, implements, promoted, reversed_order
from sparcel.graph.ops.movement import positions
from sparcel.graph.tracer import Tracer, asarray, bind, dims, operand
from sparcel.graph.types import INDEX, Array, size_of


@implements(np.argmax)
def _argmax(a: Array, axis: int | None = None, *, keepdims: bool = False) -> Array:
    best = bind("TopK", a.ravel() if axis is None else np.moveaxis(a, axis, -1), k=1).squeeze(-1)
    return np.expand_dims(best, axes_of(a, axis)) if keepdims else best


@implements(np.argmin)
def _argmin(a: Array, axis: int | None = None, *, keepdims: bool = False) -> Array:
    return _argmax(reversed_order(a), axis, keepdims=keepdims)


def _along(op: str, a: Array, axis: int | None) -> Array:
    return bind(op, a.ravel()) if axis is None else np.moveaxis(bind(op, np.moveaxis(a, axis, -1)), -1, axis)


@implements(np.argsort)
def _argsort(a: Array, axis: int | None = -1, kind: Any = None, *, stable: Any = None) -> Array:
    return _along("ArgSort", a, axis)


@implements(np.sort)
def _sort(a: Array, axis: int | None = -1, kind: Any = None, *, stable: Any = None) -> Array:
    if kind in ("stable", "mergesort") or stable:  # which keeps zeros of either sign in their order
        return np.take_along_axis(a, _argsort(a, axis), axis)
    return _along("Sort", a, axis)


def _between(a: Array, share: Array, axis: Any, keepdims: bool) -> tuple[Array, Array, Array]:
    """The values on either side of each `share` of the way through sorted `a`, and how far between them it lies."""
    axes = axes_of(a, axis)
    moved = np.moveaxis(floating(a), axes, range(len(axes)))
    ordered = _sort(moved.reshape(size_of(dims(moved)[: len(axes)]), *dims(moved)[len(axes) :]), 0)
    ordered = np.where(np.isnan(ordered[-1]), np.nan, ordered)
    if keepdims:
        ordered = np.expand_dims(ordered, [k + 1 for k in axes])
    place = share * (ordered.shape[0] - 1)
    low, high = ordered[cast(np.floor(place), INDEX)], ordered[cast(np.ceil(place), INDEX)]
    return low, high, cast(np.expand_dims(place % 1, tuple(range(np.ndim(place), low.ndim))), low.dtype)


@implements(np.median)
def _median(a: Array, axis: Any = None, *, keepdims: bool = False) -> Array:
    low, high, _ = _between(a, np.asarray(0.5), axis, keepdims)
    return low / 2 + high / 2


@implements(np.quantile)
def _quantile(a: Any, q: Any, axis: Any = None, *, keepdims: bool = False) -> Array:
    if not isinstance(q, Tracer) and not np.all((np.asarray(q) >= 0) & (np.asarray(q) <= 1)):
        raise ValueError("a quantile is from 0 to 1, and a percentile from 0 to 100")
    low, high, weight = _between(cast(asarray(a), np.result_type(a, q)), operand(q), axis, keepdims)
    return low + (high - low) * weight


@implements(np.searchsorted)
def _searchsorted(a: Any, v: Any, side: str = "left") -> Array:
    return bind("SearchSorted", *promoted(operand(a), operand(v)), side=side)


@implements(np.digitize)
def _digitize(x: Any, bins: Any, right: bool = False) -> Array:
    bins, side = operand(bins), "left" if right else "right"
    rising, falling = _searchsorted(bins, x, side), len(bins) - _searchsorted(bins[::-1], x, side)
    rises = bins[0] <= bins[-1]
    return np.where(rises, rising, falling) if isinstance(rises, Tracer) else rising if rises else falling


@implements(np.isin)
def _isin(element: Any, test_elements: Any, assume_unique: bool = False, invert: bool = False) -> Array:
    element, known = operand(element), np.sort(operand(test_elements), None)
    found = (_searchsorted(known, element) < _searchsorted(known, element, "right")) & (element == element)
    return ~found if invert else found


@implements(np.unique)
def _unique(ar: Array, return_index: bool = False, return_inverse: bool = False, return_counts: bool = False) -> Any:
    order = _argsort(ar, None)
    ordered = ar.ravel()[order]
    start = _searchsorted(ordered, ordered)
    first = start == positions(ordered)
    values = ordered[first]
    counts = _searchsorted(ordered, values, "right") - start[first]
    more = [(return_index, order[first]), (return_inverse, _searchsorted(values, ar)), (return_counts, counts)]
    return (values, *(x for wanted, x in more if wanted)) if any(wanted for wanted, _ in more) else values


@implements(np.histogram)
def _histogram(a: Any, bins: Any = 10, range: Any = None, *, weights: Any = None) -> tuple[Array, Array]:
    a = np.ravel(a)
    if not dims(bins) and range is None:
        raise ValueError("give the edges of the bins, or their range")
    edges = operand(bins) if dims(bins) else np.linspace(range[0], range[1], bins + 1, dtype=floating(a).dtype)
    inside = (a >= edges[0]) & (a <= edges[-1])
    amounts = cast(inside, INDEX) if weights is None else np.where(inside, np.ravel(weights), 0)
    return bind("Scatter", np.zeros(len(edges) - 1), _searchsorted(edges[1:-1], a, "right"), amounts), edges


@implements(np.percentile)
def _percentile(a: Any, q: Any, axis: Any = None, *, keepdims: bool = False) -> Array:
    return _quantile(a, q / 100 if isinstance(q, (int, float)) else operand(q) / 100, axis, keepdims=keepdims)


@implements(np.partition)
def _partition(a: Array, kth: Any, axis: int | None = -1) -> Array:
    return _sort(a, axis)


@implements(np.argpartition)
def _argpartition(a: Array, kth: Any, axis: int | None = -1) -> Array:
    return _argsort(a, axis)
