"""The products of `graph/weighting.py`, which are left to the sums that read them."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from sparcel.graph.alignment import ANY
from sparcel.graph.ir import Node
from sparcel.graph.weighting import Weighting
from sparcel.runtime import kernels
from sparcel.runtime.instructions import Kernel
from sparcel.runtime.rows import Deferred, Rows, as_rows, stretched


class Weighted(Deferred):
    """Rows of one axis, each times its own number in the vector `weights`."""

    def __init__(self, rows: Rows, weights: np.ndarray) -> None:
        self.rows, self.weights, self.shape, self.dtype = rows, weights, rows.shape, rows.dtype

    def write_to(self, target: np.ndarray) -> None:
        kernels.scale_rows(self.rows.addresses, self.weights, target.reshape(-1, self.shape[-1]))


def unweighted(xs: Sequence[Any]) -> tuple[Sequence[Any], np.ndarray | None]:
    """If any is `Weighted`, they come without their weights, and with those of all their rows."""
    if Weighted not in map(type, xs):
        return xs, None
    weights = [x.weights if type(x) is Weighted else np.ones(math.prod(x.shape[:-1]), x.dtype) for x in xs]
    return [x.rows if type(x) is Weighted else x for x in xs], np.concatenate(weights)


def weighted_kernel(node: Node, weighting: Weighting) -> Kernel:
    """It serves any number of like nodes, so that the lookups before them and the sums after can share calls too."""

    def weighted(x: Any, factor: Any) -> Weighted:
        rows, weights = as_rows(x, lead), np.asarray(factor).reshape(shapes[1 - which])
        addresses = rows.addresses.reshape(shapes[which])
        shape = np.broadcast(addresses, weights).shape
        return Weighted(Rows(stretched(addresses, shape), shape, row, rows.dtype, rows), stretched(weights, shape))

    which, row = node.inputs.index(weighting.rows), node.outputs[0].shape[-1:]
    lead = max(k for k, size in enumerate(weighting.rows.shape) if size != 1)
    shapes = [[-1 if size == ANY else size for size in weighting.aligned[value][:-1]] for value in node.inputs]
    return lambda *xs: [*map(weighted, xs[which::2], xs[1 - which :: 2])]
