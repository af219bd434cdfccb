"""Slices, reshapes and transposes of looked-up rows, which only pick and move their addresses."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from sparcel.graph.by_address import gives_rows
from sparcel.graph.ir import Node
from sparcel.graph.ops.movement import bounds_along, slices
from sparcel.graph.registry import OPS
from sparcel.runtime.instructions import Fast, Kernel
from sparcel.runtime.rows import Rows


def _viewing(addresses: Callable[[Node], Callable[[Rows], np.ndarray]], node: Node) -> Kernel | None:
    """As an array, the result is NumPy's view of the whole. So slices that overlap share one copy."""

    def view(x: Any) -> Any:
        if type(x) is not Rows or x.is_written:
            return plain(np.asarray(x))
        found = moved(x)
        return Rows(found.reshape(-1), found.shape, row, x.dtype, x, plain)

    if not gives_rows(node):
        return None
    moved, plain, row = addresses(node), OPS[node.op].bound(node.attrs), node.outputs[0].shape[-1:]
    return view


def _sliced(node: Node) -> Callable[[Rows], np.ndarray]:
    lead, skipped = slices(node.attrs["ranges"][:-1]), bounds_along(node, -1).start * node.outputs[0].dtype.itemsize
    return lambda x: np.asarray(x.addresses.reshape(x.shape[:-1])[lead] + skipped)


def _reshaped(node: Node) -> Callable[[Rows], np.ndarray]:
    lead = [-1 if size is None else size for size in node.outputs[0].shape[:-1]]
    return lambda x: x.addresses.reshape(lead)


def _transposed(node: Node) -> Callable[[Rows], np.ndarray]:
    return lambda x: x.addresses.reshape(x.shape[:-1]).transpose(node.attrs["order"][:-1])


_MOVES = {"Slice": _sliced, "Reshape": _reshaped, "Transpose": _transposed}
FAST = {op: Fast(partial(_viewing, moves), slice(None), slice(None)) for op, moves in _MOVES.items()}
FAST["Size"] = Fast(lambda node: OPS["Size"].bound(node.attrs), slice(None))
