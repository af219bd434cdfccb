"""A node of an ONNX or TensorFlow graph, as it was read. `specialize` lowers it once shapes are known."""

from typing import Any

from sparcel.graph.ops.sources import declared
from sparcel.graph.registry import define
from sparcel.graph.types import INDEX, Type

DIALECTS = ("onnx", "tensorflow")  # each is a package of `sparcel.graph`, and an extra


def _stated_types(*inputs: Any, dialect: str, kind: str, types: Any, attributes: Any = (), **_: Any) -> list[Type]:
    """`types` has a (shape, dtype) for each output, None where unknown; `attributes` has (name, value) pairs."""
    if dialect not in DIALECTS or not isinstance(kind, str) or not all(isinstance(k, str) for k in dict(attributes)):
        raise ValueError(f"{kind!r} of the dialect {dialect!r} is not an imported op")
    for shape, dtype in types:
        declared(shape=shape, dtype=INDEX if dtype is None else dtype)
    return [Type(shape, dtype) for shape, dtype in types]


define("Imported", _stated_types, None, several=True)
