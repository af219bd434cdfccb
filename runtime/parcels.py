"""Like arrays in one message travel as one, since each array costs both ends more than a few hundred rows do.

ids 0, rows 0, ids 1, rows 1, ..., loss   ->   loss, all ids, all rows, their lengths
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from sparcel.graph.ir import Value
from sparcel.runtime.rows import Deferred, Rows, every_row, source, split, write_rows

_FEWEST = 4


class Parcels:
    """For the `values` of a Send, or those of its Recv. Only their types count, so both ends agree."""

    def __init__(self, values: Sequence[Value]) -> None:
        alike = defaultdict[Hashable, list[int]](list)
        for k, value in enumerate(values):
            alike[(value.dtype, value.shape[1:]) if value.shape and None not in value.shape[1:] else k].append(k)
        self._groups = [group for group in alike.values() if len(group) >= _FEWEST]
        self._loose = [k for group in alike.values() if len(group) < _FEWEST for k in group]
        sent = [*self._loose, *(k for group in self._groups for k in group)]
        self._places = np.argsort(sent).tolist()

    def pack(self, values: Sequence[Any]) -> Sequence[Any]:
        if not self._groups:
            return values
        groups = [[values[k] for k in group] for group in self._groups]
        lengths = [[part.shape[0] for part in parts] for parts in groups]
        whole = map(_Joined, groups, lengths)
        return [*(values[k] for k in self._loose), *whole, np.concatenate(lengths)]

    def unpack(self, arrays: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        if not self._groups:
            return arrays
        found, lengths = list(arrays[: len(self._loose)]), arrays[-1].tolist()
        for group, whole in zip(self._groups, arrays[len(self._loose) : -1], strict=True):
            found += split(whole, accumulate(lengths[: len(group)], initial=0))
            del lengths[: len(group)]
        return [found[place] for place in self._places]


class _Joined(Deferred):
    def __init__(self, parts: Sequence[Any], lengths: Sequence[int]) -> None:
        self.parts, self.shape, self.dtype = parts, (sum(lengths), *parts[0].shape[1:]), parts[0].dtype

    def write_to(self, target: np.ndarray) -> None:
        if rows := next((part for part in self.parts if type(part) is Rows), None):
            lead = max(1, len(self.shape) - len(rows.row))
            sources = [source(part, lead) for part in self.parts]
            write_rows(every_row(sources), self.shape[lead:], target)
        else:
            np.concatenate(self.parts, out=target)
