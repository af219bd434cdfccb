"""The table of ONNX ops, and the argument handling that several share.

An op is a NumPy function of plain or traced arrays. It gets the node's inputs by position (None where one is left
out) and its attributes by keyword, so one parameter serves what was an attribute in one opset and an input in the
next. An attribute that the function does not name makes the node unsupported. A function that names `opset` or
`outputs` is given the model's opset, or the number of the node's outputs.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from functools import cache
from typing import Any, TypeVar

import numpy as np
from onnx import defs

from sparcel.graph.dispatch.table import in_float32
from sparcel.graph.specialize import Bindings
from sparcel.graph.tracer import asarray, is_traced
from sparcel.graph.types import Array

F = TypeVar("F", bound=Callable[..., Any])

NEWEST_OPSET = 29  # an op that was redefined later may mean something else
LOWERINGS: dict[str, Callable[..., Any]] = {}  # by kind: the op's name, after its domain if that is not the default
bindings: ContextVar[Bindings] = ContextVar("bindings")
signature = cache(inspect.signature)


def op(*kinds: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        LOWERINGS.update(dict.fromkeys(kinds, function))
        return function

    return register


def with_context(function: Callable[..., Any], attributes: Mapping[str, Any], **context: int) -> dict[str, Any]:
    return {**attributes, **{key: value for key, value in context.items() if key in signature(function).parameters}}


def schema_of(kind: str, opset: int) -> Any:
    domain, _, name = kind.rpartition(".")
    try:
        return defs.get_schema(name, opset, domain)
    except (defs.SchemaError, TypeError):
        return None


def widened(function: F) -> F:
    """Compute float16 as float32. The results have the first input's type."""
    return in_float32(function, slice(1))


def static(x: Any) -> np.ndarray:
    """The value of `x`, now. If it depends on what is fed, the lowered graph is for those feeds alone."""
    return bindings.get().static(x)


def ints(x: Any) -> list[int]:
    return [int(n) for n in static(x).ravel()]


def number(x: Any) -> Any:
    return static(x).item()


def indexable(x: Array, *others: Any) -> Array:
    """`x`, traced if any of the others is: NumPy does not hand over a plain array that a traced one indexes."""
    return asarray(x) if is_traced(*others) else x


def take(x: Array, ids: Array, axis: int = 0) -> Array:
    return np.take(indexable(x, ids), ids, axis)


def cut(x: Array, axis: int, start: int | None, stop: int | None, step: int | None = None) -> Array:
    return x[(slice(None),) * range(x.ndim)[axis] + (slice(start, stop, step),)]


def along(vector: Array, axis: int, rank: int) -> Array:
    """A vector, shaped to broadcast along one axis."""
    return vector.reshape([-1 if k == range(rank)[axis] else 1 for k in range(rank)])


def one_of(name: str, given: Any, choices: Sequence[Any] | Mapping[Any, Any]) -> Any:
    if given not in choices:
        raise ValueError(f"{name}={given!r} is not supported")
    return choices[given] if isinstance(choices, Mapping) else given
