"""Conditionals and loops, with subgraphs whose inputs are `_Arg` nodes and whose outputs are `_Retval` nodes.

`If(pred, *operands)` gives both branches the operands. `While(*carried, *captured)` gives `cond` and `body` all
its inputs, and `body` returns the next carried values. A size in which values may differ is dynamic.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from sparcel.graph.control_gradients import if_gradient, while_gradient
from sparcel.graph.interpreter import call
from sparcel.graph.ir import Graph
from sparcel.graph.ops.movement import all_but
from sparcel.graph.ops.sources import declared
from sparcel.graph.registry import OPS, Axes, define, each
from sparcel.graph.tracer import bind, dims
from sparcel.graph.types import Shape, Type, Typed, fits, type_of, with_size


def _argument_type(*, index: int, shape: Shape, dtype: Any) -> Type:
    known = declared(shape=shape, dtype=np.dtype(dtype))
    return known._replace(dtype=dtype)  # which is None, if an imported graph does not say


define("_Arg", _argument_type, None)
define("_Retval", lambda x, *, index: type_of(x), lambda x, *, index: x, view=True)


def _could_be(a: Typed, b: Typed) -> bool:
    """An imported value's type may be unknown."""
    return (a.dtype is None or b.dtype is None or a.dtype == b.dtype) and fits(a.shape, b.shape)


def _check_predicate(pred: Typed) -> None:
    if not _could_be(pred, Type((), np.dtype(bool))):
        raise ValueError(f"a predicate is one boolean, not {type_of(pred)}")


def _check_fit(given: Sequence[Typed], wanted: Sequence[Typed]) -> None:
    if len(given) != len(wanted) or not all(map(_could_be, given, wanted)):
        raise ValueError(f"{[str(type_of(x)) for x in given]} do not fit {[str(type_of(x)) for x in wanted]}")


def either(a: Typed, b: Typed) -> Type:
    if any(part is None for part in (*type_of(a), *type_of(b))):
        return Type(None, b.dtype if a.dtype is None else a.dtype)  # type: ignore[arg-type]
    if a.dtype != b.dtype or len(a.shape) != len(b.shape):
        raise ValueError(f"one branch gives {type_of(a)} and the other {type_of(b)}")
    return Type(tuple(m if m == n else None for m, n in zip(a.shape, b.shape, strict=True)), a.dtype)


def _if_types(pred: Typed, *operands: Typed, then_branch: Graph, else_branch: Graph) -> list[Type]:
    _check_predicate(pred)
    _check_fit(operands, then_branch.inputs)
    _check_fit(operands, else_branch.inputs)
    return [either(a, b) for a, b in zip(then_branch.outputs, else_branch.outputs, strict=True)]


def _while_types(*inputs: Typed, cond: Graph, body: Graph) -> list[Type]:
    (pred,), carried = cond.outputs, body.inputs[: len(body.outputs)]
    _check_predicate(pred)
    for given, wanted in ((inputs, cond.inputs), (inputs, body.inputs), (body.outputs, carried)):
        _check_fit(given, wanted)
    return [type_of(value) for value in carried]


def _while(*inputs: np.ndarray, cond: Graph, body: Graph) -> list[np.ndarray]:
    values, count = list(inputs), len(body.outputs)
    while call(cond, values)[0]:
        values[:count] = call(body, values)
    return values[:count]


define(
    "If",
    _if_types,
    lambda pred, *operands, then_branch, else_branch: call(then_branch if pred else else_branch, operands),
    gradient=if_gradient,
    several=True,
)
define("While", _while_types, _while, gradient=while_gradient, several=True)


class _Growing(np.ndarray):
    """A buffer with room to spare. `latest` is the view of all its filled rows."""

    latest: weakref.ref[np.ndarray]


def _append(stack: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """A concatenation. It writes in place past what was handed out, so a loop of them takes linear time."""
    buffer: Any = stack.base
    size = len(stack) + len(rows)
    if type(buffer) is not _Growing or buffer.latest() is not stack or size > len(buffer):
        buffer = _Growing((2 * size, *rows.shape[1:]), rows.dtype)
        buffer[: len(stack)] = stack
    buffer[len(stack) : size] = rows
    result = np.ndarray((size, *rows.shape[1:]), rows.dtype, buffer)
    buffer.latest = weakref.ref(result)
    return result


define(
    "Append",
    lambda stack, rows: Type(with_size(OPS["Concat"].infer(stack, rows, axis=0).shape, 0, None), rows.dtype),
    _append,
    gradient=lambda gs, ys, xs, wanted: bind("Unconcat", gs[0], *xs, axis=0),
    axes=lambda stack, rows: Axes([all_but(rows, 0)] * 2, [all_but(rows, 0)]),
)


def shared_axes(*shapes: Shape) -> list[int | None]:
    """Labels for the axes whose size is fixed, and the same in all shapes."""
    return [
        k if len(set(sizes)) == 1 and sizes[0] is not None else None
        for k, sizes in enumerate(zip(*shapes, strict=True))
    ]


def _retyped(x: Any, *, shape: Shape) -> Any:
    if not fits(x.shape, shape):
        raise ValueError(f"an array of shape {x.shape} does not have the shape {shape}")
    return x


define(  # the same value, with more or fewer of its sizes known
    "Retype",
    lambda x, *, shape: Type(shape, _retyped(x, shape=shape).dtype),
    _retyped,
    gradient=each(lambda g, y, x, shape: bind("Retype", g, shape=dims(x))),
    axes=lambda x, *, shape: Axes([shared_axes(x.shape, shape)], [shared_axes(x.shape, shape)]),
    view=True,
    shaped_like=0,
)

# The marks that stand for If and While while a graph is partitioned; see `partition/regions.py`.
define("Carry", lambda first, *, shape: Type(shape, first.dtype), None, view=True)
define("Leave", lambda carry, *_, construct: type_of(carry), None, view=True, closes=True)
define(
    "Choose",
    lambda a, b, pred, *, construct: either(a, b),
    None,
    axes=lambda a, b, pred, **_: Axes([*[shared_axes(a.shape, b.shape)] * 2, []], [shared_axes(a.shape, b.shape)]),
    view=True,
)
define("Guard", lambda *predicates, construct: [], None, several=True)  # this device takes part in the construct
define("Tick", lambda: [], None, several=True)  # this device has come this far
