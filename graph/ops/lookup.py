"""Reading and adding rows by position, and runs of rows by count.

Ids reach these ops through `CheckIds`, as int64 within the table. The id -1 then means no row:
it reads zeros and takes no gradient, which serves both padding and rows that another shard holds.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from sparcel.graph.errors import StepError
from sparcel.graph.ops.elementwise import broadcast_axes
from sparcel.graph.ops.movement import all_but, positions, rows_of
from sparcel.graph.ops.reduction import limits
from sparcel.graph.registry import Axes, define, each
from sparcel.graph.sparse import SparseRows
from sparcel.graph.tracer import asarray, bind, dims
from sparcel.graph.types import INDEX, Array, Shape, Type, Typed, common_size, fits, type_of

NO_ROW = -1
SEGMENTS = ("SegmentSum", "SegmentMax")
MOST_ROWS = 1 << 56  # more would overflow a sum of counts, and NumPy would then write past its result


def _checked_type(ids: Typed, size: Typed, *, padding: int | None = None) -> Type:
    if ids.dtype.kind not in "iu":
        raise ValueError(f"ids must be integers, but these are {ids.dtype}")
    return Type(ids.shape, INDEX)


def check_ids(ids: np.ndarray, size: np.ndarray, *, padding: int | None = None) -> np.ndarray:
    count = int(size)
    real = ids if padding is None else ids[ids != padding]
    low, high = (int(real.min()), int(real.max())) if real.size else (0, -1)
    if low < -count or high >= count:
        raise StepError(f"index {low if low < -count else high} is out of range for {count} rows")
    checked = np.asarray(ids).astype(INDEX, order="C", copy=False)
    if low < 0:
        checked = np.where(checked < 0, checked + count, checked)
    return checked if padding is None else np.where((ids == padding) | (checked == padding), NO_ROW, checked)


define("CheckIds", _checked_type, check_ids, axes=lambda ids, size, **_: broadcast_axes(ids, size), view=True)


def gathered_shape(x: Typed, ids: Typed, batch: int = 0) -> Shape:
    if ids.dtype != INDEX or len(x.shape) <= batch or not fits(x.shape[:batch], ids.shape[:batch]):
        raise ValueError(f"ids of type {type_of(ids)} cannot index an array of shape {x.shape}")
    return ids.shape + x.shape[batch + 1 :]


def _lookup_labels(x: Typed, ids: Typed, batch: int) -> tuple[list[object], list[object], list[object]]:
    lead: list[object] = [*range(len(ids.shape))]
    row = [("row", k) for k in range(len(x.shape) - batch - 1)]
    return [*lead[:batch], "id", *row], lead, [*lead, *row]


def flat_ids(shape: Shape, ids: np.ndarray, batch: int) -> np.ndarray:
    """Positions among the rows of all batch entries together."""
    if shape[:batch] != ids.shape[:batch]:
        raise ValueError(f"ids of shape {ids.shape} cannot index an array of shape {shape}")
    if not batch:
        return ids.reshape(-1)
    first = np.arange(math.prod(shape[:batch]))[:, None] * shape[batch]
    ids = rows_of(ids, batch)
    flat = ids + first
    return (np.where(ids < 0, NO_ROW, flat) if ids.min(initial=0) < 0 else flat).reshape(-1)


def stacked(x: np.ndarray, lead: int) -> np.ndarray:
    """`x` with its first `lead` axes as one."""
    return x.reshape(math.prod(x.shape[:lead]), *x.shape[lead:])


def axis_in_memory(x: np.ndarray) -> int:
    """Where the first axis stood before a transpose. A result that keeps it there is contiguous once turned back."""
    return sum(stride > x.strides[0] > 0 for stride in x.strides[1:])


def gather(x: np.ndarray, ids: np.ndarray, *, batch: int = 0) -> np.ndarray:
    """`x[ids]`, taken separately for each entry of the first `batch` axes, which the two share."""
    if not ids.ndim and ids >= 0:  # a round of a loop
        return x[ids].copy()
    flat, rows = flat_ids(x.shape, ids, batch), stacked(x, batch + 1)
    if flat.min(initial=0) < 0:
        found, real = np.zeros((len(flat), *rows.shape[1:]), x.dtype), flat >= 0
        found[real] = rows[flat[real]]
    elif rows.flags.c_contiguous:
        found = rows.take(flat, 0)
    elif (axis := axis_in_memory(rows)) and (turned := np.moveaxis(rows, 0, axis)).flags.c_contiguous:
        found = np.moveaxis(turned.take(flat, axis), axis, 0)
    else:
        found = rows[flat]
    return found.reshape(ids.shape + x.shape[batch + 1 :])


def gather_gradient(g: Array, y: Array, x: Array, ids: Array, batch: int = 0) -> Array:
    if batch or None in dims(x):
        return bind("Scatter", x, ids, g, batch=batch)
    return SparseRows._of([(ids, g)], x)


def _gather_axes(x: Typed, ids: Typed, *, batch: int = 0) -> Axes:
    table, lead, rows = _lookup_labels(x, ids, batch)
    return Axes([table, lead], [rows], ids=(1, "id"))


define(
    "Gather",
    lambda x, ids, *, batch=0: Type(gathered_shape(x, ids, batch), x.dtype),
    gather,
    gradient=each(gather_gradient, None),
    axes=_gather_axes,
)


def _scatter_type(like: Typed, ids: Typed, rows: Typed, *, batch: int = 0) -> Type:
    if not fits(rows.shape, gathered_shape(like, ids, batch)):
        raise ValueError(f"rows of shape {rows.shape} do not match ids of shape {ids.shape}")
    return Type(like.shape, rows.dtype)


def scatter(like: np.ndarray, ids: np.ndarray, rows: np.ndarray, *, batch: int = 0) -> np.ndarray:
    """Zeros in the shape of `like`, with `rows` added at `ids`."""
    distinct, sums = merge_rows(flat_ids(like.shape, ids, batch), rows_of(rows, ids.ndim))
    result = np.zeros(like.shape, rows.dtype)
    rows_of(result, batch + 1)[distinct] = sums
    return result


def _scatter_axes(like: Typed, ids: Typed, rows: Typed, *, batch: int = 0) -> Axes:
    labels = _lookup_labels(like, ids, batch)
    return Axes(labels, labels[:1], ids=(1, "id"))


define(
    "Scatter",
    _scatter_type,
    scatter,
    gradient=each(None, None, lambda g, y, like, ids, rows, batch=0: bind("Gather", g, ids, batch=batch)),
    axes=_scatter_axes,
    shape_only=(0,),
)


def _scatter_max(like: np.ndarray, ids: np.ndarray, rows: np.ndarray, *, batch: int = 0) -> np.ndarray:
    """The lowest value in the shape of `like`, with the largest of `rows` at `ids`."""
    flat, result = flat_ids(like.shape, ids, batch), np.full(like.shape, limits(rows.dtype)[0], rows.dtype)
    np.maximum.at(rows_of(result, batch + 1), flat[flat >= 0], rows_of(rows, ids.ndim)[flat >= 0])
    return result


def _to_largest(g: Array, y: Array, rows: Array, spread: Callable[..., Array], add: Callable[..., Array]) -> Array:
    """Ties share a group's gradient. `spread` gives each row its group's entry, and `add` sums each group."""
    best = (rows == spread(y)).astype(rows.dtype)
    return best * spread(g / np.maximum(add(best), 1))


def _scatter_max_gradient(g: Array, y: Array, like: Array, ids: Array, rows: Array, batch: int = 0) -> Array:
    add = partial(bind, "Scatter", like, ids, batch=batch)
    return _to_largest(g, y, rows, lambda groups: bind("Gather", groups, ids, batch=batch), add)


define(
    "ScatterMax",
    _scatter_type,
    _scatter_max,
    gradient=each(None, None, _scatter_max_gradient),
    axes=lambda *inputs, batch=0: replace(_scatter_axes(*inputs, batch=batch), reducer="Maximum"),
    shape_only=(0,),
)


def segment_sum(x: np.ndarray, counts: np.ndarray, *, mean: bool = False) -> np.ndarray:
    """The sum or the mean of each run of `counts[k]` rows. An empty run gives zeros."""
    sums, filled = np.zeros((len(counts), *x.shape[1:]), _runs_dtype(x, mean)), counts > 0
    wide = np.float64 if sums.dtype.kind == "f" else x.dtype  # a long float32 sum drifts
    totals = np.add.reduceat(x, _starts(x, counts)[filled], 0, wide)
    sums[filled] = _shares(totals, counts[filled]) if mean else totals
    return sums


def segment_max(x: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The largest of each run of `counts[k]` rows. An empty run gives the lowest value."""
    largest, filled = np.full((len(counts), *x.shape[1:]), limits(x.dtype)[0], x.dtype), counts > 0
    largest[filled] = np.maximum.reduceat(x, _starts(x, counts)[filled])
    return largest


