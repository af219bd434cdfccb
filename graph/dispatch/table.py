"""Registering an implementation, and the argument handling that several share."""

from collections.abc import Callable
from functools import wraps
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


def root(x: Array, power: Any = 0.5) -> Array:
    """A root whose gradient at 0 is 0, so that the norm of a zero vector does not spread NaN."""
    if not (np.isscalar(power) and 0 < operand(power) < 1):
        return x**power
    safe = np.where(x == 0, 1, x)
    return np.where(x == 0, 0, np.sqrt(safe) if power == 0.5 else safe**power)


def relu(x: Array) -> Array:
    """Its gradient at 0 is 0."""
    return np.where(x <= 0, 0, x)


def no_half(x: Any) -> Any:
    """float16 as float32, and anything else as it is."""
    return x.astype(np.float32) if getattr(x, "dtype", None) == np.float16 else x


def in_float32(function: F, deciding: slice = slice(None)) -> F:
    """For what overflows or vanishes on the way in float16. It gives that if the `deciding` float arguments have it."""

    @wraps(function)
    def computed(*args: Any, **kwargs: Any) -> Any:
        result = function(*map(no_half, args), **{name: no_half(x) for name, x in kwargs.items()})
        arrays = [x for x in [*args, *kwargs.values()][deciding] if hasattr(x, "dtype")]
        if {x.dtype.name for x in arrays if x.dtype.kind == "f"} != {"float16"}:
            return result
        return tuple(y.astype(np.float16) for y in result) if isinstance(result, tuple) else result.astype(np.float16)

    return computed  # type: ignore[return-value]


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
