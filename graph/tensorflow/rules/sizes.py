"""Values that decide shapes: which are numbers while lowering, and which stay traced because they vary with the data.

To take a traced one as a number is always right, but then the lowered graph is for the values fed alone.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sparcel.graph.partial_shapes import is_shape_like, settled, sizes_in
from sparcel.graph.tensorflow.rules.table import check, walk
from sparcel.graph.tracer import Tracer, bind
from sparcel.graph.types import INDEX, Array

_FROM_DATA = {"Size", "Sum", "Max", "Min"}


def known(x: Array) -> np.ndarray:
    x = settled(x)
    return walk().bindings.static(x) if isinstance(x, Tracer) else np.asarray(x)


def ints(x: Array) -> list[int]:
    return [int(n) for n in known(x).ravel()]


def one(x: Array) -> Any:
    return known(x).item()


def sizing(x: Array) -> Array:
    """A value that decides a dynamic size. Where later ops cannot work with one, it is taken from the feeds."""
    walk().has_dynamic_sizes |= isinstance(x, Tracer)
    return known(x) if walk().fixed_sizes else x


def steady(count: Array) -> Array:
    """A size that comes from the data and yet seldom changes, such as the batch's. A fixed one can be split."""
    if not isinstance(count, Tracer) or (guess := walk().bindings.guess(count)) is None:
        return count
    check(count == guess, "a size has changed")
    return guess


def _varies(x: Tracer) -> bool:
    """Whether it comes from measuring the data. A size that is fed as such seldom changes."""
    stack, seen = [x.value], set()
    while stack:
        value = stack.pop()
        if value.node.op in _FROM_DATA or None in value.shape:
            return True
        seen.add(value)
        stack += [given for given in value.node.inputs if given not in seen]
    return False


def entries(shape: Array) -> list[Any]:
    """Numbers where they are known, and else traced ones."""
    return sizes_in(shape) if isinstance(shape, Tracer) and is_shape_like(shape.value) else ints(shape)


def sizes(shape: Array) -> list[Any]:
    """Like `entries`, but only those that vary with the data stay traced."""
    return [one(n) if isinstance(n, Tracer) and not (_varies(n) and sizing(n) is n) else n for n in entries(shape)]


def filled(shape: Sequence[Any], value: Any, dtype: Any = None) -> Array:
    """Sizes may be traced."""
    value = value if isinstance(value, Tracer) else np.asarray(value, dtype)
    x = np.broadcast_to(value, tuple(1 if isinstance(n, Tracer) else n for n in shape))
    for axis, size in enumerate(shape):
        if isinstance(size, Tracer):
            line = bind("Repeat", np.zeros(1, bool), size.astype(INDEX).reshape(1))
            x = bind("Broadcast", x, np.expand_dims(line, tuple(range(1, len(shape) - axis))))
    return x


def counting(size: Any) -> Array:
    """`np.arange(size)`, for a size that may be traced."""
    return np.cumsum(filled([size], 1, INDEX)) - 1
