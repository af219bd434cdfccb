"""An ONNX file as a graph. Each value keeps its ONNX name, as the name of the node that gives it."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import AttributeProto, helper

from sparcel.graph.errors import FormatError, GraphError, printable
from sparcel.graph.ir import Graph, Node, Value, add_node
from sparcel.graph.onnx.table import LOWERINGS, NEWEST_OPSET, schema_of, signature, with_context
from sparcel.graph.onnx.tensors import Unsupported, array_of, declared_type, dtype_of
from sparcel.graph.onnx.tuning import settings
from sparcel.graph.types import Type

MAX_NESTING = 20  # of bodies and function calls
MAX_NODES = 300_000  # with every call of a function counted
_RETIRED = {("Scan", 8), ("Tile", 1)}  # first versions that meant something else
_UNKNOWN: Any = (None, None)
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")
_LITERALS = {"value_float": np.float32, "value_floats": np.float32, "value_int": np.int64, "value_ints": np.int64}


@dataclass
class Model:
    """What all the graphs of one file share."""

    path: Path | None = None
    functions: Mapping[tuple[str, str, str], Any] = field(default_factory=dict)
    unsupported: set[str] = field(default_factory=set)
    nodes: int = 0

    @contextmanager
    def noting(self) -> Iterator[None]:
        """Go on after what is not supported, so that one error can list it all."""
        try:
            yield
        except Unsupported as error:
            self.unsupported.add(str(error))


def read(path: str | os.PathLike[str]) -> Graph:
    name, model = repr(os.fspath(path)), Model(Path(path))
    try:
        proto = onnx.load_model_from_string(Path(path).read_bytes())
        if not proto.graph.output:
            raise ValueError("it has no graph with outputs")
        model.functions = {(f.domain, f.name, f.overload): f for f in proto.functions}
        graph = Scope(model, opsets_of(proto) if proto.ir_version >= 3 else {"": 1}).main(proto.graph)
    except OSError as error:
        raise FormatError(f"{name} cannot be read: {error.strerror}") from error
    except (DecodeError, GraphError, ValueError, TypeError, LookupError, ArithmeticError) as error:
        raise FormatError(printable(f"{name} is not a valid ONNX model: {error}")) from error
    if model.unsupported:
        raise FormatError(
            printable(f"{name} uses what Sparcel does not support: {', '.join(sorted(model.unsupported))}")
        )
    return graph


def opsets_of(proto: Any) -> dict[str, int]:
    return {_domain(entry): entry.version for entry in proto.opset_import}


@dataclass
class Scope:
    """Builds one graph. A body's inputs and the outer values that it reads are nodes of the kind `Argument`."""

    model: Model
    opsets: Mapping[str, int]
    arguments: Mapping[str, Any] = field(default_factory=dict)  # the attributes of the function being expanded
    depth: int = 0
    outer: tuple[Scope, list[Value]] | None = None  # the scope around a body, and the inputs of the body's node
    graph: Graph = field(default_factory=Graph)
    values: dict[str, Value] = field(default_factory=dict)

    def main(self, proto: Any) -> Graph:
        stored = {tensor.name for tensor in proto.initializer}
        for info in proto.input:
            if info.name not in stored:
                shape, dtype = self._type(info)
                if dtype is None:
                    raise ValueError(f"input {info.name!r} has no element type")
                self._define(info.name, "Input", (), shape=shape, dtype=dtype)
        fixed = settings(proto.node)
        self._initializers(proto, stored - fixed)
        nodes = [node for node in proto.node if not self._copied_setting(node, fixed)]
        self._nodes(nodes, {info.name: self._type(info) for info in proto.output})
        self.graph.outputs = [self._value(info.name) for info in proto.output]
        if not any(node.op == "Imported" for node in self.graph.nodes):  # its open shapes still need `specialize`
            add_node(self.graph, "Imported", (), _imported("Argument", [_UNKNOWN]))
        return self.graph

    def _copied_setting(self, node: Any, fixed: set[str]) -> bool:
        """Defines a setting that is stored as a copy of a weight, as a new batch norm's variance is of its scale."""
        weight = self.values.get(node.input[0]) if node.op_type == "Identity" and node.output[0] in fixed else None
        if weight is None or weight.node.op != "Variable":
            return False
        self._define(node.output[0], "Const", (), value=weight.node.attrs["init"], shape=weight.shape)
        return True

    def function(self, proto: Any) -> Graph:
        return self._body(proto, proto.input, proto.output)

    def _body(self, proto: Any, inputs: Sequence[str], outputs: Sequence[str]) -> Graph:
        if self.depth > MAX_NESTING:
            raise ValueError(f"its bodies and functions are nested more than {MAX_NESTING} deep")
        self.graph.inputs = [self._argument(name) for name in inputs]
        self._nodes(proto.node, {})
        # A function may leave out the optional outputs that its caller does not ask for.
        known = [name for name in outputs if self.outer or name in self.values]
        self.graph.outputs = [self._value(name) if name in known else self._argument(name) for name in outputs]
        return self.graph

    def _type(self, info: Any) -> Type:
        with self.model.noting():
            return declared_type(info.type)
        return Type((), np.dtype(bool))

    def _array(self, tensor: Any) -> np.ndarray:
        with self.model.noting():
            return array_of(tensor, self.model.path)
        return np.zeros(())

    def _define(self, name: str, op: str, inputs: Sequence[Value], /, **attrs: Any) -> Node:
        self.model.nodes += 1
        if self.model.nodes > MAX_NODES:
            raise ValueError(f"it has more than {MAX_NODES} nodes")
        if name in self.values or not isinstance(name, str):
            raise ValueError(f"the value {name!r} is defined twice, or not named by text")
        node = add_node(self.graph, op, inputs, attrs, name=name or f"${len(self.graph.nodes)}")
        if name:
            self.values[name] = node.outputs[0]
        return node

    def _argument(self, name: str, **attrs: int) -> Value:
        return self._define(name, "Imported", (), **_imported("Argument", [_UNKNOWN]), **attrs).outputs[0]

    def _value(self, name: str) -> Value:
        if name not in self.values:
            if self.outer is None:
                raise ValueError(f"the value {name!r} is used and never defined")
            scope, inputs = self.outer
            inputs.append(scope._value(name))
            self._argument(name, outer=len(inputs) - 1)
        return self.values[name]

    def _initializers(self, proto: Any, weights: set[str]) -> None:
        for tensor in proto.initializer:
            array = self._array(tensor)
            if tensor.name in weights and array.dtype.kind == "f" and array.ndim and array.size:
                self._define(tensor.name, "Variable", (), shape=array.shape, dtype=array.dtype, init=array, fixed=True)
            elif tensor.name not in self.values or not self.outer:
                self._define(tensor.name, "Const", (), value=array, shape=array.shape)
        for sparse in proto.sparse_initializer:
            self.model.unsupported.add("sparse initializers")
            self._argument(sparse.values.name)

    def _nodes(self, nodes: Sequence[Any], types: Mapping[str, Type]) -> None:
        for node in _in_order(nodes):
            self._node(node, types)

    def _node(self, node: Any, types: Mapping[str, Type]) -> None:
        domain, names = _domain(node), list(node.output)
        kind = f"{domain}.{node.op_type}" if domain else node.op_type
        while names and not names[-1]:
            names.pop()
        inputs = [self._value(name) for name in node.input if name]
        places = iter(range(len(inputs)))
        given = [next(places) if name else None for name in node.input]
        while given and given[-1] is None:
            given.pop()
        attributes = self._attributes(node.attribute, inputs)
        if not names:
            return
        if kind == "Constant" and len(attributes) == 1 and attributes.keys() <= {"value", *_LITERALS}:
            [(key, literal)] = attributes.items()
            array = np.asarray(literal, _LITERALS.get(key)) if key != "value" else literal
            if not isinstance(array, np.ndarray):
                raise ValueError(f"the constant {names[0]!r} holds no tensor")
            self._define(names[0], "Const", (), value=array, shape=array.shape)
            return
        if function := self.model.functions.get((node.domain, node.op_type, node.overload)):
            arguments = self._attributes(function.attribute_proto, []) | attributes
            callee = Scope(self.model, {**self.opsets, **opsets_of(function)}, arguments, self.depth + 1)
            kind, attributes = "Call", {"body": callee.function(function)}
        elif domain not in self.opsets:
            raise ValueError(f"it names no opset for {kind}")
        opset = self.opsets.get(domain, 1)
        with self.model.noting():
            _check(kind, opset, given, attributes)
        attrs = _imported(kind, [types.get(name, _UNKNOWN) for name in names], attributes)
        made = self._define(names[0], "Imported", inputs, **attrs, opset=opset, given=tuple(given))
        for name, value in zip(names[1:], made.outputs[1:], strict=True):
            if name:
                alias = _imported("Identity", [types.get(name, _UNKNOWN)])
                self._define(name, "Imported", [value], **alias, opset=1, given=(0,))

    def _attributes(self, protos: Sequence[Any], inputs: list[Value]) -> dict[str, Any]:
        """A body appends the values that it reads to `inputs`."""
        found = {}
        for proto in protos:
            if not proto.ref_attr_name:
                found[proto.name] = self.attribute(proto, inputs)
            elif proto.ref_attr_name in self.arguments:
                found[proto.name] = self.arguments[proto.ref_attr_name]
        found.pop("consumed_inputs", None)  # a hint on memory, in the first opsets
        return found

    def attribute(self, proto: Any, inputs: list[Value]) -> Any:
        if proto.type == AttributeProto.TENSOR or proto.HasField("t"):
            return self._array(proto.t)
        if proto.type == AttributeProto.GRAPH:
            body = Scope(self.model, self.opsets, self.arguments, self.depth + 1, (self, inputs))
            stored = {tensor.name for tensor in proto.g.initializer}
            body._initializers(proto.g, set())
            formal = [info.name for info in proto.g.input if info.name not in stored]
            return body._body(proto.g, formal, [info.name for info in proto.g.output])
        if proto.type == AttributeProto.TYPE_PROTO:
            return None  # only an empty Optional states one, and lowering needs none
        value = helper.get_attribute_value(proto)
        items = [x.decode() if isinstance(x, bytes) else x for x in (value if isinstance(value, list) else [value])]
        if not all(isinstance(x, (int, float, str)) for x in items):
            self.model.unsupported.add(
                f"attributes of the type {AttributeProto.AttributeType.Name(proto.type).lower()}"
            )
            return None
        return tuple(items) if isinstance(value, list) else items[0]


