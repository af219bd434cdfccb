"""Reading and writing by index.

Integer arrays become one `Gather`, so that `table[ids]`, with whatever follows the ids, has a sparse gradient.
"""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from sparcel.graph.dispatch.table import cast, fixed_size, implements
from sparcel.graph.ops.movement import Ranges
from sparcel.graph.tracer import FUNCTIONS, METHODS, UFUNCS, Tracer, asarray, bind, dims, operand
from sparcel.graph.types import INDEX, Array, broadcast_shapes

_ALL = slice(None)


def checked(ids: Array, x: Array, axis: int = 0) -> Array:
    """`ids` as positions along an axis of `x`, checked at each step."""
    if ids.dtype.kind not in "iu":
        raise ValueError(f"indices must be integers, but these are {ids.dtype}")
    return bind("CheckIds", ids, x.shape[axis])


def _is_array(entry: Any) -> bool:
    return isinstance(entry, (Tracer, np.ndarray))


def _entry(item: Any) -> Any:
    if item is None or item is ... or isinstance(item, slice):
        return item
    if isinstance(item, (int, np.integer)) and not isinstance(item, bool):
        return int(item)
    array = operand(item)
    return array.astype(INDEX) if isinstance(item, (list, tuple, range)) and not len(item) else array


def _entries(x: Array, key: Any) -> list[Any]:
    """The key with the ellipsis spelled out. An empty one stays, since it still parts the arrays around it."""
    entries = [_entry(item) for item in (key if isinstance(key, tuple) else (key,))]
    spare = x.ndim - sum(_width(entry) for entry in entries)
    dots = [k for k, entry in enumerate(entries) if entry is ...]
    if spare < 0 or len(dots) > 1:
        raise IndexError(f"too many indices for an array of shape {dims(x)}")
    k = dots[0] if dots else len(entries)
    return [*entries[:k], *([_ALL] * spare or entries[k : k + 1]), *entries[k + 1 :]]


def _width(entry: Any) -> int:
    """How many axes an entry indexes."""
    if _is_array(entry) and entry.dtype == bool:
        return int(entry.ndim)
    return entry is not None and entry is not ...


def _ranges(x: Array, entries: list[Any]) -> Ranges:
    ranges: list[Any] = []
    for entry, size in zip([e for e in entries if _width(e)], dims(x), strict=True):
        if isinstance(entry, int):
            if size is not None and not -size <= entry < size:
                raise IndexError(f"index {entry} is out of range for an axis of size {size}")
            entry = slice(entry, entry + 1 or None)
        if any(isinstance(n, Tracer) for n in (entry.start, entry.stop, entry.step)):
            raise ValueError("a slice needs fixed bounds; index with start + np.arange(length)")
        whole = entry == _ALL or (size is not None and range(size)[entry] == range(size))
        ranges.append(None if whole else tuple(n and operator.index(n) for n in (entry.start, entry.stop, entry.step)))
    return tuple(ranges)


def _basic(x: Array, entries: list[Any]) -> Array:
    ranges = _ranges(x, entries)
    cut = bind("Slice", x, ranges=ranges) if any(ranges) else np.copy(x)
    sizes = iter(dims(cut))
    shape = [(1 if entry is None else next(sizes), entry) for entry in entries if entry is not ...]
    kept = tuple(size for size, entry in shape if not isinstance(entry, int))
    return cut if kept == dims(cut) else bind("Reshape", cut, shape=kept)


def _is_basic(x: Array, entries: list[Any]) -> bool:
    if any(map(_is_array, entries)):
        return False
    return not any(isinstance(e, int) and n is None for e, n in zip(filter(_width, entries), dims(x), strict=True))


def _masked(x: Array, mask: Array, axis: int) -> Array:
    """The entries that a traced mask selects along its axes, which start at `axis`."""
    x = np.moveaxis(x, range(axis, axis + mask.ndim), range(mask.ndim))
    rows = x if mask.ndim == 1 else x.reshape(-1, *dims(x)[mask.ndim :])
    return np.moveaxis(bind("Repeat", rows, cast(mask.ravel(), INDEX)), 0, axis)


def _advanced(x: Array, given: list[Any]) -> Array:
    entries: list[Any] = []
    for entry in given:
        axis = sum(map(_width, entries))
        if _is_array(entry) and entry.dtype == bool:
            if not entry.ndim or dims(entry) != dims(x)[axis : axis + entry.ndim]:
                raise IndexError(f"a mask of shape {dims(entry)} does not fit axis {axis} of the shape {dims(x)}")
            if isinstance(entry, Tracer) and all(e is entry or e is ... or e is _ALL for e in given):
                return _masked(x, entry, axis)
            entries += np.nonzero(entry)
        else:
            entries.append(entry)
    # Beside an array, an integer counts as one. Next to each other they stay in place; apart, they go first.
    places = [k for k, entry in enumerate(entries) if _is_array(entry) or isinstance(entry, int)]
    together = places == list(range(places[0], places[-1] + 1))
    position = sum(entry is not ... for entry in entries[: places[0]]) if together else 0
    on_axes = list(filter(_width, entries))
    arrays = {k: np.asarray(e) if dims(x)[k] is None and isinstance(e, int) else e for k, e in enumerate(on_axes)}
    ids = {axis: checked(entry, x, axis) for axis, entry in arrays.items() if _is_array(entry)}
    rows = _gather(x, ids)
    rank = rows.ndim - (x.ndim - len(ids))
    axes = iter(range(x.ndim))
    rest = [entry for entry in entries if not _width(entry) or next(axes) not in ids]
    return np.moveaxis(_basic(rows, [*[_ALL] * rank, *rest]), range(rank), range(position, position + rank))


