"""Reading by index.

Integer arrays become one `Gather`, so that `table[ids]`, with whatever follows the ids, has a sparse gradient.
"""

import math
import operator
from functools import partial, reduce
from itertools import takewhile
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from sparcel.graph.dispatch.shapes import reshaped
from sparcel.graph.dispatch.table import cast, implements, promoted
from sparcel.graph.feeds import batch_size
from sparcel.graph.ops.lookup import run_positions
from sparcel.graph.ops.movement import Ranges, positions
from sparcel.graph.origins import extents, sized_like
from sparcel.graph.tracer import FUNCTIONS, METHODS, UFUNCS, Tracer, asarray, bind, current, dims, lift, operand
from sparcel.graph.types import INDEX, Array, broadcast_shapes, fits, size_of

ALL = slice(None)
_FEW_FIELDS = 64


def checked(ids: Array, x: Array, axis: int = 0) -> Array:
    """`ids` as positions along an axis of `x`, checked at each step."""
    if ids.dtype.kind not in "iu":
        raise ValueError(f"indices must be integers, but these are {ids.dtype}")
    return bind("CheckIds", ids, x.shape[axis])


def is_array(entry: Any) -> bool:
    return isinstance(entry, (Tracer, np.ndarray))


def _entry(item: Any) -> Any:
    if isinstance(item, slice):
        return ALL if item.start is item.stop is item.step is None else item
    if item is None or item is ...:
        return item
    if isinstance(item, (int, np.integer)) and not isinstance(item, bool):
        return int(item)
    array = operand(item)
    return array.astype(INDEX) if isinstance(item, (list, tuple, range)) and not len(item) else array


def entries_of(x: Array, key: Any) -> list[Any]:
    """The key with the ellipsis spelled out. An empty one stays, since it still parts the arrays around it."""
    entries = [_entry(item) for item in (key if isinstance(key, tuple) else (key,))]
    spare = x.ndim - sum(_width(entry) for entry in entries)
    dots = [k for k, entry in enumerate(entries) if entry is ...]
    if spare < 0 or len(dots) > 1:
        raise IndexError(f"too many indices for an array of shape {dims(x)}")
    k = dots[0] if dots else len(entries)
    return [*entries[:k], *([ALL] * spare or entries[k : k + 1]), *entries[k + 1 :]]


def _with_mask(x: Tracer, key: Any) -> Any:
    """`x[np.nonzero(mask)]` as `x[mask]`, which can stay split by example."""
    entries = key if isinstance(key, tuple) else (key,)
    ids = tuple(entry.value for entry in takewhile(lambda entry: isinstance(entry, Tracer), entries))
    if ids and (value := entries[0].recorder.masks.get(ids)) and _is_by_example(x):
        mask = Tracer(entries[0].recorder, value)
        if extents(mask) == extents(x)[: mask.ndim]:
            return mask, *entries[len(ids) :]
    return key


def _is_by_example(x: Tracer) -> bool:
    """Whether it surely is no table, whose sparse gradients and updates a mask would make dense."""
    op = x.value.node.op
    may_be_table = op in ("Variable", "Identity") or (op == "Input" and x.recorder.parent is not None)
    return not may_be_table and 0 not in x.dims and x.dims[:1] in ((None,), (batch_size(x.recorder.root.graph),))


def _width(entry: Any) -> int:
    """How many axes an entry indexes."""
    if is_array(entry) and entry.dtype == bool:
        return int(entry.ndim)
    return entry is not None and entry is not ...


def ranges_of(x: Array, entries: list[Any]) -> Ranges:
    ranges: list[Any] = []
    for entry, size in zip([e for e in entries if _width(e)], dims(x), strict=True):
        if isinstance(entry, int):
            if size is not None and not -size <= entry < size:
                raise IndexError(f"index {entry} is out of range for an axis of size {size}")
            entry = slice(entry, entry + 1 or None)
        if any(isinstance(n, Tracer) for n in (entry.start, entry.stop, entry.step)):
            raise ValueError("a slice needs fixed bounds; index with start + np.arange(length)")
        is_open = not entry.start and entry.stop is None and entry.step in (None, 1)
        whole = is_open or (size is not None and range(size)[entry] == range(size))
        ranges.append(None if whole else tuple(n and operator.index(n) for n in (entry.start, entry.stop, entry.step)))
    return tuple(ranges)


def basic(x: Array, entries: list[Any]) -> Array:
    ranges = ranges_of(x, entries)
    cut = bind("Slice", x, ranges=ranges) if any(ranges) else np.copy(x)
    sizes = iter(dims(cut))
    shape = [(1 if entry is None else next(sizes), entry) for entry in entries if entry is not ...]
    kept = tuple(size for size, entry in shape if not isinstance(entry, int))
    return reshaped(cut, kept)


