"""Which initializers fine-tuning may move. ONNX does not say, and PyTorch's exporters store equal ones only once."""

import re
from collections.abc import Sequence
from typing import Any

from sparcel.graph.errors import warn
from sparcel.graph.ir import Node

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


def is_literal(node: Node) -> bool:
    """Whether a variable is a number from the model's code, such as attention's scale, as PyTorch names those."""
    shape = node.outputs[0].shape  # a matrix of one entry may be a layer's, folded with its transpose
    return set(shape) == {1} and len(shape) != 2 and bool(re.fullmatch("val_[0-9]+", node.name))


def warn_of_ties(nodes: Sequence[Node]) -> None:
    copies = (node for node in nodes if node.attrs.get("kind") == "Identity" and node.inputs[0].node.op == "Variable")
    if ties := [f"{node.name!r} is {node.inputs[0].name!r}" for node in copies]:
        warn(
            f"in this model {', '.join(ties[:5])}{' and so on' * (len(ties) > 5)}, so they train as one. "
            "If they were only equal when it was exported, make them differ a little and export it again"
        )
