"""Recording the subgraphs of If and While, and replaying them. Outer values that a body uses become its inputs."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from sparcel.graph.ir import Graph, Value, add_node, ancestors, copy_node
from sparcel.graph.recorder import Recorder, recording, refuse, scope
from sparcel.graph.sparse import SparseRows, dense, flat_pairs, from_flat_pairs
from sparcel.graph.tracer import Tracer, bind, current, dims, lift, traced
from sparcel.graph.types import Array, Shape, Typed, with_size

MAX_DEPTH = 16


def as_body(graph: Graph, inputs: Sequence[Value], outputs: Sequence[Value]) -> Graph:
    """What `outputs` need of `graph`, as a subgraph. An input that is no value of `graph` is one that it ignores."""
    body = taking(inputs)
    values = dict(zip(inputs, body.inputs, strict=True))
    for node in ancestors(graph, outputs):
        if node.outputs[0] not in values:
            values.update(
                zip(node.outputs, copy_node(body, node, map(values.__getitem__, node.inputs)).outputs, strict=True)
            )
    return with_results(body, [values[value] for value in outputs])


def taking(inputs: Sequence[Typed]) -> Graph:
    """The start of a subgraph."""
    body = Graph()
    for index, given in enumerate(inputs):
        add_node(body, "_Arg", (), {"index": index, "shape": given.shape, "dtype": given.dtype}, name=f"_Arg_{index}")
    return body


def with_results(body: Graph, outputs: Sequence[Value]) -> Graph:
    body.outputs = [
        add_node(body, "_Retval", [x], {"index": k}, name=f"_Retval_{k}").outputs[0] for k, x in enumerate(outputs)
    ]
    return body


def returned(body: Graph) -> list[Value]:
    return [value.node.inputs[0] if value.node.op == "_Retval" else value for value in body.outputs]


def replay(body: Graph, arguments: Mapping[Value, Array], outputs: Sequence[Value]) -> list[Tracer]:
    """Record again, in the trace in progress, what `outputs` need of a subgraph."""
    values: dict[Value, Value] = {}
    for node in ancestors(body, outputs):
        if node.op == "_Arg":
            values[node.outputs[0]] = lift(arguments[node.outputs[0]])
            continue
        with scope(source=node.source, **({"device": node.device} if node.device else {})):
            made = current().add(node.op, [values[value] for value in node.inputs], **node.attrs)
        values.update(zip(node.outputs, made.outputs, strict=True))
    return [traced(values[value]) for value in outputs]


def inner() -> Recorder:
    recorder = Recorder(parent=current())
    depth, outer = 0, recorder.parent
    while outer and outer.parent:
        depth, outer = depth + 1, outer.parent
    if depth >= MAX_DEPTH:
        raise refuse(f"conditionals and loops are nested more than {MAX_DEPTH} deep")
    return recorder


def _captured(recorders: Sequence[Recorder]) -> list[Value]:
    return list(dict.fromkeys(value for recorder in recorders for value in recorder.captures))


def _stackable(x: SparseRows) -> list[Array]:
    """Its pairs with a leading axis, other than the batch's, along which there may be any number of them."""
    parts = flat_pairs(x)
    for k in range(0, len(parts), 2):
        ids, rows = parts[k : k + 2]
        if None in dims(ids)[1:]:
            parts[k : k + 2] = ids.reshape(-1), rows.reshape(-1, *x.shape[1:])
        elif None not in dims(ids):
            parts[k : k + 2] = ids[None], rows[None]
    return parts


def _no_rows(x: Array) -> np.ndarray:
    return np.zeros(with_size(dims(x), 0, 0), x.dtype)