def _starts(x: np.ndarray, counts: np.ndarray) -> np.ndarray:
    if counts.sum() != len(x) or (counts < 0).any():
        raise StepError(f"runs of {counts.sum()} rows in all do not cover {len(x)} rows")
    return np.cumsum(counts) - counts


def repeat(x: np.ndarray, counts: np.ndarray, *, mean: bool = False) -> np.ndarray:
    """Each row `counts[k]` times. For the gradient of a `mean`, it is shared among them."""
    if counts.sum(dtype=float) >= MOST_ROWS:
        raise StepError("the counts ask for more rows than any memory holds")
    return np.repeat(_shares(x, counts) if mean else x, counts, 0)


def _shares(rows: np.ndarray, counts: np.ndarray) -> np.ndarray:
    return (rows.T / np.maximum(counts, 1)).T.astype(_runs_dtype(rows, True), order="C")


def _runs_dtype(x: Typed, mean: bool) -> np.dtype:
    return np.result_type(x.dtype, 1.0) if mean else x.dtype


def _runs_type(x: Typed, counts: Typed, size: int | None, mean: bool = False) -> Type:
    if not x.shape or len(counts.shape) != 1 or counts.dtype != INDEX:
        raise ValueError(f"{type_of(counts)} cannot count runs of rows in an array of shape {x.shape}")
    return Type((size, *x.shape[1:]), _runs_dtype(x, mean))


