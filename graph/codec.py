"""Graphs as msgpack, and the envelope that all of Sparcel's msgpack files share.

A file is the map {"sparcel": kind, "version": n, "crc32": checksum, "body": [chunks of packed bytes]}.
Files are untrusted: dtypes come from an allow-list, and every type is inferred again on loading.
"""

import io
import os
import zlib
from collections.abc import Callable
from dataclasses import astuple
from pathlib import Path
from typing import Any, TypeVar

import msgpack
import numpy as np

from sparcel.graph.errors import FormatError, SparcelError, printable
from sparcel.graph.folders import written_whole
from sparcel.graph.initializers import Initializer
from sparcel.graph.ir import Graph, Value, add_node
from sparcel.graph.types import DTYPES
from sparcel.graph.verify import check_attributes, check_ends, check_types

T = TypeVar("T")
VERSIONS = {"graph": 1, "plan": 1, "vocabulary": 1}
MAX_NESTING = 100
_SHARDS_PER_EDGE = 8  # the one attribute that asks for outputs by number, and so for more memory than it takes
_CHUNK = 1 << 30  # msgpack refuses a value of 4 GiB
_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError, SparcelError)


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


def decode_graph(body: dict[str, Any], depth: int = 0, trusted: bool = True) -> Graph:
    """One that is not trusted is checked node by node, before a bad type can grow in the nodes that follow."""
    graph = Graph()
    spare = _SHARDS_PER_EDGE * sum(len(inputs) for _, _, inputs, *_ in body["nodes"])

    def value(reference: tuple[int, int]) -> Value:
        return graph.nodes[reference[0]].outputs[reference[1]]

    for name, op, inputs, control, attrs, device, source in body["nodes"]:
        if not (name and isinstance(name, str)) or name in graph:
            raise ValueError(f"node {name!r} is named twice, or not by text")
        if not (isinstance(device, str | None) and isinstance(source, str | None)):
            raise ValueError(f"the device and the source of node {name!r} must be text")
        attrs = {key: decode_attr(attr, depth + 1, trusted) for key, attr in attrs.items()}
        if not trusted:
            check_attributes(name, attrs)
            if (spare := spare - attrs.get("shards", 0)) < 0:
                raise ValueError(f"node {name!r} has outputs for far more shards than the graph reads")
        before = [graph.nodes[k] for k in control]
        node = add_node(graph, op, map(value, inputs), attrs, name=name, control=before, device=device, source=source)
        if not trusted:
            check_types(node)
    graph.inputs, graph.outputs = [*map(value, body["inputs"])], [*map(value, body["outputs"])]
    graph.updates = {name: value(reference) for name, reference in body["updates"].items()}
    if not trusted:
        check_ends(graph)
    return graph


def verified_graph(body: dict[str, Any]) -> Graph:
    return decode_graph(body, trusted=False)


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


def decode_attr(attr: Any, depth: int = 0, trusted: bool = True) -> Any:
    if depth > MAX_NESTING:
        raise ValueError(f"it is nested more than {MAX_NESTING} deep")
    if isinstance(attr, (tuple, list)):
        return tuple([decode_attr(item, depth + 1, trusted) for item in attr])
    if isinstance(attr, int | float | str | bytes | None):
        return attr
    match next(iter(attr.items()), None):
        case "array", (name, shape, chunks):
            data = bytearray().join(chunks)
            if min(shape, default=0) < 0:
                raise ValueError(f"an array cannot have the shape {shape}")
            array = np.frombuffer(data, DTYPES[name]).reshape(tuple(shape))
            return array.view(np.uint8).astype(bool) if name == "bool" else array  # NumPy counts on 0 and 1
        case "dtype", name:
            return DTYPES[name]
        case "graph", body:
            return decode_graph(body, depth, trusted)
        case "initializer", fields:
            return Initializer(*decode_attr(fields, depth + 1, trusted))
    raise ValueError("an attribute is of no known kind")


def pack(body: Any) -> bytes:
    return msgpack.packb(body, unicode_errors="surrogatepass")


def unpack(data: bytes) -> Any:
    return msgpack.unpackb(data, use_list=False, unicode_errors="surrogatepass")


def unpack_untrusted(data: bytes) -> Any:
    """msgpack makes room for a list before it reads the items, so a first pass sees that they are all there."""
    try:
        msgpack.Unpacker(io.BytesIO(data), max_buffer_size=0).skip()
    except msgpack.UnpackException as error:
        raise ValueError("it is cut short, nested too deeply, or not msgpack") from error
    return unpack(data)


def write_document(path: str | os.PathLike[str], kind: str, body: Any) -> None:
    data = pack(body)
    with written_whole(path) as file:
        file.write(pack({"sparcel": kind, "version": VERSIONS[kind], "crc32": zlib.crc32(data), "body": _chunks(data)}))


def is_document(head: bytes) -> bool:
    """Whether a file that starts like this is one of Sparcel's."""
    return head[1:].startswith(pack("sparcel"))


def read_document(path: str | os.PathLike[str], readers: dict[str, Callable[[Any], T]]) -> T:
    """What the reader for the file's kind makes of its body."""
    name = repr(os.fspath(path))
    try:
        envelope = unpack_untrusted(Path(path).read_bytes())
        kind, version, data = envelope["sparcel"], envelope["version"], b"".join(envelope["body"])
        if kind not in readers:
            raise FormatError(f"{name} holds a {kind!r:.40}, not a {' or a '.join(readers)}")
        if version not in range(1, VERSIONS[kind] + 1):
            raise FormatError(f"{name} has the format version {version!r:.40}; upgrade Sparcel to read it")
        if zlib.crc32(data) != envelope["crc32"]:
            raise FormatError(f"{name} is damaged: its checksum does not match")
        return readers[kind](unpack_untrusted(data))
    except OSError as error:
        raise FormatError(f"{name} cannot be read: {error.strerror}") from error
    except FormatError:
        raise
    except _MALFORMED as error:
        raise FormatError(printable(f"{name} is not a valid Sparcel file: {error!s:.400}")) from error


def _chunks(data: bytes) -> list[bytes]:
    return [data[start : start + _CHUNK] for start in range(0, len(data), _CHUNK)]
