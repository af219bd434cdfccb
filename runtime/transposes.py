"""Copies of transposed arrays, by square tiles that are turned in registers.

NumPy reads one element from each cache line, and is slowest where those lines compete for a few cache sets.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from sparcel.runtime import kernels, native
from sparcel.runtime.codegen import addresses, counting, load, new_function, parts, store, word
from sparcel.runtime.lanes import WORD, power_of_two, transposed
from sparcel.runtime.pointers import LINE

_FEWEST_ELEMENTS = {1: 1 << 15, 2: 1 << 15, 4: 1 << 15, 8: 1 << 18}  # by their size; NumPy is as quick with fewer
_FEWEST_LANES, _MOST_LANES = 8, 16


def turned(x: np.ndarray) -> np.ndarray:
    """A contiguous copy of a large transpose. Any other array is given back."""
    if x.size < _FEWEST_ELEMENTS[x.itemsize] or x.strides[-1] in (0, x.itemsize) or x.itemsize not in x.strides:
        return x
    axis = max(range(x.ndim), key=lambda k: x.shape[k] * (x.strides[k] == x.itemsize))
    lanes = power_of_two(min(x.shape[axis], x.shape[-1], _MOST_LANES, LINE // x.itemsize))
    if lanes < _FEWEST_LANES:
        return x
    copy = np.empty(x.shape, x.dtype)
    source, target = (np.moveaxis(array, axis, -2)[None] for array in (x, copy))
    count = math.prod(source.shape[:-2])
    corners = [kernels.strided_rows(id(stack), stack.ndim - 2, count) for stack in (source, target)]
    numbers = np.array([*source.shape[-2:], source.strides[-1], target.strides[-2]])
    _compiled(np.dtype(f"i{x.itemsize}"), lanes)(count, *corners, numbers)
    return copy


@cache
def _compiled(dtype: np.dtype, lanes: int) -> Callable[..., None]:
    """For a stack of matrices. A last tile starts early, and overlaps the one before."""
    b = new_function(3)
    sources, targets, numbers = addresses(b)
    rows, columns, from_step, to_step = (word(b, numbers, WORD(k)) for k in range(4))

    def lines(first: Any, start: Any, step: Any) -> list[Any]:
        return [b.add(first, b.mul(b.add(start, WORD(k)), step)) for k in range(lanes)]

    with counting(b, b.function.args[0]) as matrix:
        source, target = word(b, sources, matrix), word(b, targets, matrix)
        with parts(b, rows, WORD(lanes)) as (_, row), parts(b, columns, WORD(lanes)) as (_, column):
            tile = [load(b, line, row, dtype, lanes) for line in lines(source, column, from_step)]
            for line, part in zip(lines(target, row, to_step), transposed(b, tile), strict=True):
                store(b, part, line, column, dtype)
    b.ret_void()
    return native.compiled(str(b.module), 3)
