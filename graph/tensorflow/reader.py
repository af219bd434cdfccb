"""A TensorFlow file as a graph of Input, Variable, Const and Imported nodes, with its control flow as it was."""

import os
import re
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from sparcel.graph.bodies import taking
from sparcel.graph.dataflow.order import DATAFLOW_OPS, before, kind, ordered
from sparcel.graph.errors import FormatError, GraphError, printable, warn
from sparcel.graph.ir import Graph, Node, Value, add_node
from sparcel.graph.recorder import compact
from sparcel.graph.tensorflow import protos
from sparcel.graph.tensorflow.first_values import give_first_values
from sparcel.graph.tensorflow.lowering import writes
from sparcel.graph.tensorflow.rules import RULES
from sparcel.graph.types import Type

MAX_OUTPUTS = 1 << 12  # of one node
MAX_CALL_DEPTH = 24
_UNKNOWN = (None, None)
_SHOWN_ONLY = {"Assert": 1, "Print": 1, "PrintV2": 0}  # inputs past this many are only for printing
_NOT_RESULTS = re.compile("NoOp|Assert|PrintV2|Switch|Const|Input|Placeholder(V2)?|Variable|LoopCond|NextIteration")
_GRADIENT = re.compile(r"(^|/)gradients(_\d+)?/")
_MERGED_SHAPE = re.compile(r"/cond_grad(_\d+)?/Merge_2$")  # the table's, for a sparse gradient that leaves a branch
_STORAGE = re.compile("Save|Restore|Sharded|MergeV2Checkpoints|.*Summary|(VarIs|IsVariable)Initialized")


class _BadGraph(FormatError, GraphError):
    """The file holds a graph, and that graph is malformed."""


def read(path: str | os.PathLike[str]) -> Graph:
    """The graph in a GraphDef or MetaGraphDef file, binary or text. Ops are refused only when a fetch needs them."""
    name = repr(os.fspath(path))
    try:
        meta = protos.meta_graph(Path(path).read_bytes())
        graph = _Reader(meta.graph_def, protos.untrained(meta)).graph()
        named = [
            out.name
            for key, signature in sorted(meta.signature_def.items())
            for _, out in sorted(signature.outputs.items())
        ]
        graph.outputs = _outputs(graph, named)
    except OSError as error:
        raise FormatError(f"{name} cannot be read: {error.strerror}") from error
    except GraphError as error:
        raise _BadGraph(printable(f"{name} is not a valid TensorFlow graph: {error}")) from error
    except (ValueError, TypeError, OverflowError) as error:
        raise FormatError(printable(f"{name} is not a valid TensorFlow graph: {error}")) from error
    give_first_values(graph)
    has_checkpoint = meta.HasField("saver_def") and Path(path).with_suffix(".index").is_file()
    if has_checkpoint or any("checkpoint_initializer" in node.name for node in graph.nodes):
        warn(f"TensorFlow's checkpoints are not read, so the variables of {name} start from their own initialisers")
    return graph


@dataclass(eq=False)
class _Stated:
    """A node as the file states it."""

    position: int
    name: str
    kind: str
    device: str
    attrs: dict[str, Any]
    inputs: list[tuple[str, int]]
    control: list[str]
    outputs: int = 1


