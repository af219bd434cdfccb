"""Writing by index. Each function computes the whole new value, at which the written array then points."""

from collections.abc import Callable
from functools import partial
from itertools import takewhile
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from sparcel.graph.dispatch.indexing import (
    ALL,
    addressed,
    basic,
    checked,
    entries_of,
    is_array,
    is_basic,
    ranges_of,
)
from sparcel.graph.dispatch.table import cast, fixed_size, implements, reversed_order
from sparcel.graph.ops.movement import positions
from sparcel.graph.origins import extents, sized_like
from sparcel.graph.recorder import refuse
from sparcel.graph.tracer import METHODS, UFUNCS, Tracer, asarray, bind, dims, operand, with_dims
from sparcel.graph.types import INDEX, Array, fits


def _writable(x: Any) -> Tracer:
    if not isinstance(x, Tracer):
        raise ValueError("a plain array cannot take traced values; make it with sp.asarray or np.zeros_like")
    return x


def _stretched(x: Array, like: Array) -> Array:
    return x if extents(x) == extents(like) else bind("Broadcast", x, like)


def _fitted(new: Any, like: Array, dtype: np.dtype) -> Array:
    new = cast(new, dtype)
    while new.ndim > like.ndim and dims(new)[0] == 1:
        new = new[0]
    spread = _stretched(new, like)
    if not fits(dims(spread), dims(like)):
        raise ValueError(f"a value of shape {dims(new)} does not fit a place of shape {dims(like)}")
    return spread


def _stored(target: Tracer, result: Array) -> Array:
    """What `out=` or `+=` leaves in `target`."""
    if not np.can_cast(result.dtype, target.dtype, "same_kind"):
        raise refuse(f"a result of dtype {result.dtype} cannot be stored in an array of dtype {target.dtype}")
    stored = _stretched(result.astype(target.dtype), target)
    if not fits(dims(stored), target.dims):
        raise refuse(f"a result of shape {dims(result)} cannot be stored in an array of shape {target.dims}")
    return with_dims(sized_like(stored, target, "a result cannot be stored in an array of another size"), target.dims)


def _where(chosen: Array, a: Array, b: Array) -> Array:
    """`chosen` has the leading axes of the others."""
    return np.where(np.expand_dims(chosen, tuple(range(chosen.ndim, max(a.ndim, b.ndim)))), a, b)


def _takes_all(entries: list[Any]) -> bool:
    return all(entry is ALL or entry is ... for entry in entries)


def _targets(x: Array, entries: list[Any]) -> tuple[Array, Array, dict[str, int]]:
    """`x` as rows, and the rows that a key names: whole rows where it can, else single elements."""
    ids = list(takewhile(lambda entry: is_array(entry) and entry.dtype != bool, entries))
    if ids and _takes_all(entries[len(ids) :]):
        return addressed(x, {axis: checked(entry, x, axis) for axis, entry in enumerate(ids)})
    return x.ravel(), positions(x)[tuple(entries)], {}


def _setitem(x: Tracer, key: Any, new: Any) -> Array:
    entries, x = entries_of(x, key), x.copy()
    if is_basic(x, entries):
        return _in_slice(x, entries, new)
    mask = entries[0]
    if is_array(mask) and mask.dtype == bool and _takes_all(entries[1:]):
        return _under_mask(x, mask, new)
    rows, ids, batch = _targets(x, entries)
    given, new = cast(new, x.dtype), _fitted(new, bind("Gather", rows, ids, **batch), x.dtype)
    places = np.zeros_like(rows, bool).any(tuple(range(batch.get("batch", 0) + 1, rows.ndim)))
    if given.ndim <= rows.ndim - places.ndim:  # the same for every place
        written = bind("ScatterMax", places, ids, np.ones_like(ids, bool), **batch)
        return _where(written, given, rows).reshape(dims(x))
    turn = positions(ids)  # of several writes to one place, the last wins
    last = bind("ScatterMax", places, ids, turn, **batch)
    winners = _where(bind("Gather", last, ids, **batch) == turn, new, np.zeros((), x.dtype))
    return _where(last >= 0, bind("Scatter", rows, ids, winners, **batch), rows).reshape(dims(x))


