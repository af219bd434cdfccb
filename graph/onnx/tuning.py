"""Which initializers fine-tuning may move. ONNX does not say, and PyTorch's exporters store equal ones only once."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from sparcel.graph.gradients import stop_gradient
from sparcel.graph.ir import Graph, Node, Value, ancestors
from sparcel.graph.types import Array

# Inputs that hold floats and are not weights.
_SETTINGS = {
    "BatchNormalization": (3, 4),
    "DequantizeLinear": (1,),
    "OneHot": (1, 2),
    "Pow": (1,),
    "QuantizeLinear": (1,),
    "Resize": (1, 2),
    "Upsample": (1,),
}


def settings(nodes: Sequence[Any]) -> set[str]:
    """The values that a file's nodes read as something other than weights."""
    return {x for node in nodes for k, x in enumerate(node.input) if k in _SETTINGS.get(node.op_type, ())}


def tuned(variable: Node, x: Array) -> Array:
    """The value that a variable gives. A number from the model's code, as PyTorch names those, takes no gradient."""
    shape = variable.outputs[0].shape  # a matrix of one entry may be a layer's, folded with its transpose
    is_literal = set(shape) == {1} and len(shape) != 2 and re.fullmatch("val_[0-9]+", variable.name)
    return stop_gradient(x) if is_literal else x


def cautions(graph: Graph, wanted: Sequence[Value]) -> Iterator[str]:
    copies = (node for node in ancestors(graph, wanted) if node.attrs.get("kind") == "Identity")
    if ties := [f"{node.name!r} is {node.inputs[0].name!r}" for node in copies if node.inputs[0].node.op == "Variable"]:
        yield (
            f"in this model {', '.join(ties[:5])}{' and so on' * (len(ties) > 5)}, so they train as one. "
            "If they were only equal when it was exported, make them differ a little and export it again"
        )
