"""Lists of differing lengths, as a leaf of a batch."""

from __future__ import annotations

from typing import Any

import numpy as np

from sparcel.graph.errors import StepError
from sparcel.graph.tracer import Tracer
from sparcel.graph.types import INDEX, Array


class Ragged:
    """Example `k` holds `values[offsets[k]:offsets[k + 1]]`. A new total length causes no new trace."""

    values: Array
    lengths: Array

    def __init__(self, values: Any, offsets: Any) -> None:
        self.values = values if isinstance(values, Tracer) else np.asarray(values)
        if isinstance(values, (list, tuple)) and not values:
            self.values = np.zeros(0, INDEX)
        if isinstance(offsets, Tracer):
            self.lengths = (offsets[1:] - offsets[:-1]).astype(INDEX)
            return
        offsets = np.asarray(offsets)
        if offsets.ndim != 1 or not offsets.size or offsets.dtype.kind not in "iu" or not self.values.ndim:
            raise StepError("Ragged takes an array of values, and a vector of batch + 1 integer offsets")
        total = offsets[-1] if isinstance(values, Tracer) else len(self.values)
        if offsets[0] != 0 or offsets[-1] != total or (offsets[1:] < offsets[:-1]).any():
            raise StepError(f"Ragged offsets must rise from 0 to the number of values, {total}; got {offsets}")
        self.lengths = np.diff(offsets.astype(INDEX))

    @classmethod
    def _of(cls, values: Array, lengths: Array) -> Ragged:
        ragged = cls.__new__(cls)
        ragged.values, ragged.lengths = values, lengths
        return ragged

    @property
    def offsets(self) -> Array:
        return np.concatenate([np.zeros(1, INDEX), np.cumsum(self.lengths)])

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, examples: Any) -> Any:
        """One example's values, or the examples at a slice or an array of positions."""
        starts, lengths = self.offsets[:-1][examples], self.lengths[examples]
        if not np.ndim(lengths):
            return self.values[starts : starts + lengths]
        shifts = np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)
        return Ragged._of(self.values[shifts + np.arange(len(shifts))], lengths)

    def __repr__(self) -> str:
        return f"Ragged({self.values!r}, lengths={self.lengths!r})"
