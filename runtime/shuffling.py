"""A shuffled batch of a Ragged. NumPy would index each value, and wait for memory at each example."""

import numpy as np

from sparcel.graph.jit import jit
from sparcel.graph.ragged import Ragged
from sparcel.graph.types import is_supported
from sparcel.runtime.native import address_of
from sparcel.runtime.pointers import copy_bytes, later_row, prefetch

_AHEAD = 12  # runs


@jit
def _joined_runs(first: int, rows: int, size: int, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The bytes of some runs, among so many `rows` of `size` bytes from the address `first`."""
    total = 0
    for k in range(len(starts)):
        if min(starts[k], lengths[k]) < 0 or starts[k] + lengths[k] > rows:
            raise IndexError("a Ragged's lengths do not fit its values")
        total += lengths[k]
    found = np.empty(total * size, np.uint8)
    to = np.int64(found.ctypes.data)
    for k in range(len(starts)):
        later = later_row(k, _AHEAD, len(starts))
        prefetch(first + starts[later] * size)
        prefetch(first + (starts[later] + lengths[later]) * size - 1)
        copy_bytes(to, first + starts[k] * size, lengths[k] * size)
        to += lengths[k] * size
    return found


def take(ragged: Ragged, examples: np.ndarray) -> Ragged:
    """`ragged[examples]`."""
    values = ragged.values
    if not (values.size and values.flags.c_contiguous and is_supported(values.dtype)):
        return ragged[examples]
    starts, lengths = ragged._starts.take(examples), ragged.lengths.take(examples)
    found = _joined_runs(address_of(values), len(values), values.nbytes // len(values), starts, lengths)
    return Ragged._of(found.view(values.dtype).reshape(-1, *values.shape[1:]), lengths)