class _Reader:
    def __init__(self, graph_def: Any, untrained: Container[str]) -> None:
        self.graph_def, self.untrained = graph_def, untrained
        self.library = {function.signature.name: function for function in graph_def.library.function}
        self.functions: dict[str, Graph | None] = {}
        self.depth = 0
        every = [*graph_def.node, *(node for function in self.library.values() for node in function.node_def)]
        self.pins = _pins({node.device for node in every})

    def graph(self) -> Graph:
        graph = Graph()
        self._add_all(graph, self.graph_def.node, {}, [])
        return graph

    def function(self, name: str) -> Graph | None:
        """None for one that is missing or calls itself, which matters only if it is needed."""
        if name in self.library and name not in self.functions:
            self.functions[name] = None
            self.depth += 1
            if self.depth > MAX_CALL_DEPTH:
                raise ValueError(f"its functions call each other more than {MAX_CALL_DEPTH} deep")
            self.functions[name] = self._function(self.library[name])
            self.depth -= 1
        return self.functions.get(name)

    def _function(self, function: Any) -> Graph:
        signature = function.signature
        body = taking([Type(*_UNKNOWN)] * len(signature.input_arg))  # type: ignore[arg-type]
        arguments = {
            argument.name: value.node for argument, value in zip(signature.input_arg, body.inputs, strict=True)
        }
        returned = [function.ret.get(output.name, "") for output in signature.output_arg]
        nodes, values = self._add_all(body, function.node_def, arguments, returned)
        effects = [_named(nodes, name) for name in sorted(function.control_ret.values())]
        for index, value in enumerate(values or _imported(body, "NoOp", "done", ()).outputs):
            body.outputs += add_node(body, "_Retval", [value], {"index": index}, control=effects).outputs
        return body

    def _add_all(
        self, graph: Graph, node_defs: Sequence[Any], made: dict[str, Node], wanted: Sequence[str]
    ) -> tuple[dict[str, Node], list[Value]]:
        kinds = {node.name: node.op for node in node_defs}
        if len(kinds) < len(node_defs) or kinds.keys() & made.keys():
            raise ValueError("two nodes have the same name")
        stated = {node.name: self._stated(k, node, kinds) for k, node in enumerate(node_defs)}
        results = [_reference(text, kinds) for text in wanted]
        for name, port in [*results, *(reference for node in stated.values() for reference in node.inputs)]:
            if name in stated:
                stated[name].outputs = max(stated[name].outputs, port + 1)

        def needs(node: _Stated) -> list[_Stated]:
            return [stated[name] for name in (*(name for name, _ in node.inputs), *node.control) if name in stated]

        def value(name: str, port: int) -> Value:
            if port >= len(_named(made, name).outputs):
                raise ValueError(f"node {name!r} has no output {port}")
            return made[name].outputs[port]

        for node in ordered([*stated.values()], needs, lambda n: n.position, lambda n: f"{n.kind} node {n.name!r}"):
            inputs, control = [value(*given) for given in node.inputs], [_named(made, name) for name in node.control]
            made[node.name] = self._add(graph, node, inputs, control, stated)
        return made, [value(*given) for given in results]

    def _stated(self, position: int, node: Any, kinds: dict[str, str]) -> _Stated:
        attrs = {key: protos.attribute(node.attr[key], self.function) for key in sorted(node.attr) if key[:1] != "_"}
        inputs = [_reference(text, kinds) for text in node.input if text[:1] != "^"]
        control = [text[1:] for text in node.input if text[:1] == "^"]
        op = node.op.removeprefix("Ref") if node.op.removeprefix("Ref") in (*DATAFLOW_OPS, "Identity") else node.op
        if op in self.library:
            op, attrs = "PartitionedCall", {"f": self.function(op)}
        if "_gradient_op_type" in node.attr and not op.endswith("PartitionedCall"):  # a call's is its function's
            attrs["own_gradient"] = True
        if op == "Merge":
            back = [given for given in inputs if kinds.get(given[0], "").endswith("NextIteration")]
            attrs = {"back_edge": back[0][0]} if back else {}
            inputs = [given for given in inputs if given not in back[:1]]
        count = RULES[op].count(attrs) if op in RULES else 1
        return _Stated(position, node.name, op, node.device, attrs, inputs[: _SHOWN_ONLY.get(op)], control, count)

    def _add(self, graph: Graph, node: _Stated, inputs: list[Value], control: list[Node], taken: Iterable[str]) -> Node:
        def beside(suffix: str) -> str:
            name = f"{node.name}/{suffix}"
            while name in taken:
                name += "_"
            return name

        attrs, dtype, shape = node.attrs, node.attrs.get("dtype"), node.attrs.get("shape")
        where: dict[str, Any] = {"control": control, "device": self.pins[node.device]}
        if node.kind == "Const" and isinstance(value := attrs.get("value"), np.ndarray):
            return add_node(
                graph, "Const", (), {"value": compact(value), "shape": value.shape}, name=node.name, **where
            )
        if node.kind in ("Placeholder", "PlaceholderV2", "PlaceholderWithDefault") and isinstance(dtype, np.dtype):
            old = shape == () and self.graph_def.versions.producer < 22  # when that also meant any shape
            fed = add_node(graph, "Input", (), {"shape": None if old else shape, "dtype": dtype}, name=node.name)
            if not inputs:
                return fed
            fed.attrs = {**fed.attrs, "or_default": beside("or_default")}
            return _imported(graph, node.kind, fed.attrs["or_default"], [*fed.outputs, *inputs], **where)
        fixed = isinstance(shape, tuple) and None not in shape and isinstance(dtype, np.dtype)
        if node.kind in ("Variable", "VariableV2", "VarHandleOp") and fixed:
            frozen = {"frozen": True} if node.name in self.untrained else {}
            return add_node(graph, "Variable", (), {"shape": shape, "dtype": dtype, **frozen}, name=node.name)
        if node.kind == "Merge" and _MERGED_SHAPE.search(node.name):  # both give it, and one may be in no branch
            inputs = [x for x in inputs if _is_bare_constant(x.node)][:1] or inputs
        if node.kind in DATAFLOW_OPS and (node.kind != "Merge" or len(inputs) != 1 or attrs):
            # TensorFlow lets a value change shape from side to side and from round to round, so none is stated.
            inputs = [
                x if x.dtype is None else _imported(graph, "Identity", beside("input"), [x]).outputs[0] for x in inputs
            ]
            kept: dict[str, Any] = {
                key: attrs[key] for key in ("frame_name", "is_constant", "back_edge") if key in attrs
            }
            return add_node(graph, node.kind, inputs, kept, name=node.name, **where)
        return _imported(graph, node.kind, node.name, inputs, node.outputs, attrs, **where)


