"""Initialisers: leaves of params or state that each device evaluates for its own rows only.

A row's values depend on the job's seed, the leaf's path and the row's number, and on nothing else.
"""

import operator
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from sparcel.graph.errors import TraceError
from sparcel.graph.initializers import Initializer, open_npy
from sparcel.graph.types import is_supported

__all__ = ["from_file", "full", "normal", "uniform", "zeros"]

Shape = int | Sequence[int]


def normal(shape: Shape, std: float = 1, *, dtype: Any = np.float32) -> Initializer:
    """Normal values with mean 0."""
    return _checked("normal", shape, dtype, scale=float(std))


def uniform(shape: Shape, low: float, high: float, *, dtype: Any = np.float32) -> Initializer:
    """Uniform values from `low` to `high`."""
    return _checked("uniform", shape, dtype, offset=float(low), scale=float(high - low))


def zeros(shape: Shape, *, dtype: Any = np.float32) -> Initializer:
    """All zeros."""
    return full(shape, 0, dtype=dtype)


def full(shape: Shape, value: float, *, dtype: Any = np.float32) -> Initializer:
    """`value` everywhere."""
    return _checked("full", shape, dtype, offset=np.asarray(value).item())


def from_file(path: str | os.PathLike[str], *, dtype: Any = np.float32) -> Initializer:
    """The array in an `.npy` file, which is read a block at a time."""
    path = os.path.abspath(path)
    return _checked("file", open_npy(path).shape, dtype, path=path)


def _checked(kind: str, shape: Any, dtype: Any, **settings: Any) -> Initializer:
    try:
        sizes, dtype = tuple(map(operator.index, shape if np.iterable(shape) else [shape])), np.dtype(dtype)
    except TypeError as error:
        raise TraceError(f"an initialiser needs a shape of whole numbers and a dtype: {error}") from None
    if min(sizes, default=0) < 0 or not is_supported(dtype) or (kind in ("normal", "uniform") and dtype.kind != "f"):
        raise TraceError(f"there are no {kind} values of shape {sizes} and dtype {dtype}")
    return Initializer(kind, sizes, dtype, **settings)
