"""Results that are written over an operand which nothing needs any more. Its memory is still in the cache."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from sparcel.graph.alignment import FEWEST_ELEMENTS, REDUCTIONS
from sparcel.graph.chains import Chain
from sparcel.graph.ir import Node, Value, read_inputs
from sparcel.graph.ops.movement import paste_in_place
from sparcel.graph.registry import OPS

_SHARE_NOTHING = ("Contract", "Scatter", "Unslice", "Paste", *REDUCTIONS)  # their results are new arrays


def spare_operands(items: Sequence[Node | Chain], kept: Iterable[Value]) -> Mapping[Node | Chain, list[Value]]:
    """For each item, the arrays that it is the last to read, and that no view, message or other program can reach."""
    last, reached = dict[Value, Node | Chain | None](), set(kept)
    for item in items:
        reads, makes = (item.reads(), item.made) if isinstance(item, Chain) else (read_inputs(item), item.outputs)
        if isinstance(item, Chain) or isinstance(OPS[item.op].kernel, np.ufunc) or item.op in _SHARE_NOTHING:
            last |= {value: item for value in reads if value in last} | dict.fromkeys(makes)
        else:
            reached.update(reads)
    spare = defaultdict(list)
    for value, reader in last.items():
        if reader and value not in reached and None not in value.shape and math.prod(value.shape) >= FEWEST_ELEMENTS:
            spare[reader].append(value)
    return spare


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
