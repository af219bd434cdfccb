"""Arrays as one block of bytes, and the list of dtypes and shapes that reads them back without a copy."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sparcel.graph.types import DTYPES

Layout = list[tuple[int, Sequence[int], int]]  # each array's dtype number, shape and offset
ALIGNMENT = 64
_DTYPES = list(DTYPES.values())
_NUMBERS = {dtype: k for k, dtype in enumerate(_DTYPES)}


def lay_out(arrays: Sequence[Any]) -> tuple[Layout, int]:
    layout: Layout = []
    size = 0
    for array in arrays:
        layout.append((_NUMBERS[array.dtype], array.shape, size))
        size += -(-array.nbytes // ALIGNMENT) * ALIGNMENT
    return layout, size


def views(block: Any, layout: Layout) -> list[np.ndarray]:
    return [np.ndarray(shape, _DTYPES[dtype], block, offset) for dtype, shape, offset in layout]


def write(block: Any, layout: Layout, arrays: Sequence[Any]) -> None:
    for view, array in zip(views(block, layout), arrays, strict=True):
        if hasattr(array, "write_to"):  # looked-up rows go straight from their table
            array.write_to(view)
        else:
            view[...] = array


def packed(layout: Layout, size: int, arrays: Sequence[Any]) -> bytearray:
    block = bytearray(size)
    write(block, layout, arrays)
    return block


def spelled_out(arrays: Sequence[Any]) -> list[Any]:
    """Arrays as plain values, which is quicker than a block while they are small."""
    return [(_NUMBERS[array.dtype], array.shape, array.tobytes()) for array in arrays]


def read_back(spelled: Sequence[Any]) -> list[np.ndarray]:
    return [np.ndarray(shape, _DTYPES[dtype], bytearray(data)) for dtype, shape, data in spelled]
