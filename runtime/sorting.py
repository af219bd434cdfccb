"""A stable sort's positions, in vector code. NumPy has that only for a sort that is not stable."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from sparcel.graph.jit import jit
from sparcel.graph.types import FULL_FLOATS
from sparcel.runtime.lanes import WORD, spread
from sparcel.runtime.pointers import intrinsic

BLOCK = 32  # entries that are compared at once
_MOST_COUNTED = 64  # entries in a row, each with a bit in one word; the work grows with their square
_FEWEST = 1 << 10  # elements; with fewer, NumPy's stable sort is as quick
_SHORTEST = 8  # entries in a row that pay for making keys


def stable_order(x: np.ndarray) -> np.ndarray:
    """`np.argsort(x, -1, kind="stable")`."""
    if x.dtype in FULL_FLOATS and x.size >= _FEWEST and x.shape[-1] <= _MOST_COUNTED:
        return _counted(np.ascontiguousarray(x).reshape(-1, x.shape[-1])).reshape(x.shape)
    shift, may_gain = x.shape[-1].bit_length(), x.size >= _FEWEST and x.shape[-1] >= _SHORTEST and x.itemsize > 2
    ranks = _ranks(x) if may_gain and x.dtype == np.float32 else x
    if not may_gain or ranks.dtype.kind == "f" or max(-int(ranks.min()), int(ranks.max())) >= 1 << (63 - shift):
        return np.argsort(x, -1, kind="stable")
    keys = ranks.astype(np.int64, order="C")  # each will hold a value and its position
    keys <<= shift
    keys |= np.arange(x.shape[-1])
    keys.sort()
    keys &= (1 << shift) - 1
    return keys


def _ranks(x: np.ndarray) -> np.ndarray:
    """Integers in the order of these floats. Both zeros are equal, and so are all NaNs, which come last."""
    ranks: np.ndarray = (x + 0).view(np.int32)
    ranks ^= (ranks >> 31) & 0x7FFFFFFF
    ranks[np.isnan(x)] = 0x7FFFFFFF
    return ranks


@intrinsic(prefer_literal=True)
def compared(typing: Any, address: Any, relation: Any, value: Any) -> Any:
    """A bit for each entry of the block at `address`, which has the value's type. `relation` is a constant."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        values = spread(builder, args[2], BLOCK)
        block = builder.load(builder.inttoptr(args[0], values.type.as_pointer()), align=1)
        bits = builder.bitcast(builder.fcmp_ordered(relation.literal_value, block, values), ir.IntType(BLOCK))
        return builder.zext(bits, WORD)

    return types.int64(types.int64, relation, value), emit


@intrinsic
def ones(typing: Any, bits: Any) -> Any:
    return types.int64(types.int64), lambda context, builder, signature, args: builder.ctpop(args[0])


@jit
def _counted(rows: np.ndarray) -> np.ndarray:
    """An entry goes after all that are less, and after the earlier ones that are equal."""
    order, row = np.empty(rows.shape, np.int64), np.full(_MOST_COUNTED, np.nan, rows.dtype)
    for number in range(len(rows)):
        end = 0
        for j in range(rows.shape[1]):
            row[j] = rows[number, j]
            end += row[j] == row[j]
        for j in range(rows.shape[1]):
            before = 0
            for first in range(0, rows.shape[1], BLOCK):
                block, earlier = np.int64(row.ctypes.data) + first * row.itemsize, ~(-1 << j) >> first
                before += ones(compared(block, "<", row[j]) | compared(block, "==", row[j]) & earlier)
            order[number, np.uint64(before if row[j] == row[j] else end)] = j
            end += row[j] != row[j]
    return order
