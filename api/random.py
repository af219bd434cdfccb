"""Random values that are new at each step, and the same however the batch is split."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sparcel.graph.draws import draw
from sparcel.graph.recorder import refuse
from sparcel.graph.tracer import Tracer, operand
from sparcel.graph.types import INDEX, Array

__all__ = ["integers", "normal", "uniform"]

Shape = int | Sequence[int]


def uniform(shape: Shape = (), *, dtype: Any = np.float32) -> Array:
    """Values in [0, 1)."""
    return draw(shape, _float(dtype))


def normal(shape: Shape = (), *, dtype: Any = np.float32) -> Array:
    """Values with mean 0 and standard deviation 1."""
    return draw(shape, _float(dtype), normal=True)


def integers(low: Any, high: Any, shape: Shape = ()) -> Array:
    """int64 values from `low` up to, but not including, `high`. Without a `shape`, there is one for each bound."""
    low, high = operand(low), operand(high)
    if low.dtype.kind not in "iu" or high.dtype.kind not in "iu":
        raise refuse(f"the bounds of random integers must be integers, and these are {low.dtype} and {high.dtype}")
    span = high.astype(INDEX) - low.astype(INDEX)
    if not isinstance(span, Tracer) and (span <= 0).any():
        raise refuse(f"there are no integers from {low} up to {high}")
    for_each_bound = span.ndim and isinstance(shape, tuple) and not shape
    values = draw(span.size, INDEX).reshape(span.shape) if for_each_bound else draw(shape, INDEX)
    return low.astype(INDEX) + values % span


def _float(dtype: Any) -> np.dtype:
    if np.dtype(dtype).kind != "f":
        raise refuse(f"this draws floats, not {np.dtype(dtype)}; sp.random.integers draws integers")
    return np.dtype(dtype)