def _in_slice(x: Tracer, entries: list[Any], new: Any) -> Array:
    ranges = ranges_of(x, entries)
    cut = bind("Slice", x, ranges=ranges)
    new = _fitted(new, place := basic(x, entries), x.dtype)
    return bind("Paste", with_dims(new, dims(place)).reshape(dims(cut)), x, ranges=ranges, adds=False)


def _under_mask(x: Tracer, mask: Array, new: Any) -> Array:
    spread = _fitted(new, x[mask], x.dtype)
    if operand(new).ndim <= x.ndim - mask.ndim:
        return _where(mask, cast(new, x.dtype), x)
    return _where(mask, bind("SegmentSum", spread, cast(mask.ravel(), INDEX)).reshape(dims(x)), x)


def _at(combine: np.ufunc, scatter: Callable[..., Array], x: Any, key: Any, amount: Any) -> None:
    rows, ids, batch = _targets(_writable(x), entries_of(x, key))
    amounts = _fitted(amount, bind("Gather", rows, ids, **batch), np.result_type(x, amount))
    x.assign(cast(combine(x, scatter(rows, ids, amounts, **batch).reshape(dims(x))), x.dtype))


def _scatter_min(like: Array, ids: Array, rows: Array, **batch: int) -> Array:
    return reversed_order(bind("ScatterMax", like, ids, reversed_order(rows), **batch))


def running_products(ids: Array, rows: Array) -> tuple[Array, Array]:
    """The ids in order, and each one's row times those before it with that id. So the last write has them all."""
    order = np.argsort(ids, kind="stable")
    ids, rows = bind("Gather", ids, order), bind("Gather", rows, order)
    for reach in (2**k for k in range(max(len(ids) - 1, 0).bit_length())):
        later = _where(ids[reach:] == ids[:-reach], rows[:-reach] * rows[reach:], rows[reach:])
        rows = np.concatenate([rows[:reach], later])
    return ids, rows


@implements(np.put_along_axis)
def _put_along_axis(arr: Any, indices: Any, values: Any, axis: int) -> None:
    axis, ids = normalize_axis_index(axis, _writable(arr).ndim), operand(indices)
    moved, others = np.moveaxis(arr, axis, -1).copy(), [fixed_size(arr, k) for k in range(arr.ndim) if k != axis]
    key = (*(x[..., None] for x in np.indices(others, sparse=True)), np.moveaxis(ids, axis, -1))
    if np.ndim(values):
        values = np.moveaxis(np.reshape(operand(values), (1,) * (arr.ndim - np.ndim(values)) + dims(values)), axis, -1)
    moved[key] = operand(values)
    arr.assign(np.moveaxis(moved, -1, axis))


@implements(np.put)
def _put(a: Any, ind: Any, v: Any) -> None:
    flat = _writable(a).flatten()
    flat[np.ravel(ind)] = np.ravel(v)
    a.assign(flat.reshape(dims(a)))


@implements(np.copyto)
def _copyto(dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    if not np.can_cast(np.result_type(_writable(dst), src), dst.dtype, casting):
        raise TypeError(f"a value of dtype {operand(src).dtype} cannot be stored in an array of dtype {dst.dtype}")
    dst[...] = src if where is True else np.where(where, cast(src, dst.dtype), dst)


@implements(np.fill_diagonal)
def _fill_diagonal(a: Any, val: Any) -> None:
    if _writable(a).ndim != 2:
        raise ValueError("it takes a matrix")
    diagonal = np.arange(len(a))[:, None] == asarray(np.arange(a.shape[1]))
    a.assign(np.where(diagonal, cast(val, a.dtype).reshape(-1, 1) if len(a) <= a.shape[1] else cast(val, a.dtype), a))


METHODS.update(__setitem__=_setitem, _stored=_stored)
UFUNCS.update(
    {
        "add.at": partial(_at, np.add, partial(bind, "Scatter")),
        "subtract.at": partial(_at, np.subtract, partial(bind, "Scatter")),
        "maximum.at": partial(_at, np.maximum, partial(bind, "ScatterMax")),
        "minimum.at": partial(_at, np.minimum, _scatter_min),
    }
)
