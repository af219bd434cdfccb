"""Products of matrices with a short side, as a model's layers have, on one thread with AVX-512.

BLAS copies both operands into panels and clears the result first, which pays only if all sides are long.
Here the left operand is read where it lies, and only the right one is copied, a block at a time:

    a[6 rows, deep] @ panel[deep, 4 vectors]  ->  a tile of the result, summed in registers
"""

from collections.abc import Callable
from functools import cache
from math import ceil

import numpy as np
from llvmlite import binding
from numba import from_dtype, types
from threadpoolctl import ThreadpoolController

from sparcel.graph.ir import Node
from sparcel.graph.jit import jit_for
from sparcel.graph.ops.contraction import as_matmul
from sparcel.graph.types import FULL_FLOATS
from sparcel.runtime.instructions import Fast, Kernel
from sparcel.runtime.native import address_of
from sparcel.runtime.pointers import LINE
from sparcel.runtime.tiles import TILE_ROWS, TILE_VECTORS, copy_square, multiply_tile

_FEWEST_TERMS, _FEWEST_COLUMNS, _SHORT_SIDE = 1 << 21, 16, 512  # past any of these, BLAS is as fast
_WIDEST_STRIDE = 8192  # bytes between a row's terms; those that are further apart may compete for a few cache sets
_BLOCK_BYTES = 1 << 19  # it stays in the second cache while the left operand streams past
_DEEP, _DEEP_IN_TRANSPOSE = 2048, 128  # there each term is in another line, and often in another page


def matmul(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return tiled(a, b) if a.ndim == b.ndim == 2 and len(a) * b.size >= _FEWEST_TERMS and _suits(a, b) else a @ b


def _suits(a: np.ndarray, b: np.ndarray) -> bool:
    is_thin = len(a) >= TILE_ROWS and b.shape[1] >= _FEWEST_COLUMNS and min(len(a), *b.shape) <= _SHORT_SIDE
    return is_thin and b.itemsize in b.strides and abs(a.strides[1]) <= _WIDEST_STRIDE


def tiled(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Neither is empty, and `b` is contiguous along an axis."""
    out = np.empty((len(a), b.shape[1]), b.dtype)
    _kernel(b.dtype)(a, b, out, _panels_for(b, _DEEP if a.strides[1] == a.itemsize else _DEEP_IN_TRANSPOSE))
    return out


def _panels_for(b: np.ndarray, deepest: int) -> np.ndarray:
    """Room for a block of `b`, as `count` panels of `deep` rows and a tile's `span`. It starts on a cache line."""
    lanes = LINE // b.itemsize
    deep, span = ceil(len(b) / ceil(len(b) / deepest) / lanes) * lanes, TILE_VECTORS * lanes
    count = min(_BLOCK_BYTES // (deep * span * b.itemsize), ceil(b.shape[1] / span))
    memory = np.empty(count * deep * span + lanes, b.dtype)
    return np.ndarray((count, deep, span), b.dtype, memory, -address_of(memory) % LINE)


@cache
def _kernel(dtype: np.dtype) -> Callable[..., None]:
    element, lanes = from_dtype(dtype), LINE // dtype.itemsize
    operand, span = types.Array(element, 2, "A", readonly=True), TILE_VECTORS * lanes

    @jit_for(operand, operand, types.Array(element, 2, "C"), types.Array(element, 3, "C"))
    def multiply(a: np.ndarray, b: np.ndarray, out: np.ndarray, panels: np.ndarray) -> None:
        deep, wide, turned = panels.shape[1], len(panels) * span, b.strides[1] != b.itemsize
        for k in range(0, len(b), deep):
            for start in range(0, b.shape[1], wide):
                block = b[k : k + deep, start : start + wide]
                source = block.T if turned else block
                for row in range(0, source.shape[0], lanes):
                    for column in range(0, source.shape[1], lanes):
                        i, j = (column, row) if turned else (row, column)
                        copy_square(source[row:, column:], panels[j // span, i:, j % span :], turned)
                for i in range(0, len(a), TILE_ROWS):
                    left = a[i:, k : k + deep]
                    for j in range(0, block.shape[1], span):
                        multiply_tile(left, panels[j // span], out[i:, start + j : start + j + span], k > 0)

    return multiply


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


@cache
def _has_avx512() -> bool:
    return bool(binding.get_host_cpu_features().get("avx512f"))


def _contract(node: Node) -> Kernel | None:
    if node.outputs[0].dtype not in FULL_FLOATS or not _has_avx512():
        return None
    alone = any(library["num_threads"] == 1 for library in _blas().info())  # SciPy may bring its own after a limit
    return as_matmul(**node.attrs, matmul=matmul) if alone else None


FAST = {"Contract": Fast(_contract)}
