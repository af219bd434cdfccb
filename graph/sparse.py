"""The gradient of a table that was looked up: rows at some indices, and zeros elsewhere."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from sparcel.graph import tree
from sparcel.graph.recorder import Recorder, active, scope
from sparcel.graph.tracer import bind, dims, operand
from sparcel.graph.types import Array, Shape

Pair = tuple[Array, Array]
GRADIENTS = "gradients/"  # the names of their nodes start with this


class SparseRows(NDArrayOperatorsMixin):
    """A table-shaped value that is zero outside the rows at `indices`.

    Sums of these, and products with a scalar, stay sparse. Any other use makes it dense.
    """

    _handles_tracers = True
    _pairs: tuple[Pair, ...]  # unmerged, so that a sum costs nothing
    _like: Array  # the table, of which only the shape and the split matter
    _kept: tuple[Recorder | None, Sequence[Array]] | None = None

    def __init__(self, indices: Array, values: Array, shape: Shape) -> None:
        values = operand(values)
        self._pairs = ((bind("CheckIds", operand(indices), shape[0]), values),)
        self._like = np.broadcast_to(np.zeros((), values.dtype), shape)

    @classmethod
    def _of(cls, pairs: Sequence[Pair], like: Array) -> SparseRows:
        rows = cls.__new__(cls)
        empty = (np.zeros(0, np.int64), np.zeros((0, *dims(like)[1:]), like.dtype))
        rows._pairs, rows._like = tuple(pairs) or (empty,), like
        return rows

    @property
    def shape(self) -> Shape:
        """The table's."""
        return dims(self._like)

    @property
    def dtype(self) -> np.dtype:
        """That of the rows."""
        return self._pairs[0][1].dtype

    @property
    def indices(self) -> Array:
        """Sorted and distinct."""
        return self._merged[0]

    @property
    def values(self) -> Array:
        """The row at each of `indices`."""
        return self._merged[1]

    @property
    def _merged(self) -> Sequence[Array]:
        """Kept for the trace that made it, since another branch cannot use it."""
        if self._kept is None or self._kept[0] is not active():
            self._kept = active(), bind("MergeRows", *flat_pairs(self))
        return self._kept[1]

    def astype(self, dtype: Any) -> SparseRows:
        """The same rows in another dtype."""
        return map_rows(lambda rows: rows.astype(dtype), self)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(dense(self), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, out: Any = None, **kwargs: Any) -> Any:
        sparse = [isinstance(arg, SparseRows) for arg in args]
        if out is not None and not isinstance(out[0], SparseRows):
            kwargs["out"] = out
        if method == "__call__" and not kwargs:
            if ufunc in (np.add, np.subtract) and all(sparse) and args[0].shape == args[1].shape:
                dtype = np.result_type(args[0].dtype, args[1].dtype)
                first, second = args[0].astype(dtype), (args[1] if ufunc is np.add else -args[1]).astype(dtype)
                return SparseRows._of(first._pairs + second._pairs, self._like)
            scalars = all(arg is self or (not flag and not dims(arg)) for arg, flag in zip(args, sparse, strict=True))
            linear = ufunc in (np.negative, np.multiply) or (ufunc is np.divide and sparse[0])
            if linear and scalars and sum(sparse) == 1:
                return map_rows(lambda rows: ufunc(*(rows if arg is self else arg for arg in args)), self)
            if ufunc is np.add and any(type(arg) is int and arg == 0 for arg in args):  # as `sum` starts
                return self
        return getattr(ufunc, method)(*map(dense, args), **kwargs)

    def __array_function__(self, func: Callable[..., Any], types: Any, args: Any, kwargs: Any) -> Any:
        return func(*tree.map_leaves(dense, args), **tree.map_leaves(dense, kwargs))

    def __len__(self) -> int:
        return int(self.shape[0])

    def __getitem__(self, key: Any) -> Array:
        return dense(self)[key]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"SparseRows has no attribute {name!r}")
        return getattr(dense(self), name)

    def __repr__(self) -> str:
        return f"SparseRows(shape={self.shape}, dtype={self.dtype})"


def flat_pairs(x: SparseRows) -> list[Array]:
    """ids, rows, ids, rows, ..., as the ops on pairs take them."""
    return [part for pair in x._pairs for part in pair]


def from_flat_pairs(parts: Sequence[Array], like: Array) -> SparseRows:
    return SparseRows._of(list(zip(parts[0::2], parts[1::2], strict=True)), like)


def map_rows(linear: Callable[[Array], Array], x: SparseRows) -> SparseRows:
    return SparseRows._of([(ids, linear(rows)) for ids, rows in x._pairs], x._like)


def dense(x: Any) -> Array:
    if not isinstance(x, SparseRows):
        return x
    with scope(prefix=GRADIENTS):
        return reduce(np.add, [bind("Scatter", x._like, ids, rows) for ids, rows in x._pairs])


def stored_values(x: Array) -> Array:
    """The entries that may be nonzero, each once and in no set order: enough for a norm."""
    return bind("MergeRows", *flat_pairs(x), ordered=False)[1] if isinstance(x, SparseRows) else x
