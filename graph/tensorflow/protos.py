"""From a file's bytes to TensorFlow's messages, and from those to plain values. A bad one raises ValueError."""

import math
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from google.protobuf import message, text_format  # type: ignore[import-untyped,unused-ignore]
from tensorboard.compat.proto import meta_graph_pb2, types_pb2, variable_pb2

from sparcel.graph.types import DTYPES, Shape

MAX_ELEMENTS = 1 << 40
MAX_PADDED = 1 << 26  # a tensor may list its first values only, and the last of them fills the rest
_DTYPES = {
    types_pb2.DataType.Value(f"DT_{name}"): DTYPES[dtype]
    for name, dtype in (
        *((name.upper(), name) for name in DTYPES if not name.startswith("float")),
        *(("HALF", "float16"), ("FLOAT", "float32"), ("DOUBLE", "float64")),
    )
}
_FIELDS = {"bool": "bool_val", "float16": "half_val", "float32": "float_val", "float64": "double_val"}
_FIELDS |= {name: f"{name}_val" for name in ("int64", "uint32", "uint64")}
_REFERENCE = 100  # what is added to a dtype's number for a reference to it


def meta_graph(data: bytes) -> Any:
    """The MetaGraphDef in a file, or one around its GraphDef. Neither says what it is, so each is tried."""
    is_text = not re.search(rb"[\x00-\x08\x0e-\x1f]", data[:4096])
    problem = "it holds no nodes"
    for wrapped in (True, False):
        meta = meta_graph_pb2.MetaGraphDef()
        target = meta.graph_def if wrapped else meta
        try:
            if is_text:
                text_format.Parse(data.decode(), target, allow_unknown_field=True)
            else:
                target.ParseFromString(data)
        except (message.Error, text_format.Error, ValueError, RecursionError) as error:
            problem = str(error)[:200]
            continue
        if meta.graph_def.node and all(node.name and node.op.isprintable() and node.op for node in meta.graph_def.node):
            return meta
    raise ValueError(problem)


def untrained(meta: Any) -> set[str]:
    """The variables that a MetaGraphDef leaves out of its trainable ones. Without that list, each says for itself."""

    def listed(collection: str) -> dict[str, bool]:
        variables = map(variable_pb2.VariableDef.FromString, meta.collection_def[collection].bytes_list.value)
        return {variable.variable_name.removesuffix(":0"): variable.trainable for variable in variables}

    with suppress(message.Error):
        every, trainable = listed("variables"), listed("trainable_variables")
        return {name for name, says_so in every.items() if not (name in trainable if trainable else says_so)}
    return set()


def dtype_of(number: int) -> np.dtype | str:
    """A dtype that no array here can have is given by name."""
    number %= _REFERENCE
    with suppress(ValueError):
        return _DTYPES[number] if number in _DTYPES else types_pb2.DataType.Name(number).removeprefix("DT_").lower()
    return f"number {number}"


def shape_of(proto: Any) -> Shape | None:
    return None if proto.unknown_rank else tuple(None if axis.size < 0 else axis.size for axis in proto.dim)


def tensor_of(proto: Any) -> np.ndarray | None:
    """None if its dtype is not supported. A repeated value takes no room."""
    dtype, shape = dtype_of(proto.dtype), shape_of(proto.tensor_shape)
    if isinstance(dtype, str):
        return None
    if shape is None or None in shape or math.prod(size or 1 for size in shape) > MAX_ELEMENTS:
        raise ValueError(f"a tensor has the shape {shape}")
    size = math.prod(shape)
    if proto.tensor_content:
        stored = np.frombuffer(proto.tensor_content, np.uint8 if dtype.kind == "b" else dtype.newbyteorder("<"))
        return stored.astype(dtype).reshape(shape)
    listed = getattr(proto, _FIELDS.get(dtype.name, "int_val"))
    values = np.array(listed, np.uint16).view(dtype) if dtype == np.float16 else np.array(listed, dtype)
    if len(values) <= 1:
        return np.broadcast_to(values[0] if len(values) else np.zeros((), dtype), shape)
    if len(values) > size or (len(values) < size and size > MAX_PADDED):
        raise ValueError(f"a tensor of shape {shape} lists {len(values)} values")
    return np.pad(values, (0, size - len(values)), "edge").reshape(shape)


def attribute(proto: Any, function: Callable[[str], Any]) -> Any:
    """An AttrValue as a number, text, dtype, shape, array or tuple of those. `function` resolves a function's name."""
    convert: dict[str, Callable[[Any], Any]] = {
        "s": lambda text: text.decode(errors="replace"),
        "i": int,
        "f": float,
        "b": bool,
        "type": dtype_of,
        "shape": shape_of,
        "tensor": tensor_of,
        "func": lambda func: function(func.name),
    }
    field = proto.WhichOneof("value")
    if field == "list":
        return tuple(read(item) for name, read in convert.items() for item in getattr(proto.list, name))
    return convert[field](getattr(proto, field)) if field in convert else None
