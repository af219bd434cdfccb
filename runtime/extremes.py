"""The largest rows at each id. As in NumPy, NaN is larger than any number."""

import math
from typing import Any

import numpy as np

from sparcel.graph.alignment import is_large
from sparcel.graph.ir import Node
from sparcel.graph.jit import jit
from sparcel.graph.ops.reduction import limits
from sparcel.runtime.halves import for_dtype
from sparcel.runtime.instructions import Fast, Kernel
from sparcel.runtime.kernels import Vector
from sparcel.runtime.lookups import scatter_targets
from sparcel.runtime.pointers import later_row, look_ahead, pointer, prefetch
from sparcel.runtime.rows import as_rows


@jit
def _raise_to(addresses: Vector, targets: Vector, largest: np.ndarray) -> None:
    first, size = np.int64(largest.ctypes.data), largest.shape[1] * largest.itemsize
    ahead = look_ahead(size)
    for k in range(len(addresses)):
        to, row = pointer(first + targets[k] * size, largest.dtype), pointer(addresses[k], largest.dtype)
        later = addresses[later_row(k, ahead, len(addresses))]
        prefetch(later)
        prefetch(later + size - 1)
        for j in range(largest.shape[1] if targets[k] >= 0 else 0):
            to[j] = np.maximum(row[j], to[j])  # a choice would become a masked store, which is slow on AMD


def largest_at(x: Any, lead: int, targets: Vector, count: int) -> np.ndarray:
    """For each of `count` targets, the largest of the rows that go there. The first `lead` axes span the rows."""
    rows = as_rows(x, lead)
    largest = np.full((count, math.prod(rows.row)), limits(x.dtype)[0], x.dtype)
    _raise_to(rows.addresses, targets, largest.view(np.uint8) if x.dtype == bool else largest)
    return largest.reshape(count, *rows.row)


def _scatter_max(node: Node) -> Kernel | None:
    def scatter_max(like: Any, ids: np.ndarray, rows: Any) -> np.ndarray:
        flat, count, _ = scatter_targets(like, ids, rows, node.attrs.get("batch", 0))
        return largest_at(rows, ids.ndim, flat, count).reshape(like.shape)

    dtype = node.outputs[0].dtype
    kernel = scatter_max if dtype.kind != "f" else for_dtype(dtype, scatter_max, slice(2, None))
    return kernel if is_large(node.inputs[2]) else None


FAST = {"ScatterMax": Fast(_scatter_max, slice(0, None, 2))}