def _repeat_type(x: Typed, counts: Typed, **attrs: bool) -> Type:
    common_size(x.shape[0], counts.shape[0])
    return _runs_type(x, counts, None, **attrs)


def _runs_axes(x: Typed, counts: Typed, **_: bool) -> Axes:
    return Axes([all_but(x), [0]], [all_but(x)], counts=1)


def _segment_max_gradient(g: Array, y: Array, x: Array, counts: Array) -> Array:
    return _to_largest(g, y, x, lambda runs: bind("Repeat", runs, counts), lambda x: bind("SegmentSum", x, counts))


define(
    "SegmentMax",
    lambda x, counts: _runs_type(x, counts, counts.shape[0]),
    segment_max,
    gradient=each(_segment_max_gradient, None),
    axes=_runs_axes,
)
define(
    "SegmentSum",
    lambda x, counts, **attrs: _runs_type(x, counts, counts.shape[0], **attrs),
    segment_sum,
    gradient=each(lambda g, y, x, counts, **attrs: bind("Repeat", g, counts, **attrs), None),
    axes=_runs_axes,
)
define(
    "Repeat",
    _repeat_type,
    repeat,
    gradient=each(lambda g, y, x, counts, **attrs: bind("SegmentSum", g, counts, **attrs), None),
    axes=_runs_axes,
)


def run_positions(starts: Array, counts: Array) -> Array:
    """Those of `counts[k]` rows from `starts[k]` on, run after run."""
    shifts = bind("Repeat", starts - (np.cumsum(counts) - counts), counts)
    return shifts + positions(asarray(shifts))


def merged_types(*pairs: Typed, ordered: bool = True) -> list[Type]:
    ids, rows = pairs[0::2], pairs[1::2]
    kinds = {(r.shape[len(i.shape) :], r.dtype) for i, r in zip(ids, rows, strict=True)}
    matched = all(i.dtype == INDEX and fits(i.shape, r.shape[: len(i.shape)]) for i, r in zip(ids, rows, strict=True))
    if len(kinds) != 1 or not matched:
        raise ValueError("it needs pairs of int64 ids and their rows, all rows of one shape and dtype")
    row, dtype = kinds.pop()
    return [Type((None,), INDEX), Type((None, *row), dtype)]


def merge_rows(*pairs: np.ndarray, ordered: bool = True) -> tuple[np.ndarray, np.ndarray]:
    """The distinct ids of some (ids, rows) pairs, and the sum of each one's rows. Sorted, if `ordered`."""
    ids = np.concatenate([part.reshape(-1) for part in pairs[0::2]])
    flat = [r.reshape(i.size, *r.shape[i.ndim :]) for i, r in zip(pairs[0::2], pairs[1::2], strict=True)]
    order = np.argsort(ids, kind="stable")[np.count_nonzero(ids < 0) :]
    distinct, counts = np.unique(ids[order], return_counts=True)
    return distinct, segment_sum(np.concatenate(flat)[order], counts)


def _merge_gradient(gs: list[Array], ys: list[Array], xs: list[Array], wanted: list[bool], **_: bool) -> list[Array]:
    return [bind("Gather", gs[1], bind("Find", ys[0], xs[k - 1])) if want else None for k, want in enumerate(wanted)]


def find(distinct: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """Where each id first stands among the `distinct` ones, or NO_ROW. They may repeat, and be any integers."""
    if not len(distinct):
        return np.full(ids.shape, NO_ROW)
    order = np.argsort(distinct, kind="stable")
    found = order[np.searchsorted(distinct, ids, sorter=order).clip(max=len(distinct) - 1)]
    return np.where(distinct[found] == ids, found, NO_ROW)


define("MergeRows", merged_types, merge_rows, gradient=_merge_gradient, several=True)
define("Find", lambda distinct, ids: type_of(ids), find, shaped_like=1)
