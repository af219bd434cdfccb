"""Large draws, such as dropout's, with no array of their random bits. They equal the reference kernel's."""

import math
from functools import partial

import numpy as np
from numba.extending import register_jitable

from sparcel.graph.alignment import FEWEST_ELEMENTS
from sparcel.graph.initializers import row_blocks
from sparcel.graph.jit import jit
from sparcel.graph.ops.random import GOLDEN, box_muller, mix, random_rows, row_seeds
from sparcel.graph.types import FULL_FLOATS, Shape
from sparcel.runtime.instructions import Fast

_CACHED_ELEMENTS = 1 << 14
_mix = register_jitable(mix)  # its bits are fixed for good, so the kernel cache need not watch its file


@jit
def _fill_uniform(seeds: np.ndarray, values: np.ndarray) -> None:
    digits = np.finfo(values.dtype).nmant + 1
    for k in range(len(seeds)):
        for j in range(values.shape[1]):
            bits = _mix(seeds[k] + np.uint64(j + 1) * GOLDEN)
            values[k, j] = np.int64(bits >> np.uint64(64 - digits)) * 2.0**-digits


@jit
def _fill_halves(seeds: np.ndarray, high: np.ndarray, low: np.ndarray) -> None:
    number = high.dtype.type
    for k in range(len(seeds)):
        for j in range(high.shape[1]):
            bits = _mix(seeds[k] + np.uint64(j + 1) * GOLDEN)
            high[k, j] = (number(np.uint32(bits >> np.uint64(32))) + number(0.5)) * number(2.0**-32)
            low[k, j] = (number(np.uint32(bits)) + number(0.5)) * number(2.0**-32)


def _fill_normal(seeds: np.ndarray, values: np.ndarray) -> None:
    for part in row_blocks(len(values), values.shape[1], _CACHED_ELEMENTS):
        _fill_halves(seeds[part], values[part], angles := np.empty_like(values[part]))
        box_muller(values[part], angles)


def draw(key: np.ndarray, rows: np.ndarray, *, row: Shape, dtype: np.dtype, normal: bool = False) -> np.ndarray:
    if dtype not in FULL_FLOATS or rows.size * math.prod(row) < FEWEST_ELEMENTS:
        return random_rows(key, rows, row=row, dtype=dtype, normal=normal)
    values = np.empty((rows.size, math.prod(row)), dtype)
    (_fill_normal if normal else _fill_uniform)(row_seeds(key, rows), values)
    return values.reshape(rows.shape + row)


FAST = {"Random": Fast(lambda node: partial(draw, **node.attrs))}