def _is_bare_constant(node: Node) -> bool:
    while kind(node) in ("Cast", "Merge") and len(node.inputs) == 1 and not node.control:
        node = node.inputs[0].node
    return node.op == "Const" and not node.control


def _imported(
    graph: Graph, op: str, name: str, inputs: Sequence[Value], outputs: int = 1, attrs: Any = (), **where: Any
) -> Node:
    if outputs > MAX_OUTPUTS:
        raise ValueError(f"node {name!r} has more than {MAX_OUTPUTS} outputs")
    types = (_UNKNOWN,) * max(outputs, 1)  # even a node without outputs can be fetched
    stated = {"dialect": "tensorflow", "kind": op, "types": types, "attributes": tuple(dict(attrs).items())}
    return add_node(graph, "Imported", inputs, stated, name=name, **where)


def _named(nodes: dict[str, Node], name: str) -> Node:
    if name not in nodes:
        raise ValueError(f"it uses a node {name!r}, and has none of that name")
    return nodes[name]


def _reference(text: str, kinds: dict[str, str]) -> tuple[str, int]:
    """`node`, `node:port`, or within a function `node:output:position`."""
    name, *rest = text.split(":")
    if len(rest) > 2 or (rest and not rest[-1].isdecimal()):
        raise ValueError(f"{text!r} does not name a value")
    names = RULES[kinds[name]].outputs if kinds.get(name) in RULES else ()
    first = 0
    if len(rest) == 2 and len(names) > 1:
        if rest[0] not in names:
            raise ValueError(f"{text!r} does not name an output of {kinds[name]}")
        first = names.index(rest[0])
    return name, first + int(rest[-1] if rest else 0)


def _pins(devices: set[str]) -> dict[str, str | None]:
    """Device k of a lone process is "cpu:k". The devices of several tasks are numbered in order."""

    def number(pattern: str, device: str) -> int:
        found = re.search(pattern + r":(\d{1,9})", device, re.IGNORECASE)
        return int(found[1]) if found else -1

    places = {}
    for device in devices:
        job = re.search(r"/job:(?!localhost\b)(\w+)", device)
        task, index = number("/task", device), number("(?:cpu|gpu)", device)
        if job or index >= 0:
            places[device] = (job[1] if job else "", max(task, 0), max(index, 0))
    distinct = sorted(set(places.values()))
    several = any(job for job, _, _ in distinct)
    numbers = {device: distinct.index(place) if several else place[2] for device, place in places.items()}
    return {device: f"cpu:{numbers[device]}" if device in numbers else None for device in devices}


def _outputs(graph: Graph, named: Sequence[str]) -> list[Value]:
    """Those of the signatures, or else what nothing uses, apart from training, saving and summaries."""
    references = [_reference(text, {}) for text in dict.fromkeys(named)]
    if values := [
        value for name, port in references if name in graph for value in graph[name].outputs[port : port + 1]
    ]:
        return values
    excluded: set[Node] = set()
    for node in graph.nodes:
        if writes(node) or _STORAGE.match(kind(node)) or any(other in excluded for other in before(node)):
            excluded.add(node)
    used = {value.node for node in graph.nodes for value in node.inputs}
    used |= {other for node in graph.nodes for other in node.control}
    ends = [
        node for node in graph.nodes if node not in used and node not in excluded and not _GRADIENT.search(node.name)
    ]
    pivots = {
        node
        for node in ends
        if kind(node) == "Identity" and any(x.node.op in ("Switch", "Variable") for x in node.inputs)
    }
    ends = [node for node in ends if node not in pivots and not _NOT_RESULTS.fullmatch(kind(node))]
    return [value for node in ends for value in node.outputs[: 1 if node.op == "Merge" else None]]
