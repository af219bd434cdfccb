"""Results that are written over an operand which nothing needs any more. Its memory is still in the cache."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from sparcel.graph.ir import Node, Value
from sparcel.graph.ops.movement import paste_in_place
from sparcel.graph.registry import OPS


def donors(reads: Sequence[Value], makes: Sequence[Value], spare: Sequence[Value]) -> list[int | None]:
    """For each result, the position of the operand that it may be written over."""
    free = {k: (value.shape, value.dtype) for k, value in enumerate(reads) if value in spare}
    found = []
    for value in makes:
        found.append(position := next((k for k in free if free[k] == (value.shape, value.dtype)), None))
        free = {k: kind for k, kind in free.items() if k != position}
    return found


def overwriting(node: Node, spare: Sequence[Value]) -> Callable[..., Any] | None:
    """The node's kernel, if it can write over one of the `spare` operands."""
    if node.op == "Paste":
        return partial(paste_in_place, **node.attrs) if node.inputs[1] in spare else None
    ufunc = OPS[node.op].kernel
    if not isinstance(ufunc, np.ufunc) or (donor := donors(node.inputs, node.outputs, spare)[0]) is None:
        return None
    return lambda *xs: ufunc(*xs, out=xs[donor] if xs[donor].flags.c_contiguous else None)
