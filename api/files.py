"""Opening a stored graph (Sparcel's own, ONNX's or TensorFlow's) or plan."""

import operator
import os
from collections.abc import Mapping, Sequence
from typing import Any

from sparcel.graph.codec import is_document, read_document, verified_graph
from sparcel.graph.errors import FormatError, GraphError, printable
from sparcel.graph.ir import Graph
from sparcel.graph.specialize import dialect_named
from sparcel.graph.types import fits, type_of
from sparcel.partition.plan_file import decode_plan

# A protobuf starts with its lowest field. Field 1 is a number in ONNX (the IR version); TensorFlow's is a message.
_ONNX_START = b"\x08"
_SAVED_MODEL_START = b"\x08\x01\x12"  # or a model of ONNX's very first version
_SAVED_MODEL = "is a TensorFlow SavedModel, which is not read; save a frozen GraphDef or a MetaGraphDef instead"


def load(path: str | os.PathLike[str], shapes: Mapping[str, Sequence[int | None]] | None = None) -> Any:
    """The Graph in a Sparcel, ONNX or TensorFlow file, or a saved Plan, whatever the file is called.

    `shapes` fixes sizes that the file leaves open, by input name. Only planning without data needs it.
    """
    name = repr(os.fspath(path))
    try:
        with open(path, "rb") as file:
            head = file.read(16)
    except OSError as error:
        if os.path.isfile(os.path.join(path, "saved_model.pb")):
            raise FormatError(f"{name} {_SAVED_MODEL}") from None
        raise FormatError(f"{name} cannot be read: {error.strerror}") from error
    if not head:
        raise FormatError(f"{name} is empty")
    if is_document(head):
        graph: Any = read_document(path, {"graph": verified_graph, "plan": decode_plan})
    elif head.startswith(_ONNX_START):
        graph = _onnx(path, head)
    elif head[:1] in b"\x0a\x12\x18\x22" or head.lstrip()[:1] in b"#" or head.lstrip()[:1].islower():
        graph = dialect_named("tensorflow").read(path)
    else:
        raise FormatError(f"{name} is not a Sparcel, ONNX or TensorFlow graph")
    if shapes and not isinstance(graph, Graph):
        raise GraphError(f"{name} holds a plan, whose shapes are fixed; leave out `shapes`")
    for input_name, shape in (shapes or {}).items():
        _fix_shape(graph, input_name, shape)
    return graph


def _onnx(path: str | os.PathLike[str], head: bytes) -> Graph:
    try:
        return dialect_named("onnx").read(path)
    except FormatError:
        if head.startswith(_SAVED_MODEL_START):
            raise FormatError(f"{os.fspath(path)!r} {_SAVED_MODEL}") from None
        raise


def _fix_shape(graph: Graph, name: str, given: Sequence[int | None]) -> None:
    value = next((value for value in graph.inputs if name in (value.name, f"{value.name}:0")), None)
    if value is None:
        raise GraphError(f"shapes names {name!r}, but the inputs are {[value.name for value in graph.inputs]}")
    try:
        shape = tuple(None if n is None else operator.index(n) for n in given)
    except TypeError:
        raise GraphError(f"the shape of {name!r} must be a sequence of sizes, not {given!r}") from None
    if not fits(shape, value.shape) or any(n < 0 for n in shape if n):
        raise GraphError(printable(f"input {name!r} has the type {type_of(value)}, and cannot take the shape {shape}"))
    if any(node.op == "Imported" for node in graph.nodes):  # a traced graph's open sizes depend on data
        value.shape = tuple(m if n is None else n for n, m in zip(shape, value.shape or shape, strict=True))
        value.node.attrs = {**value.node.attrs, "shape": value.shape}