def _gather(x: Array, ids: dict[int, Array]) -> Array:
    """The broadcast ids' axes, then the axes of `x` that are not indexed."""
    rank = len(broadcast_shapes(*map(dims, ids.values())))
    x, indices, batch = np.moveaxis(x, list(ids), range(len(ids))), list(ids.values()), 0
    # x[np.arange(n), labels] picks within each example, so it can stay split by example.
    while batch < min(rank, len(indices) - 1) and _counts_up(indices[batch], dims(x)[batch], rank - batch):
        batch += 1
    flat = indices[batch]
    for axis in range(batch + 1, len(indices)):
        flat = flat * fixed_size(x, axis) + indices[axis]
    if len(indices) > batch + 1:
        x = x.reshape(*dims(x)[:batch], math.prod(dims(x)[batch : len(indices)]), *dims(x)[len(indices) :])
    if batch:
        flat = bind("Broadcast", flat, np.broadcast_to(np.False_, dims(x)[:batch] + (1,) * (rank - batch)))
    return bind("Gather", x, flat, batch=batch) if batch else bind("Gather", x, flat)


def _counts_up(ids: Array, size: int | None, rank: int) -> bool:
    shaped = not isinstance(ids, Tracer) and size != 1 and ids.shape == (size, *[1] * (rank - 1))
    return shaped and np.array_equal(ids.ravel(), np.arange(len(ids)))


def _getitem(x: Tracer, key: Any) -> Array:
    entries = _entries(x, key)
    if not _is_basic(x, entries):
        return _advanced(x, entries).copy()
    result = _basic(x, entries)
    return result.as_view(x, key) if result.ndim else result


def _positions(x: Array) -> Array:
    """Each element's position in `x.ravel()`."""
    if None in dims(x):
        return np.cumsum(np.ones_like(x, INDEX)).reshape(dims(x)) - 1
    return asarray(np.arange(x.size).reshape(dims(x)))


def _fitted(new: Any, like: Array, dtype: np.dtype) -> Array:
    new = cast(new, dtype)
    while new.ndim > like.ndim and dims(new)[0] == 1:
        new = new[0]
    new = bind("Broadcast", new, like)
    if dims(new) != dims(like):
        raise ValueError(f"a value of shape {dims(new)} does not fit a place of shape {dims(like)}")
    return new


def _targets(x: Array, entries: list[Any]) -> tuple[Array, Array]:
    """`x` as rows, and the rows that an advanced key names: whole rows where it can, else single elements."""
    first, *rest = entries
    if (
        _is_array(first)
        and first.dtype != bool
        and all(entry is ... or (isinstance(entry, slice) and entry == _ALL) for entry in rest)
    ):
        return x, checked(first, x)
    return x.ravel(), _positions(x)[tuple(entries)]


def _setitem(x: Tracer, key: Any, new: Any) -> Array:
    entries, x = _entries(x, key), x.copy()
    if _is_basic(x, entries):
        ranges = _ranges(x, entries)
        cut = bind("Slice", x, ranges=ranges)
        new = _fitted(new, _basic(x, entries), x.dtype).reshape(dims(cut))
        written = bind("Unslice", np.ones_like(cut, bool), x, ranges=ranges)
        return np.where(written, bind("Unslice", new, x, ranges=ranges), x)
    mask, *rest = entries
    if _is_array(mask) and mask.dtype == bool and all(entry is _ALL for entry in rest) and np.ndim(new) <= len(rest):
        return np.where(np.expand_dims(mask, tuple(range(mask.ndim, x.ndim))), cast(new, x.dtype), x)
    rows, ids = _targets(x, entries)
    new = _fitted(new, bind("Gather", rows, ids), x.dtype).reshape(-1, *dims(rows)[1:])
    # Of several writes to one place the last wins: in a stable order by place, the last of each run.
    ids = ids.ravel()
    order = np.argsort(ids, kind="stable")
    last = np.append(ids[order][1:] != ids[order][:-1], np.ones_like(ids[:1], bool))
    slots = np.zeros_like(rows, INDEX).sum(tuple(range(1, rows.ndim)))
    writer = bind("Scatter", slots, ids[order], np.where(last, order + 1, 0)) - 1
    written = np.expand_dims(writer >= 0, tuple(range(1, rows.ndim)))
    return np.where(written, bind("Gather", new, writer), rows).reshape(dims(x))


