"""Control flow as dataflow, in which a value may be dead. `sparcel.graph.dataflow` runs and rewrites this form."""

from functools import reduce

import numpy as np

from sparcel.graph.errors import StepError
from sparcel.graph.ops.control import either
from sparcel.graph.ops.elementwise import broadcast_axes
from sparcel.graph.registry import define, each
from sparcel.graph.types import DTYPES, Type, Typed, broadcast_shapes, type_of


def _predicate_type(pred: Typed) -> Type:
    if pred.dtype is not None and (pred.dtype != bool or pred.shape):
        raise ValueError(f"a predicate is one boolean, and this is {type_of(pred)}")
    return type_of(pred)


def _switch_types(x: Typed, pred: Typed) -> list[Type]:
    _predicate_type(pred)
    return [type_of(x)] * 2


def _merge_types(first: Typed, *others: Typed, back_edge: str = "") -> list[Type]:
    if not isinstance(back_edge, str):
        raise ValueError("its back edge must be the name of a node")
    merged = reduce(either, others, type_of(first))
    return [merged, merged if merged.dtype is None else Type((), DTYPES["int32"])]


def _enter_type(x: Typed, *, frame_name: str, is_constant: bool = False) -> Type:
    if not isinstance(frame_name, str):
        raise ValueError("its frame must have a name")
    return type_of(x)


# Port 0 is the false side and port 1 the true side; the side not taken is dead, and so is all that uses it.
define("Switch", _switch_types, None, several=True)
# The input that is alive, and its position. Nodes are in dependency order, so a loop's Merge only names
# the NextIteration node that is its `back_edge`.
define("Merge", _merge_types, None, several=True)
define("Enter", _enter_type, None)  # a value for the first iteration, or for all if it `is_constant`
define("LoopCond", _predicate_type, None)
define("NextIteration", type_of, None)
define("Exit", type_of, None)


def _required_type(x: Typed, holds: Typed, *, message: str) -> Type:
    if holds.dtype != bool or broadcast_shapes(x.shape, holds.shape) != x.shape:
        raise ValueError(f"{type_of(holds)} is not a condition on {type_of(x)}")
    return type_of(x)


def _require(x: np.ndarray, holds: np.ndarray, *, message: str) -> np.ndarray:
    if not holds.all():
        raise StepError(message)
    return x


# `x`, in a step that fails unless the condition holds everywhere.
define("Require", _required_type, _require, gradient=each(lambda g, *_, **__: g, None), axes=broadcast_axes, view=True)