def branch(
    pred: Array, recorders: Sequence[Recorder], results: Sequence[Sequence[Any]], likes: Sequence[Array]
) -> list[Any]:
    """An If, from the true and the false branch's traces and results. Two sparse results give a sparse one.

    `likes` gives the shape of each result that may be sparse.
    """
    outputs: list[list[Array]] = [[], []]
    spans: list[slice | int] = []
    for pair in zip(*results, strict=True):
        start = len(outputs[0])
        sparse = all(isinstance(x, SparseRows) for x in pair)
        for side, (recorder, x) in enumerate(zip(recorders, pair, strict=True)):
            with recording(recorder):
                parts = _stackable(x) if sparse else [dense(x)]
            outputs[side] += parts
            outputs[1 - side] += map(_no_rows, parts) if sparse else ()
        spans.append(slice(start, len(outputs[0])) if sparse else start)
    values = []
    for recorder, mine in zip(recorders, outputs, strict=True):
        with recording(recorder):
            values.append([lift(x) for x in mine])
    captured = _captured(recorders)
    bodies = [
        as_body(r.graph, [r.captures.get(v, v) for v in captured], mine)
        for r, mine in zip(recorders, values, strict=True)
    ]
    made = bind("If", traced(lift(pred)), *map(traced, captured), then_branch=bodies[0], else_branch=bodies[1])
    for k, (a, b) in enumerate(zip(*map(returned, bodies), strict=True)):
        if a.node.op == b.node.op == "_Arg" and a.name == b.name:  # so that a table passed through is still itself
            made[k] = traced(captured[a.node.attrs["index"]])
    return [
        made[span] if isinstance(span, int) else from_flat_pairs(made[span], like)
        for span, like in zip(spans, likes, strict=True)
    ]


class Loop:
    """A While under construction. Record its body under `recorder`; carried values can be added at any time."""

    def __init__(self) -> None:
        self.recorder = inner()
        self._firsts: list[Array] = []
        self._carried: list[Value] = []
        self._nexts: dict[int, Value] = {}

    def carry(self, first: Array, shape: Shape | None = None) -> int:
        """The new carried value's number."""
        self._firsts.append(first)
        node = self.recorder.add("Input", shape=dims(first) if shape is None else shape, dtype=first.dtype)
        self._carried.append(node.outputs[0])
        return len(self._carried) - 1

    def __getitem__(self, number: int) -> Tracer:
        return Tracer(self.recorder, self._carried[number])

    def __setitem__(self, number: int, following: Array) -> None:
        self._nexts[number] = lift(following)

    def collect(self, rows: Array) -> int:
        """Carry every round's `rows`, joined along the first axis."""
        if None in dims(rows)[1:]:
            raise refuse(
                "a loop cannot collect, or keep for its gradient, a value whose shape depends on data; "
                "write a Python loop, or pad the value to a fixed shape"
            )
        number = self.carry(_no_rows(rows), with_size(dims(rows), 0, None))
        self[number] = bind("Append", self[number], rows)
        return number

    def add_up(self, x: Any, like: Array) -> Callable[[Sequence[Tracer]], Any]:
        """Carry the sum of every round's `x`, sparse if that is. Gives what finds it among the loop's results."""
        if isinstance(x, SparseRows):
            numbers = [self.collect(part) for part in _stackable(x)]
            return lambda results: from_flat_pairs([results[k] for k in numbers], like)
        with recording(self.recorder.parent):
            number = self.carry(np.zeros_like(like, np.promote_types(like.dtype, np.float32)))  # float16 would stall
        self[number] = self[number] + x
        return lambda results: results[number]

    def close(self, cond: Callable[[list[Tracer]], Array]) -> list[Tracer]:
        """Add the node to the trace around the loop, and give the last carried values."""
        test = inner()
        with recording(test):
            inputs = [test.add("Input", shape=v.shape, dtype=v.dtype).outputs[0] for v in self._carried]
            pred = lift(cond([traced(value) for value in inputs]))
        captured, body = _captured([test, self.recorder]), self.recorder
        nexts = [self._nexts.get(k, value) for k, value in enumerate(self._carried)]
        firsts = [traced(lift(first)) for first in self._firsts]
        made = bind(
            "While",
            *firsts,
            *map(traced, captured),
            cond=as_body(test.graph, [*inputs, *(test.captures.get(v, v) for v in captured)], [pred]),
            body=as_body(body.graph, [*self._carried, *(body.captures.get(v, v) for v in captured)], nexts),
        )
        return [
            first if new is old else last
            for first, old, new, last in zip(firsts, self._carried, nexts, made, strict=True)
        ]