def is_basic(x: Array, entries: list[Any]) -> bool:
    if any(map(is_array, entries)):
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
        if is_array(entry) and entry.dtype == bool:
            if not entry.ndim or not fits(dims(entry), dims(x)[axis : axis + entry.ndim]):
                raise IndexError(f"a mask of shape {dims(entry)} does not fit axis {axis} of the shape {dims(x)}")
            x = sized_like(x, entry, "a mask does not fit the array that it indexes", axis)
            if isinstance(entry, Tracer) and all(e is entry or e is ... or e is ALL for e in given):
                return _masked(x, entry, axis)
            if isinstance(entry, Tracer) and not entries and not any(map(is_array, given[1:])):
                return _masked(x, entry, 0)[(ALL, *given[1:])]
            entries += np.nonzero(entry)
        else:
            entries.append(entry)
    # Beside an array, an integer counts as one. Next to each other they stay in place; apart, they go first.
    places = [k for k, entry in enumerate(entries) if is_array(entry) or isinstance(entry, int)]
    together = places == list(range(places[0], places[-1] + 1))
    position = sum(entry is not ... for entry in entries[: places[0]]) if together else 0
    on_axes = list(filter(_width, entries))
    arrays = {k: np.asarray(e) if dims(x)[k] is None and isinstance(e, int) else e for k, e in enumerate(on_axes)}
    ids = {axis: checked(entry, x, axis) for axis, entry in arrays.items() if is_array(entry)}
    rows = _gathered(x, ids)
    rank = rows.ndim - (x.ndim - len(ids))
    axes = iter(range(x.ndim))
    rest = [entry for entry in entries if not _width(entry) or next(axes) not in ids]
    return np.moveaxis(basic(rows, [*[ALL] * rank, *rest]), range(rank), range(position, position + rank))


def _gathered(x: Array, ids: dict[int, Array]) -> Array:
    """`table[ids, field]` reads whole rows and then picks within each, so that the table is still only looked up."""
    axes = list(ids)
    given = isinstance(x, Tracer) and x.value.node.op in ("Variable", "Input", "Identity")  # and not computed
    choices = size_of(tuple(dims(x)[axis] for axis in axes[1:]))
    table, flat, batch = addressed(x, ids)
    if batch or len(axes) == 1 or not given or 0 not in ids or choices is None or choices > _FEW_FIELDS:
        return bind("Gather", table, flat, **batch)
    first, *others = np.broadcast_arrays(*ids.values())
    rank = first.ndim
    rows = np.moveaxis(
        bind("Gather", x, first), [rank + axis - 1 for axis in axes[1:]], range(rank, rank + len(others))
    )
    return reduce(partial(bind, "Gather", batch=rank), others, rows)


def addressed(x: Array, ids: dict[int, Array]) -> tuple[Array, Array, dict[str, int]]:
    """The table, ids and attributes of a Gather that gives the broadcast ids' axes, then the other axes of `x`."""
    rank = len(broadcast_shapes(*map(dims, ids.values())))
    x, indices, batch = np.moveaxis(x, list(ids), range(len(ids))), list(ids.values()), 0
    # x[np.arange(n), labels] picks within each example, so it can stay split by example.
    while batch < min(rank, len(indices) - 1) and _counts_up(indices[batch], dims(x)[batch], rank - batch):
        batch += 1
    flat = indices[batch]
    for axis in range(batch + 1, len(indices)):
        flat = flat * x.shape[axis] + indices[axis]
    if len(indices) > batch + 1:
        x = x.reshape(*dims(x)[:batch], size_of(dims(x)[batch : len(indices)]), *dims(x)[len(indices) :])
    if batch:
        flat = bind("Broadcast", flat, np.broadcast_to(np.False_, dims(x)[:batch] + (1,) * (rank - batch)))
    return x, flat, {"batch": batch} if batch else {}


def _counts_up(ids: Array, size: int | None, rank: int) -> bool:
    shaped = not isinstance(ids, Tracer) and size != 1 and ids.shape == (size, *[1] * (rank - 1))
    return shaped and np.array_equal(ids.ravel(), np.arange(len(ids)))


def _getitem(x: Tracer, key: Any) -> Array:
    entries = entries_of(x, _with_mask(x, key))
    if not is_basic(x, entries):
        return _advanced(x, entries).copy()
    result = basic(x, entries)
    return result.as_view(x, key) if result.ndim else result


@implements(np.take)
def _take(a: Any, indices: Any, axis: int | None = None, *, mode: str = "raise") -> Array:
    a, indices = asarray(a).ravel() if axis is None else asarray(a), _entry(indices)
    axis = normalize_axis_index(axis or 0, a.ndim)
    if mode not in ("raise", "wrap", "clip"):
        raise ValueError(f"there is no mode {mode!r}")
    if mode != "raise":
        indices, size = cast(indices, INDEX), a.shape[axis]
        indices = indices % size if mode == "wrap" else np.clip(indices, 0, size - 1)
    if is_array(indices) and indices.dtype == bool:
        indices = cast(indices, INDEX)
    return a[(*[ALL] * axis, indices)].copy()


