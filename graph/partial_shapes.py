"""Imported graphs compute with shapes as vectors. One dynamic size in such a vector leaves the others known."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from sparcel.graph.ir import Value
from sparcel.graph.registry import OPS
from sparcel.graph.simplify import constant
from sparcel.graph.tracer import Tracer
from sparcel.graph.types import INDEX, size_of

_LONGEST, _DEEPEST = 64, 12
_CHOOSERS = {"Gather": 1, "Where": 0}  # which input says where the entries come from
_MOVES = {"Concat", "Slice", "Reshape", "Transpose", "Cast", "Broadcast", *_CHOOSERS}


def is_shape_like(value: Value) -> bool:
    count = size_of(value.shape)
    return count is not None and count <= _LONGEST and value.dtype in (np.int32, INDEX, bool)


def _entries(root: Value) -> np.ndarray:
    """Each entry as a number, as the Size that it is, or as None."""

    @cache
    def of(value: Value, depth: int) -> np.ndarray:
        node, unknown = value.node, np.full(value.shape, None)
        if node.op == "Const":  # a larger number might not come through a cast
            numbers = np.asarray(constant(value))
            return np.where(numbers == numbers.astype(np.int32), numbers.astype(object), unknown)
        if node.op == "Size":
            return np.full((), value, object)
        if not depth or node.op not in _MOVES or value.dtype == bool or not all(map(is_shape_like, node.inputs)):
            return unknown
        if node.op in ("Cast", "Broadcast"):
            return np.broadcast_to(of(node.inputs[0], depth - 1), value.shape)
        parts = [of(given, depth - 1) for given in node.inputs]
        if (at := _CHOOSERS.get(node.op)) is not None:
            if node.inputs[at].node.op != "Const":
                return unknown
            parts[at] = np.array(constant(node.inputs[at]), ndmin=1)
        moved = OPS[node.op].kernel(*parts, **node.attrs)  # type: ignore[misc]
        return np.reshape(moved, value.shape)

    return of(root, _DEEPEST)


def settled(x: Any) -> Any:
    """`x`, as a plain array if it only holds the fixed sizes of a shape that has dynamic ones too."""
    if isinstance(x, Tracer) and x.value.node.op in _MOVES and is_shape_like(x.value):
        entries = _entries(x.value)
        if all(isinstance(n, int) for n in entries.flat):
            return entries.astype(x.dtype)
    return x


def with_fixed_entries(x: Tracer, choices: Sequence[Any]) -> Any:
    """`x` is one of the `choices`. The sizes that are fixed and equal in all of them stay known."""
    if not is_shape_like(x.value):
        return x
    first, *others = (_entries(y.value) if isinstance(y, Tracer) else y.astype(object) for y in choices)
    fixed = np.reshape([isinstance(n, int) for n in first.flat], x.shape) & np.all([first == y for y in others], 0)
    return np.where(fixed, np.where(fixed, first, 0).astype(x.dtype), x) if fixed.any() else x


def sizes_in(shape: Tracer) -> list[Any]:
    """The entries of a value that `is_shape_like`: numbers where they are known, and else traced ones."""
    return [
        shape.ravel()[k].astype(INDEX) if n is None else Tracer(shape.recorder, n) if isinstance(n, Value) else int(n)
        for k, n in enumerate(_entries(shape.value).flat)
    ]
