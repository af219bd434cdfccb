"""A shuffled batch of an array or a Ragged. NumPy would wait for memory at each example."""

import numpy as np

from sparcel.graph.jit import jit
from sparcel.graph.ragged import Ragged
from sparcel.graph.types import INDEX, is_supported
from sparcel.runtime.native import address_of
from sparcel.runtime.pointers import copy_bytes, copy_row, later_row, look_ahead, prefetch


@jit
def _rows(first: int, rows: int, stride: int, size: int, examples: np.ndarray) -> np.ndarray:
    """The bytes of some of so many `rows`, which have `size` bytes and lie `stride` apart from the address `first`."""
    addresses, within = np.empty(len(examples), np.int64), True
    for k in range(len(examples)):
        row = examples[k] + rows if examples[k] < 0 else examples[k]
        addresses[k] = first + row * stride
        within &= bool(np.uint64(row) < np.uint64(rows))
    if not within:
        raise IndexError("the leaves of the data no longer have the same number of examples")
    found, ahead = np.empty(len(examples) * size, np.uint8), look_ahead(size)
    to = np.int64(found.ctypes.data)
    for k in range(len(examples)):
        copy_row(to + k * size, addresses[k], addresses[later_row(k, ahead, len(examples))], size)
    return found


@jit
def _joined_runs(first: int, rows: int, size: int, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The bytes of some runs, among so many `rows` of `size` bytes from the address `first`."""
    total = 0
    for k in range(len(starts)):
        if min(starts[k], lengths[k]) < 0 or starts[k] + lengths[k] > rows:
            raise IndexError("a Ragged's lengths do not fit its values")
        total += lengths[k]
    found, ahead = np.empty(total * size, np.uint8), look_ahead(total * size // max(len(starts), 1))
    to = np.int64(found.ctypes.data)
    for k in range(len(starts)):
        later = later_row(k, ahead, len(starts))
        prefetch(first + starts[later] * size)
        prefetch(first + (starts[later] * 2 + lengths[later]) * size // 2)
        prefetch(first + (starts[later] + lengths[later]) * size - 1)
        copy_bytes(to, first + starts[k] * size, lengths[k] * size)
        to += lengths[k] * size
    return found


def take(x: np.ndarray | Ragged, examples: np.ndarray) -> np.ndarray | Ragged:
    """`x[examples]`."""
    return _take_runs(x, examples) if isinstance(x, Ragged) else _take_rows(x, examples)


def _take_runs(x: Ragged, examples: np.ndarray) -> Ragged:
    values = x.values
    if not (_lies_by_row(values) and values.flags.c_contiguous):
        return x[examples]
    bounds = _rows(address_of(x._bounds), len(x._bounds) - 1, INDEX.itemsize, 2 * INDEX.itemsize, examples).view(INDEX)
    starts, lengths = bounds[0::2], bounds[1::2] - bounds[0::2]
    found = _joined_runs(address_of(values), len(values), values[:1].nbytes, starts, lengths)
    return Ragged._of(found.view(values.dtype).reshape(-1, *values.shape[1:]), lengths)


def _take_rows(x: np.ndarray, examples: np.ndarray) -> np.ndarray:
    if not _lies_by_row(x):
        return x[examples]
    found = _rows(address_of(x), len(x), x.strides[0], x[:1].nbytes, examples)
    return found.view(x.dtype).reshape(-1, *x.shape[1:])


def _lies_by_row(x: np.ndarray) -> bool:
    is_plain = type(x) in (np.ndarray, np.memmap) and is_supported(x.dtype)
    return is_plain and x.size > 0 and x[:1].flags.c_contiguous
