"""Reductions, running sums and orderings."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from sparcel.graph.dispatch.table import in_float32, root
from sparcel.graph.ops.elementwise import unbroadcast
from sparcel.graph.tensorflow.rules.arithmetic import divide
from sparcel.graph.tensorflow.rules.shapes import Stretched
from sparcel.graph.tensorflow.rules.sizes import filled, ints, one
from sparcel.graph.tensorflow.rules.table import INT32, positions, rule, rules
from sparcel.graph.tracer import bind, dims
from sparcel.graph.types import INDEX, Array

_SHORT_ROW = 32


def _axes(x: Array, given: Array) -> tuple[int, ...]:
    return tuple(sorted(set(normalize_axis_tuple(ints(given), x.ndim, allow_duplicate=True)))) if x.ndim else ()


def _reduce(op: str, x: Array, axes: Array, *, keep_dims: bool = False) -> Array:
    found = _axes(x, axes)
    result = bind(op, x, axes=found) if found else x
    return np.expand_dims(result, found) if keep_dims else result


rules({kinds: partial(_reduce, kinds.split()[0]) for kinds in ("Max Any", "Min All")})


@rule("Sum")
def _sum(x: Array, axes: Any, *, keep_dims: bool = False) -> Array:
    if isinstance(axes, Stretched):
        summed = unbroadcast(x, x, filled([*axes.leading, *x.shape[len(axes.leading) :]], False))
        return summed if keep_dims else np.squeeze(summed, tuple(axes.axes))
    return _reduce("Sum", x, axes, keep_dims=keep_dims)


@rule("Prod")
def _product(x: Array, axes: Array, *, keep_dims: bool = False) -> Array:
    """That of a lone size stays recognisable as that size."""
    if dims(x) == (1,) and x.dtype.kind == "i" and _axes(x, axes):
        return x if keep_dims else x.reshape(())
    return _reduce("Prod", x, axes, keep_dims=keep_dims)


@rule("Mean")
def _mean(x: Array, axes: Array, *, keep_dims: bool = False) -> Array:
    found = _axes(x, axes)
    if x.dtype.kind == "f":
        count: Any = np.prod([1, *(size for size in (x.shape[k] for k in found) if isinstance(size, int))])
        return np.mean(x, found, keepdims=keep_dims) if count else np.sum(x, found, keepdims=keep_dims) * np.nan
    totals, counts = (np.sum(y, found, INDEX, keepdims=keep_dims) for y in (x, np.ones_like(x)))
    return divide(totals, np.maximum(counts, 1)).astype(x.dtype)


def _running(
    accumulate: Callable[..., Array],
    start: float,
    x: Array,
    axis: Array,
    *,
    exclusive: bool = False,
    reverse: bool = False,
) -> Array:
    order = slice(None, None, -1 if reverse else 1)
    x = np.moveaxis(x, one(axis), 0)[order]
    if exclusive:
        x = np.concatenate([np.full_like(x[:1], start), x[:-1]])
    return np.moveaxis(accumulate(x, axis=0)[order], 0, one(axis)).astype(x.dtype)


@rule("TopKV2 TopK", "values indices")
def _top_k(
    x: Array, count: Array = None, *, k: int = 0, sorted: bool = True, index_type: np.dtype = INT32
) -> list[Array]:
    k = k if count is None else one(count)
    if not sorted and k not in (0, 1, x.shape[-1]):
        raise ValueError("sorted=False is not supported, because the order would differ from TensorFlow's")
    ids = bind("TopK", x, k=k)
    return [np.take_along_axis(x, ids, -1), ids.astype(index_type)]


@rule("InTopKV2 InTopK")
def _in_top_k(scores: Array, targets: Array, count: Array = None, *, k: int = 0) -> Array:
    valid = (targets >= 0) & (targets < scores.shape[1])
    own = bind("Gather", scores, positions(np.where(valid, targets, 0), scores.shape[1]), batch=1)
    return valid & np.isfinite(scores).all(1) & ((scores > own[:, None]).sum(1) < (k if count is None else count))


def _bound(is_before: Callable[..., Array], rows: Array, values: Array, *, out_type: np.dtype = INT32) -> Array:
    """How many entries of its own sorted row come before each value. A long row is searched by halves."""
    size, places = dims(rows)[1], np.zeros_like(values, INDEX)
    if size is None or size <= _SHORT_ROW:
        return is_before(rows[:, None], values[..., None]).sum(-1).astype(out_type)
    while size:
        step, size = size - size // 2, size // 2
        places = places + step * is_before(bind("Gather", rows, places + (step - 1), batch=1), values)
    return places.astype(out_type)


upper_bound = partial(_bound, lambda entry, value: ~(value < entry))  # NaN belongs at the end


rules(
    {
        "ArgMax": lambda x, axis, *, output_type=INDEX: np.argmax(x, one(axis)).astype(output_type),
        "ArgMin": lambda x, axis, *, output_type=INDEX: np.argmin(x, one(axis)).astype(output_type),
        "EuclideanNorm": lambda x, axes, *, keep_dims=False: root(
            _reduce("Sum", x * x, axes, keep_dims=keep_dims)
        ).astype(x.dtype),
        "L2Loss": in_float32(lambda x: np.sum(x * x) / 2),
        "Cumsum": partial(_running, np.cumsum, 0),
        "Cumprod": partial(_running, np.cumprod, 1),
        "CumulativeLogsumexp": partial(_running, np.logaddexp.accumulate, -np.inf),
        "NthElement": lambda x, n, *, reverse=False: np.sort(x, -1)[..., -1 - one(n) if reverse else one(n)],
        "InvertPermutation": lambda x: np.argsort(x).astype(x.dtype),
        "LowerBound": partial(_bound, np.less),
        "UpperBound": upper_bound,
    }
)