def _accumulate_at(combine: Callable[[Array, Array], Array], x: Any, key: Any, amount: Any) -> None:
    if not isinstance(x, Tracer):
        raise ValueError("a plain array cannot take traced values; make it with sp.asarray or np.zeros_like")
    rows, ids = _targets(x, _entries(x, key))
    sums = bind("Scatter", rows, ids, _fitted(amount, bind("Gather", rows, ids), x.dtype))
    x.assign(combine(x, sums.reshape(dims(x))))


@implements(np.take)
def _take(a: Any, indices: Any, axis: int | None = None, *, mode: str = "raise") -> Array:
    a, indices = asarray(a).ravel() if axis is None else asarray(a), _entry(indices)
    axis = normalize_axis_index(axis or 0, a.ndim)
    if mode != "raise":
        indices, size = cast(indices, INDEX), a.shape[axis]
        indices = indices % size if mode == "wrap" else np.clip(indices, 0, size - 1)
    if _is_array(indices) and indices.dtype == bool:
        indices = cast(indices, INDEX)
    return a[(*[_ALL] * axis, indices)].copy()


@implements(np.take_along_axis)
def _take_along_axis(arr: Any, indices: Any, axis: int | None = -1) -> Array:
    arr, axis = (np.ravel(arr), 0) if axis is None else (operand(arr), axis)
    if arr.ndim != np.ndim(indices):
        raise ValueError("the array and the indices must have the same number of axes")
    x, ids = np.moveaxis(arr, axis, -1), np.moveaxis(checked(operand(indices), arr, axis), axis, -1)
    if dims(x)[:-1] != dims(ids)[:-1]:
        x, ids = bind("Broadcast", x, ids.sum(-1, keepdims=True)), bind("Broadcast", ids, x.sum(-1, keepdims=True))
    return np.moveaxis(bind("Gather", x, ids, batch=x.ndim - 1), -1, axis)


@implements(np.put_along_axis)
def _put_along_axis(arr: Any, indices: Any, values: Any, axis: int) -> None:
    key: list[Any] = list(np.indices(dims(arr), sparse=True))
    key[axis] = indices
    arr[tuple(key)] = values


@implements(np.nonzero)
def _nonzero(a: Array) -> tuple[Array, ...]:
    flat = _masked(_positions(a), cast(a, bool), 0)
    return tuple(flat // math.prod(a.shape[k + 1 :]) % a.shape[k] for k in range(a.ndim))


@implements(np.bincount)
def _bincount(x: Any, weights: Any = None, minlength: int = 0) -> Array:
    if not minlength:
        raise ValueError("give minlength: the size of the result cannot depend on the values")
    x = cast(x, INDEX)
    amounts = np.ones_like(x) if weights is None else cast(weights, np.float64)
    bins = np.zeros(minlength, amounts.dtype)
    return bind("Scatter", bins, checked(np.where(x < 0, x - minlength, x), bins), amounts)


@implements(np.diagonal)
def _diagonal(a: Array, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Array:
    a = np.moveaxis(a, (axis1, axis2), (0, 1))[max(-offset, 0) :, max(offset, 0) :]
    steps = np.arange(min(fixed_size(a, 0), fixed_size(a, 1)))
    return np.moveaxis(a[: len(steps)][steps, steps], 0, -1)


@implements(np.diag)
def _diag(v: Array, k: int = 0) -> Array:
    if v.ndim not in (1, 2):
        raise ValueError("it takes a vector or a matrix")
    if v.ndim == 2:
        return _diagonal(v, k)
    padded = np.pad(v, (max(-k, 0), max(k, 0)))
    return np.where(np.eye(len(padded), k=k, dtype=bool), padded[:, None], np.zeros((), v.dtype))


def _triangle(keep: Callable[..., Array], m: Array, k: int = 0) -> Array:
    return np.where(keep(np.ones(dims(m)[-2:], bool), k), m, np.zeros((), m.dtype))


@implements(np.fill_diagonal)
def _fill_diagonal(a: Any, val: Any) -> None:
    if a.ndim != 2 or np.ndim(val):
        raise ValueError("it takes a matrix and one value")
    a[...] = np.where(np.eye(*dims(a), dtype=np.bool_), cast(val, a.dtype), a)


METHODS.update(__getitem__=_getitem, __setitem__=_setitem)
UFUNCS.update({"add.at": partial(_accumulate_at, np.add), "subtract.at": partial(_accumulate_at, np.subtract)})
FUNCTIONS.update(
    {
        np.tril: partial(_triangle, np.tril),
        np.triu: partial(_triangle, np.triu),
        np.trace: lambda a, offset=0, axis1=0, axis2=1: _diagonal(a, offset, axis1, axis2).sum(-1),
        np.flatnonzero: lambda a: _nonzero(a.ravel())[0],
    }
)