@implements(np.take_along_axis)
def _take_along_axis(arr: Any, indices: Any, axis: int | None = -1) -> Array:
    arr, axis = (np.ravel(arr), 0) if axis is None else (operand(arr), axis)
    if arr.ndim != np.ndim(indices):
        raise ValueError("the array and the indices must have the same number of axes")
    ids, axis = checked(operand(indices), arr, axis), normalize_axis_index(axis, arr.ndim)
    if axis and extents(ids)[:axis] == extents(arr)[:axis] and set(dims(ids)[axis + 1 :]) == {1}:  # whole rows
        return bind("Gather", arr, ids.squeeze(tuple(range(axis + 1, arr.ndim))), batch=axis)
    x, ids = np.moveaxis(arr, axis, -1), np.moveaxis(ids, axis, -1)
    if extents(x)[:-1] != extents(ids)[:-1]:
        x, ids = bind("Broadcast", x, ids.sum(-1, keepdims=True)), bind("Broadcast", ids, x.sum(-1, keepdims=True))
    return np.moveaxis(bind("Gather", x, ids, batch=x.ndim - 1), -1, axis)


@implements(np.compress)
def _compress(condition: Any, a: Any, axis: int | None = None) -> Array:
    a, condition = asarray(a).ravel() if axis is None else asarray(a), cast(condition, bool)
    before = [ALL] * normalize_axis_index(axis or 0, a.ndim)
    return a[(*before, slice(dims(condition)[0]))][(*before, condition)]


@implements(np.choose)
def _choose(a: Any, choices: Any) -> Array:
    a, *choices = np.broadcast_arrays(operand(a), *promoted(*choices))
    return _take_along_axis(np.stack(choices, -1), _not_negative(a, len(choices))[..., None], -1)[..., 0]


def _not_negative(ids: Array, size: int) -> Array:
    """Checked ids, among which a negative one is out of range too."""
    return checked(_negatives_beyond(ids, size), np.broadcast_to(False, size))


def _negatives_beyond(ids: Array, size: Any) -> Array:
    ids = cast(ids, INDEX) if ids.dtype.kind in "biu" else ids
    return np.where(ids < 0, ids - size, ids)


@implements(np.nonzero)
def _nonzero(a: Array) -> tuple[Array, ...]:
    mask = cast(a, bool)
    found = unravel(_masked(positions(a), mask, 0), a.shape)
    current().masks[tuple(map(lift, found))] = lift(mask)
    return found


def unravel(flat: Array, shape: Any) -> tuple[Array, ...]:
    """For positions within the shape."""
    found = [flat]
    for size in shape[:0:-1]:
        outer = found[0] // size
        found[:1] = outer, found[0] - outer * size
    return tuple(found[: len(shape)])


@implements(np.ravel_multi_index)
def _ravel_multi_index(multi_index: Any, dims: Any) -> Array:
    places = [_not_negative(operand(ids), size) for ids, size in zip(multi_index, dims, strict=True)]
    return sum(ids * math.prod(dims[k + 1 :]) for k, ids in enumerate(places))


def _add_reduceat(a: Any, indices: Any, axis: int = 0) -> Array:
    rows = np.moveaxis(asarray(a), axis, 0)
    size = rows.shape[0]
    starts = checked(_negatives_beyond(operand(indices), size), rows)
    counts = np.maximum(np.append(starts[1:], size) - starts, 1)  # NumPy gives an empty run its first row
    picked = cast(rows, np.zeros(0, rows.dtype).sum().dtype)[run_positions(starts, counts)]
    return np.moveaxis(bind("SegmentSum", picked, counts), 0, axis)


@implements(np.bincount)
def _bincount(x: Any, weights: Any = None, minlength: int = 0) -> Array:
    if not minlength:
        raise ValueError("give minlength: the size of the result cannot depend on the values")
    ids = _not_negative(operand(x), minlength)
    amounts = np.ones_like(ids) if weights is None else cast(weights, np.float64)
    return bind("Scatter", np.zeros(minlength, amounts.dtype), ids, amounts)


METHODS["__getitem__"] = _getitem
UFUNCS["add.reduceat"] = _add_reduceat
FUNCTIONS.update(
    {
        np.argwhere: lambda a: np.stack(_nonzero(a), -1),
        np.extract: lambda condition, arr: _compress(np.ravel(condition), arr),
        np.flatnonzero: lambda a: _nonzero(a.ravel())[0],
        np.unravel_index: lambda indices, shape: unravel(_not_negative(indices, math.prod(shape)), shape),
    }
)
