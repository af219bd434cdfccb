"""NumPy's kernels with their attributes worked out ahead, for the ops that take less time than that does."""

from collections.abc import Callable
from operator import itemgetter, methodcaller
from typing import Any

from sparcel.graph.ops.contraction import as_matmul
from sparcel.graph.ops.movement import slices

SHORTCUTS: dict[str, Callable[..., Callable[..., Any]]] = {
    "Slice": lambda ranges: itemgetter(slices(ranges)),
    "Reshape": lambda shape: methodcaller("reshape", tuple(-1 if n is None else n for n in shape)),
    "Transpose": lambda order: methodcaller("transpose", order),
    "Contract": as_matmul,
}
