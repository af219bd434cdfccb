"""A node of an ONNX or TensorFlow graph, as it was read. `specialize` lowers it once shapes are known."""

from typing import Any

from sparcel.graph.registry import define
from sparcel.graph.types import Type


def _stated_types(*inputs: Any, dialect: str, kind: str, types: Any, attributes: Any = ()) -> list[Type]:
    """`types` has a (shape, dtype) for each output, None where unknown; `attributes` has (name, value) pairs."""
    if dialect not in ("onnx", "tensorflow") or not isinstance(kind, str):
        raise ValueError(f"{kind!r} of the dialect {dialect!r} is not an imported op")
    return [Type(shape, dtype) for shape, dtype in types]


define("Imported", _stated_types, None, several=True)