def _imported(kind: str, types: Sequence[Any], attributes: Mapping[str, Any] | None = None) -> dict[str, Any]:
    pairs = tuple((attributes or {}).items())
    return {"dialect": "onnx", "kind": kind, "types": tuple(map(tuple, types)), "attributes": pairs}


def _domain(proto: Any) -> str:
    return "" if proto.domain == "ai.onnx" else proto.domain


def _check(kind: str, opset: int, given: Sequence[Any], attributes: Mapping[str, Any]) -> None:
    schema = schema_of(kind, opset)
    if kind not in LOWERINGS:
        if not (schema and (schema.has_function or schema.has_context_dependent_function)):
            raise Unsupported(kind)
        if extra := [key for key, x in attributes.items() if key not in schema.attributes or isinstance(x, Graph)]:
            raise Unsupported(f"{kind} with {' and '.join(sorted(extra))}")
    elif schema and (schema.since_version > NEWEST_OPSET or (kind, schema.since_version) in _RETIRED):
        raise Unsupported(f"{kind} of opset {opset}")
    else:
        try:
            signature(LOWERINGS[kind]).bind(*given, **with_context(LOWERINGS[kind], attributes, opset=0, outputs=0))
        except TypeError as error:
            raise Unsupported(f"{kind} in this form ({error})") from None
    for key in _TYPE_ATTRIBUTES:
        if attributes.get(key):
            dtype_of(attributes[key])


def _reads(node: Any) -> Iterator[str]:
    """The names that a node reads, in its bodies too."""
    yield from node.input
    for body in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
        own = {x.name for x in (*body.input, *body.initializer)} | {name for x in body.node for name in x.output}
        names = [*(name for inner in body.node for name in _reads(inner)), *(info.name for info in body.output)]
        yield from (name for name in names if name not in own)


def _in_order(nodes: Sequence[Any]) -> Sequence[Any]:
    """ONNX asks for dependency order, but some exporters do not keep it."""
    makers = {name: k for k, node in enumerate(nodes) for name in node.output if name}
    needs = {k: [makers[name] for name in _reads(node) if name in makers] for k, node in enumerate(nodes)}
    if all(before < k for k in needs for before in needs[k]):
        return nodes
    return [nodes[k] for k in TopologicalSorter(needs).static_order()]
