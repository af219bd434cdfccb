"""An optimiser's first slots, made without holding a table's worth of memory."""

from collections.abc import Callable
from typing import Any

import numpy as np

from sparcel.graph import tree
from sparcel.graph.errors import TraceError
from sparcel.graph.initializers import Initializer
from sparcel.graph.ir import Value
from sparcel.graph.recorder import Recorder, compact
from sparcel.graph.tracer import Tracer, current, traced
from sparcel.graph.tracing import tracing


def slots_for(init: Callable[[Any], Any], param: Any) -> Any:
    """`init(param)`. For an initialiser, slots that are one number throughout come back as initialisers too."""
    if not isinstance(param, Initializer):
        return init(param if isinstance(param, Tracer) else np.asarray(param))
    with tracing(Recorder()):
        slots = init(traced(current().add("Input", shape=param.shape, dtype=param.dtype).outputs[0]))
    recipes = {path: _recipe(slot) for path, slot in tree.flatten(slots).items()}
    if None not in recipes.values():
        return tree.unflatten(slots, recipes)
    if param.kind in ("normal", "uniform") and not param.key:
        raise TraceError("slots read a random initialiser, whose values only a job decides; pass np.asarray of it")
    return init(np.asarray(param))


def _recipe(slot: Any) -> Initializer | None:
    slot = slot if isinstance(slot, Tracer) else np.asarray(slot)
    values = _constant(slot.value) if isinstance(slot, Tracer) else compact(slot)
    if values is None or not values.size or values.min() != values.max():
        return None
    return Initializer("full", slot.shape, slot.dtype, offset=values.flat[0].item())


def _constant(value: Value) -> np.ndarray | None:
    while value.node.op == "Broadcast":
        value = value.node.inputs[0]
    return value.node.attrs["value"] if value.node.op == "Const" else None
