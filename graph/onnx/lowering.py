"""Running a graph of ONNX nodes as NumPy. An op that the table lacks runs as ONNX's own expansion of it."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from onnx import FunctionProto, TypeProto, helper, numpy_helper

from sparcel.graph.ir import Graph, Node, Value, ancestors
from sparcel.graph.onnx.bags import NoBags, pooled
from sparcel.graph.onnx.reader import Model, Scope, opsets_of
from sparcel.graph.onnx.table import LOWERINGS, bindings, schema_of, with_context
from sparcel.graph.onnx.tensors import CODES, Unsupported
from sparcel.graph.partial_shapes import settled
from sparcel.graph.specialize import Bindings, lowering
from sparcel.graph.tracer import is_traced
from sparcel.graph.types import Array


def lower(graph: Graph, given: Bindings, fetches: Sequence[Value]) -> tuple[list[Array], dict[str, Array]]:
    token = bindings.set(given)
    try:
        outputs = _run(graph, fetches, given.source)
    finally:
        bindings.reset(token)
    for fetch, output in zip(fetches, outputs, strict=True):
        with lowering(fetch.node):
            if output is None or isinstance(output, list):
                raise ValueError("it gives a sequence or nothing, and only tensors can be fetched")
    return outputs, {}


def _run(graph: Graph, wanted: Sequence[Value], source: Callable[[Node], Any]) -> list[Any]:
    """A value is an array, a list for a sequence, or None for an optional that is left out."""
    values: dict[Value, Any] = {}
    for node in ancestors(graph, wanted):
        if node.op == "Const":
            made = [np.broadcast_to(node.attrs["value"], node.outputs[0].shape)]
        elif node.op != "Imported" or node.attrs["kind"] == "Argument":
            made = [source(node)]
        else:
            with lowering(node):
                made = _apply(node, [values[value] for value in node.inputs])
        values.update(zip(node.outputs, made, strict=True))
    return [values[value] for value in wanted]


def _call(body: Graph, outer: Sequence[Any], *arguments: Any) -> list[Any]:
    formal = {value.node: x for value, x in zip(body.inputs, arguments, strict=False)}
    return _run(
        body, body.outputs, lambda node: outer[node.attrs["outer"]] if "outer" in node.attrs else formal.get(node)
    )


def _apply(node: Node, inputs: Sequence[Any]) -> list[Any]:
    kind, opset, count = node.attrs["kind"], node.attrs["opset"], len(node.outputs)
    arguments = [None if k is None else inputs[k] for k in node.attrs["given"]]
    attributes = dict(node.attrs["attributes"])
    if kind == "Loop" and count == 1 and (bags := _as_bags(attributes["body"], inputs, *arguments)) is not None:
        return [bags]
    if kind in LOWERINGS:
        attributes = {k: partial(_call, v, inputs) if isinstance(v, Graph) else v for k, v in attributes.items()}
        result = LOWERINGS[kind](*arguments, **with_context(LOWERINGS[kind], attributes, opset=opset, outputs=count))
    else:
        result = tuple(_call(_expansion(kind, opset, arguments, attributes, count), (), *arguments))
    made = result if isinstance(result, tuple) else (result,)
    if len(made) < count:
        raise ValueError(f"it has {len(made)} outputs, not {count}")
    return [np.asarray(y) if isinstance(y, np.generic) else settled(y) for y in made[:count]]


def _as_bags(body: Graph, outer: Sequence[Any], most: Any = None, going: Any = None, *state: Any) -> Array | None:
    def fixed(value: Value) -> Any:
        for node in ancestors(body, [value]):
            if not (node.op == "Const" or "outer" in node.attrs or node.attrs["kind"] == "Cast"):
                raise NoBags
        return _run(body, [value], lambda node: outer[node.attrs["outer"]])[0]

    if not state and most is not None and not is_traced(most, going) and (going is None or going):
        with suppress(NoBags):
            return pooled(body, fixed, int(most.item()))
    return None


def _expansion(kind: str, opset: int, arguments: Sequence[Any], attributes: Mapping[str, Any], count: int) -> Graph:
    schema, model = schema_of(kind, opset), Model()
    if schema is None:
        raise Unsupported("this op is not supported")
    if schema.has_context_dependent_function:
        node = helper.make_node(
            schema.name,
            ["" if x is None else f"x{k}" for k, x in enumerate(arguments)],
            [f"y{k}" for k in range(count)],
            domain=schema.domain,
        )
        for key, value in attributes.items():
            value = numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
            node.attribute.append(helper.make_attribute(key, value, attr_type=int(schema.attributes[key].type)))
        data = schema.get_context_dependent_function_with_opset_version(
            _nearest(schema.context_dependent_function_opset_versions, opset),
            node.SerializeToString(),
            [_type_proto(x).SerializeToString() for x in arguments],
        )
    else:
        data = schema.get_function_with_opset_version(_nearest(schema.function_opset_versions, opset))
    function, reader = FunctionProto.FromString(data), Scope(model, {})
    stated = {key: item.default_value for key, item in schema.attributes.items() if item.default_value.type}
    defaults = {key: reader.attribute(proto, []) for key, proto in stated.items()}
    body = Scope(model, {"": opset, **opsets_of(function)}, {**defaults, **attributes}).function(function)
    if model.unsupported or not body.outputs:
        raise Unsupported(f"its definition needs {', '.join(sorted(model.unsupported)) or 'other inputs'}")
    return body


def _nearest(versions: Sequence[int], opset: int) -> int:
    """Some ops are defined in terms of a later opset than their own."""
    return max((version for version in versions if version <= opset), default=min(versions))


def _type_proto(x: Any) -> TypeProto:
    return TypeProto() if x is None else helper.make_tensor_type_proto(CODES[x.dtype], x.shape)
