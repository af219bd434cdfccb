"""Lists of differing lengths, as a leaf of a batch."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np

from sparcel.graph.errors import StepError
from sparcel.graph.recorder import refuse
from sparcel.graph.tracer import Tracer, lift
from sparcel.graph.types import INDEX, Array


def is_missing(value: Any) -> bool:
    return value is None or (isinstance(value, float) and value != value) or type(value).__name__ == "NAType"


def from_values(values: list[Any]) -> np.ndarray:
    """Numbers beside text stay as they are. NumPy would spell them out, and so make ids of "nan" and "7.0"."""
    array = np.array(values, INDEX if not values else object if isinstance(values[0], str) else None)
    return np.array(values, object) if array.dtype.kind == "U" else array


class Ragged:
    """Example `k` holds `values[offsets[k]:offsets[k + 1]]`. A new total length causes no new trace."""

    values: Array
    lengths: Array

    def __init__(self, values: Any, offsets: Any) -> None:
        self.values = values if isinstance(values, Tracer) else np.asarray(values)
        if isinstance(values, (list, tuple)) and not values:
            self.values = np.zeros(0, INDEX)
        if isinstance(offsets, Tracer):
            self.lengths = np.diff(offsets).astype(INDEX)
            return
        offsets = np.asarray(offsets)
        if offsets.ndim != 1 or not offsets.size or offsets.dtype.kind not in "iu" or not self.values.ndim:
            raise StepError("Ragged takes an array of values, and a vector of batch + 1 integer offsets")
        total = offsets[-1] if isinstance(values, Tracer) else len(self.values)
        if offsets[0] != 0 or offsets[-1] != total or (offsets[1:] < offsets[:-1]).any():
            raise StepError(f"Ragged offsets must rise from 0 to the number of values, {total}; got {offsets}")
        self.lengths = np.diff(offsets.astype(INDEX))

    @classmethod
    def from_lists(cls, lists: Iterable[Any]) -> Ragged:
        """From a list, tuple or array for each example. `None`, NaN or pandas' `NA` is an empty one."""
        lists = [() if is_missing(each) else each for each in lists]
        for each in lists:
            if not (isinstance(each, (list, tuple, range)) or (isinstance(each, np.ndarray) and each.ndim)):
                raise StepError(f"Ragged.from_lists takes a list for each example, and {each!r:.60} is not one")
        filled = [each for each in lists if len(each)]  # an empty list has no dtype of its own
        try:
            if filled and isinstance(filled[0], np.ndarray):
                values = np.concatenate(filled)
            else:
                values = from_values(list(chain.from_iterable(filled)))
        except ValueError as error:
            raise StepError(f"the values of a Ragged must all have one shape: {error}") from None
        return cls._of(values, np.fromiter(map(len, lists), INDEX, len(lists)))

    @classmethod
    def from_arrow(cls, lists: Any) -> Ragged:
        """From an Arrow list array, which may be chunked or sliced. A null list is an empty one."""
        if hasattr(lists, "chunks"):
            lists = lists.combine_chunks()
        if not hasattr(lists, "value_lengths"):
            raise StepError(
                f"Ragged.from_arrow takes an Arrow array of lists, not {getattr(lists, 'type', lists)!s:.60}"
            )
        values = lists.flatten()
        if values.null_count:
            raise StepError(f"{values.null_count} of the values in these lists are null; drop or fill them")
        lengths = lists.value_lengths().fill_null(0).to_numpy().astype(INDEX)
        return cls._of(np.zeros(0, INDEX) if values.type == "null" else values.to_numpy(zero_copy_only=False), lengths)

    @classmethod
    def _of(cls, values: Array, lengths: Array) -> Ragged:
        ragged = cls.__new__(cls)
        ragged.values, ragged.lengths = values, lengths
        return ragged

    @property
    def offsets(self) -> Array:
        """Where each example's values start, and then where the last one's end."""
        offsets: Array = np.concatenate([np.zeros(1, INDEX), np.cumsum(self.lengths)])
        if isinstance(offsets, Tracer) and self.lengths.dtype == INDEX:
            offsets.recorder.lengths[offsets.value] = lift(self.lengths)
        return offsets

    @cached_property
    def _bounds(self) -> Array:
        """The offsets, kept so that cutting a batch costs what the batch holds."""
        return self.offsets

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "lengths":
            vars(self).pop("_bounds", None)
        super().__setattr__(name, value)

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, examples: Any) -> Any:
        """One example's values, or the examples at a slice or an array of positions."""
        starts, lengths = self._bounds[:-1][examples], self.lengths[examples]
        if not np.ndim(lengths):
            if isinstance(lengths, Tracer):  # which is also how NumPy would read it as an array
                raise refuse(
                    "a traced Ragged is not an array, nor a list of them; pool its rows with sp.nn.bag(table, ragged), "
                    "or use its .values and .lengths"
                )
            return self.values[starts : starts + lengths]
        if isinstance(examples, slice) and examples.step is None and type(starts) is np.ndarray and len(starts):
            return Ragged._of(self.values[starts[0] : starts[-1] + lengths[-1]].copy(), lengths)
        shifts = np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)
        return Ragged._of(self.values[shifts + np.arange(len(shifts))], lengths)

    def __repr__(self) -> str:
        return f"Ragged({self.values!r}, lengths={self.lengths!r})"
