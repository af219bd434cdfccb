"""Running sums, with the same bits as NumPy's, which takes one element at a time whatever the axis."""

import math

import numpy as np

from sparcel.graph.alignment import is_large
from sparcel.graph.ir import Node
from sparcel.graph.jit import jit
from sparcel.graph.types import FULL_FLOATS, INDEX
from sparcel.runtime.instructions import Fast, Kernel


@jit
def _accumulate(sums: np.ndarray) -> None:
    """In place, along the second of three axes."""
    for outer in range(len(sums)):
        if sums.shape[2] == 1:
            total = sums[outer, 0, 0]
            for k in range(1, sums.shape[1]):
                total = sums[outer, k, 0] = total + sums[outer, k, 0]
        else:
            for k in range(1, sums.shape[1]):
                for inner in range(sums.shape[2]):
                    sums[outer, k, inner] += sums[outer, k - 1, inner]


def _cumsum(node: Node) -> Kernel | None:
    def cumsum(x: np.ndarray) -> np.ndarray:
        sums = np.array(x, order="C")
        if sums.size:
            _accumulate(sums.reshape(-1, x.shape[axis], math.prod(x.shape[axis + 1 :])))
        return sums

    axis, result = node.attrs["axis"], node.outputs[0]
    return cumsum if result.dtype in (*FULL_FLOATS, INDEX) and is_large(result) else None


FAST = {"CumSum": Fast(_cumsum)}
