"""Random values that are new at each step, and the same however the batch is split."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sparcel.graph.draws import draw
from sparcel.graph.recorder import refuse
from sparcel.graph.types import INDEX, Array

__all__ = ["integers", "normal", "uniform"]

Shape = int | Sequence[int]


def uniform(shape: Shape = (), *, dtype: Any = np.float32) -> Array:
    """Values in [0, 1)."""
    return draw(shape, dtype)


def normal(shape: Shape = (), *, dtype: Any = np.float32) -> Array:
    """Values with mean 0 and standard deviation 1."""
    return draw(shape, dtype, normal=True)


def integers(low: Any, high: Any, shape: Shape = ()) -> Array:
    """int64 values from `low` up to, but not including, `high`."""
    if isinstance(high - low, (int, np.integer)) and high <= low:
        raise refuse(f"there are no integers from {low} up to {high}")
    return low + draw(shape, INDEX) % (high - low)
