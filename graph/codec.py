"""Graphs as msgpack, and the envelope that all of Sparcel's msgpack files share.

A file is the map {"sparcel": kind, "version": n, "crc32": checksum, "body": [chunks of packed bytes]}.
Files are untrusted: dtypes come from an allow-list, and every type is inferred again on loading.
"""

import math
import os
import zlib
from collections.abc import Callable
from dataclasses import astuple
from pathlib import Path
from typing import Any, TypeVar

import msgpack
import numpy as np

from sparcel.graph.errors import FormatError, GraphError
from sparcel.graph.initializers import KINDS, Initializer
from sparcel.graph.ir import Graph, Value, add_node
from sparcel.graph.types import DTYPES
from sparcel.graph.verify import verify

T = TypeVar("T")
VERSIONS = {"graph": 1, "plan": 1, "vocabulary": 1}
MAX_NESTING = 64
_CHUNK = 1 << 30  # msgpack refuses a value of 4 GiB
_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, GraphError, msgpack.UnpackException)


def encode_graph(graph: Graph) -> dict[str, Any]:
    numbers = {node: k for k, node in enumerate(graph.nodes)}

    def reference(value: Value) -> tuple[int, int]:
        return numbers[value.node], value.port

    return {
        "nodes": [
            (
                node.name,
                node.op,
                [reference(value) for value in node.inputs],
                [numbers[before] for before in node.control],
                {key: encode_attr(attr) for key, attr in node.attrs.items()},
                node.device,
                node.source,
            )
            for node in graph.nodes
        ],
        "inputs": [reference(value) for value in graph.inputs],
        "outputs": [reference(value) for value in graph.outputs],
        "updates": {name: reference(value) for name, value in graph.updates.items()},
    }


def decode_graph(body: dict[str, Any], depth: int = 0) -> Graph:
    graph = Graph()

    def value(reference: tuple[int, int]) -> Value:
        return graph.nodes[reference[0]].outputs[reference[1]]

    for name, op, inputs, control, attrs, device, source in body["nodes"]:
        if not all(isinstance(text, str) for text in (name, device or "", source or "")) or name in graph:
            raise ValueError(f"node {name!r} is named twice, or not by text")
        attrs = {key: decode_attr(attr, depth + 1) for key, attr in attrs.items()}
        before = [graph.nodes[k] for k in control]
        add_node(graph, op, map(value, inputs), attrs, name=name, control=before, device=device, source=source)
    graph.inputs, graph.outputs = [*map(value, body["inputs"])], [*map(value, body["outputs"])]
    graph.updates = {name: value(reference) for name, reference in body["updates"].items()}
    return graph


def encode_attr(attr: Any) -> Any:
    """Scalars and tuples stand for themselves; anything else is a map from its kind to its content."""
    if isinstance(attr, (tuple, list)):
        return [encode_attr(item) for item in attr]
    if isinstance(attr, np.ndarray):
        return {"array": (attr.dtype.name, attr.shape, _chunks(attr.tobytes()))}
    if isinstance(attr, np.dtype):
        return {"dtype": attr.name}
    if isinstance(attr, Graph):
        return {"graph": encode_graph(attr)}
    if isinstance(attr, Initializer):
        return {"initializer": encode_attr(astuple(attr))}
    return attr.item() if isinstance(attr, np.generic) else attr


def decode_attr(attr: Any, depth: int = 0) -> Any:
    if depth > MAX_NESTING:
        raise ValueError(f"it is nested more than {MAX_NESTING} deep")
    if isinstance(attr, (tuple, list)):
        return tuple([decode_attr(item, depth + 1) for item in attr])
    if not isinstance(attr, dict):
        return attr
    match next(iter(attr.items()), None):
        case "array", (name, shape, chunks):
            data = bytearray().join(chunks)
            if min(shape, default=0) < 0 or math.prod(shape) * DTYPES[name].itemsize != len(data):
                raise ValueError(f"{len(data)} bytes are not an array of shape {shape}")
            return np.frombuffer(data, DTYPES[name]).reshape(shape)
        case "dtype", name:
            return DTYPES[name]
        case "graph", body:
            return decode_graph(body, depth)
        case "initializer", fields if fields[0] in KINDS:
            return Initializer(*decode_attr(fields, depth + 1))
    raise ValueError("an attribute is of no known kind")


def pack(body: Any) -> bytes:
    return msgpack.packb(body, unicode_errors="surrogatepass")


def unpack(data: bytes) -> Any:
    return msgpack.unpackb(data, use_list=False, unicode_errors="surrogatepass")


def write_document(path: str | os.PathLike[str], kind: str, body: Any) -> None:
    """The file appears whole or not at all."""
    data, draft = pack(body), Path(f"{os.fspath(path)}.{os.getpid()}.partial")
    try:
        draft.write_bytes(
            pack({"sparcel": kind, "version": VERSIONS[kind], "crc32": zlib.crc32(data), "body": _chunks(data)})
        )
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def is_document(head: bytes) -> bool:
    """Whether a file that starts like this is one of Sparcel's."""
    return head[1:].startswith(pack("sparcel"))


def read_document(path: str | os.PathLike[str], readers: dict[str, Callable[[Any], T]]) -> T:
    """What the reader for the file's kind makes of its body."""
    name = repr(os.fspath(path))
    try:
        envelope = unpack(Path(path).read_bytes())
        kind, version, data = envelope["sparcel"], envelope["version"], b"".join(envelope["body"])
        if kind not in readers:
            raise FormatError(f"{name} holds a {kind!r}, not a {' or a '.join(readers)}")
        if version not in range(1, VERSIONS[kind] + 1):
            raise FormatError(f"{name} has the format version {version!r}; upgrade Sparcel to read it")
        if zlib.crc32(data) != envelope["crc32"]:
            raise FormatError(f"{name} is damaged: its checksum does not match")
        return readers[kind](unpack(data))
    except OSError as error:
        raise FormatError(f"{name} cannot be read: {error.strerror}") from error
    except _MALFORMED as error:
        raise FormatError(f"{name} is not a valid Sparcel file: {error}") from error


def verified_graph(body: dict[str, Any]) -> Graph:
    graph = decode_graph(body)
    verify(graph)
    return graph


def _chunks(data: bytes) -> list[bytes]:
    return [data[start : start + _CHUNK] for start in range(0, len(data), _CHUNK)]
