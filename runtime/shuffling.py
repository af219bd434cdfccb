"""A shuffled batch of an array or a Ragged. NumPy would wait for memory at each example."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from sparcel.graph.jit import jit
from sparcel.graph.ragged import Ragged
from sparcel.graph.types import is_supported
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
def _joined_runs(first: int, rows: int, size: int, bounds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The bytes and lengths of the runs with these `bounds`, among `rows` of `size` bytes from the address `first`."""
    starts, lengths, total = bounds[:, 0], np.empty(len(bounds), np.int64), 0
    for k in range(len(starts)):
        lengths[k] = bounds[k, 1] - starts[k]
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
    return found, lengths


def taker(x: np.ndarray | Ragged) -> Callable[[np.ndarray], Any]:
    """`x.__getitem__`, for arrays of positions."""
    if not isinstance(x, Ragged):
        return _row_taker(x) if _lies_by_row(x) else x.__getitem__
    return _run_taker(x) if _lies_by_row(x.values) and x.values.flags.c_contiguous else x.__getitem__


def _row_taker(x: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    size, shape = x[:1].nbytes, (-1, *x.shape[1:])
    return lambda examples: _rows(address_of(x), len(x), x.strides[0], size, examples).view(x.dtype).reshape(shape)


def _run_taker(x: Ragged) -> Callable[[np.ndarray], Ragged]:
    values, take_bounds = x.values, _row_taker(sliding_window_view(x._bounds, 2))
    size, shape = values[:1].nbytes, (-1, *values.shape[1:])

    def take(examples: np.ndarray) -> Ragged:
        found, lengths = _joined_runs(address_of(values), len(values), size, take_bounds(examples))
        return Ragged._of(found.view(values.dtype).reshape(shape), lengths)

    return take


def _lies_by_row(x: np.ndarray) -> bool:
    is_plain = type(x) in (np.ndarray, np.memmap) and is_supported(x.dtype)
    return is_plain and x.size > 0 and x[:1].flags.c_contiguous
