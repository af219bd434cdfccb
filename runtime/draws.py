"""Large uniform draws, such as dropout's, in one pass. They have the bits of the reference kernel."""

import math

import numpy as np
from numba.extending import register_jitable

from sparcel.graph.alignment import is_large
from sparcel.graph.ir import Node
from sparcel.graph.jit import jit
from sparcel.graph.ops.random import GOLDEN, mix, row_seeds
from sparcel.graph.types import FULL_FLOATS
from sparcel.runtime.instructions import Fast, Kernel

_mix = register_jitable(mix)  # its bits are fixed for good, so the kernel cache need not watch its file


@jit
def _fill(seeds: np.ndarray, values: np.ndarray) -> None:
    digits = np.finfo(values.dtype).nmant + 1
    for k in range(len(seeds)):
        for j in range(values.shape[1]):
            bits = _mix(seeds[k] + np.uint64(j + 1) * GOLDEN)
            values[k, j] = np.int64(bits >> np.uint64(64 - digits)) * 2.0**-digits


def uniform_kernel(node: Node) -> Kernel | None:
    def draw(key: np.ndarray, rows: np.ndarray) -> np.ndarray:
        values = np.empty((rows.size, math.prod(row)), result.dtype)
        _fill(row_seeds(key, rows), values)
        return values.reshape(rows.shape + row)

    row, result = node.attrs["row"], node.outputs[0]
    return draw if is_large(result) and result.dtype in FULL_FLOATS and not node.attrs.get("normal") else None


FAST = {"Random": Fast(uniform_kernel)}
