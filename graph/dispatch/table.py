"""Registering an implementation, and the argument handling that several share."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from sparcel.graph.tracer import FUNCTIONS, Tracer, dims, operand
from sparcel.graph.types import Array

F = TypeVar("F", bound=Callable[..., Any])
PYTHON_NUMBERS = (int, float, bool)


def implements(*functions: Callable[..., Any]) -> Callable[[F], F]:
    def register(implementation: F) -> F:
        FUNCTIONS.update(dict.fromkeys(functions, implementation))
        return implementation

    return register


def cast(x: Any, dtype: Any) -> Array:
    if type(x) in PYTHON_NUMBERS:
        return np.asarray(x, dtype)
    x = operand(x)
    return x if x.dtype == dtype else x.astype(dtype)


def common_dtype(*xs: Any) -> np.dtype:
    """NumPy 2's promotion, in which Python's numbers give way."""
    return np.result_type(
        *(x if type(x) in PYTHON_NUMBERS or isinstance(x, (type, np.dtype, str)) else operand(x).dtype for x in xs)
    )


def promoted(*xs: Any) -> list[Array]:
    dtype = common_dtype(*xs)
    return [cast(x, dtype) for x in xs]


def floating(x: Array) -> Array:
    return x if x.dtype.kind == "f" else x.astype(np.float64)


def root(x: Array) -> Array:
    """A square root whose gradient at 0 is 0, so that the norm of a zero vector does not spread NaN."""
    return np.where(x == 0, 0, np.sqrt(np.where(x == 0, 1, x)))


def reversed_order(x: Array) -> Array:
    return -x if x.dtype.kind == "f" else ~x


def axes_of(x: Array, axis: Any) -> tuple[int, ...]:
    return tuple(range(x.ndim)) if axis is None else tuple(sorted(normalize_axis_tuple(axis, x.ndim)))


def fixed_size(x: Array, axis: int) -> int:
    size = dims(x)[axis]
    if size is None:
        raise ValueError(f"the size of axis {axis} depends on data, and a fixed size is needed here")
    return int(size)


def view(result: Array, base: Array) -> Array:
    return result.as_view(base) if isinstance(result, Tracer) and isinstance(base, Tracer) else result
