"""Running what the fetches need as NumPy on traced values, which leaves a graph of primitives.

TensorFlow orders reads and writes of a variable only by edges. Here a write waits until nothing else is ready,
which is one of the orders that TensorFlow may take, and the same one every time.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from sparcel.graph.dataflow import functional_part, needed
from sparcel.graph.dataflow.order import kind, ordered
from sparcel.graph.errors import GraphError, printable
from sparcel.graph.ir import Graph, Node, Value
from sparcel.graph.partial_shapes import settled
from sparcel.graph.recorder import scope
from sparcel.graph.specialize import Bindings, lowering
from sparcel.graph.tensorflow.rules import RULES
from sparcel.graph.tensorflow.rules.table import Cell, Opaque, Walk, as_value, read, walking
from sparcel.graph.tensorflow.rules.updates import without_merging
from sparcel.graph.tracer import Tracer, asarray, bind
from sparcel.graph.types import Array

MAX_STEPS = 500_000  # nodes run while lowering; calls and unrolled loops multiply those of the file
_SOURCES = ("Input", "Variable", "Const", "_Arg")


def lower(graph: Graph, bindings: Bindings, fetches: Sequence[Value]) -> tuple[list[Array], dict[str, Array]]:
    """The fetches' values, and the next values of the variables that they write."""
    fetches = [graph[x.node.attrs["or_default"]].outputs[0] if "or_default" in x.node.attrs else x for x in fetches]
    _refuse_unsupported(needed(graph, fetches))
    part = functional_part(graph, fetches)
    first = _Lowering(graph, bindings)
    try:
        return first.results(part)
    except GraphError:
        if first.has_uneven_branches:
            with suppress(GraphError):
                return _Lowering(graph, bindings, uneven_branches=True).results(part)
        if not first.has_dynamic_sizes:
            raise
    return _Lowering(graph, bindings, fixed_sizes=True).results(part)


def attributes(node: Node) -> dict[str, Any]:
    return dict(node.attrs.get("attributes", ()) if node.op == "Imported" else node.attrs)


def with_subgraphs(nodes: Sequence[Node]) -> Iterator[Node]:
    stack, seen = [*nodes], set()
    while stack:
        yield (node := stack.pop())
        for attr in attributes(node).values():
            for graph in attr if isinstance(attr, tuple) else [attr]:
                if isinstance(graph, Graph) and graph not in seen:
                    seen.add(graph)
                    stack += needed(graph, graph.outputs)


def writes(node: Node) -> bool:
    """Whether a node, or any of its subgraphs, assigns to a variable."""
    return any(kind(inner) in RULES and RULES[kind(inner)].writes for inner in with_subgraphs([node]))


def _refuse_unsupported(nodes: Sequence[Node]) -> None:
    missing = {kind(n): n.name for n in with_subgraphs(nodes) if n.op == "Imported" and kind(n) not in RULES}
    if missing:
        listed = ", ".join(f"{op} (node {name!r})" for op, name in sorted(missing.items()))
        loops = "; backward loops with stacks are not supported" if "StackPopV2" in missing else ""
        raise GraphError(printable(f"the fetches need TensorFlow ops that are not supported: {listed}{loops}"))


class _Lowering(Walk):
    def __init__(
        self, graph: Graph, bindings: Bindings, fixed_sizes: bool = False, uneven_branches: bool = False
    ) -> None:
        super().__init__(bindings, fixed_sizes, uneven_branches)
        self.graph = graph
        self.variables: dict[str, Cell] = {}
        self.orders: dict[Graph, list[Node]] = {}
        self.steps = 0

    def results(self, part: Graph) -> tuple[list[Array], dict[str, Array]]:
        with walking(self):
            outputs = [read(x) for x in self.call(part, [])]
        for value, x in zip(part.outputs, outputs, strict=True):
            if not isinstance(x, (Tracer, np.ndarray)):
                raise GraphError(printable(f"{value.name!r} cannot be fetched: it is {x}, not an array of numbers"))
        if self.checks.written and outputs:
            outputs[0] = bind("Require", asarray(outputs[0]), self.checks.value, message="a check failed")
        return outputs, {name: cell.value for name, cell in self.variables.items() if cell.written}

    def call(self, graph: Graph, arguments: Sequence[Any]) -> list[Any]:
        if not isinstance(graph, Graph):
            raise ValueError("its function is not in the file, or calls itself")
        if graph not in self.orders:
            self.orders[graph] = ordered(needed(graph, graph.outputs), key=lambda node: (writes(node), node.name))
        values = dict(zip([x for x in graph.inputs if x.node.op == "_Arg"], arguments, strict=True))
        for node in self.orders[graph]:
            self.steps += 1
            if self.steps > MAX_STEPS:
                raise GraphError(f"the graph has more than {MAX_STEPS} nodes once its calls and loops are spelled out")
            if node.op != "_Arg":
                with lowering(node), scope(**({"device": node.device} if node.device else {})):
                    made = self._source(node) if node.op in _SOURCES else self._apply(node, values)
                    if len(made) < len(node.outputs):
                        raise ValueError(f"it has no output {len(node.outputs) - 1}")
                    values.update(zip(node.outputs, made, strict=False))
        return [values[value] for value in graph.outputs]

    def _source(self, node: Node) -> list[Any]:
        if node.op == "Const":
            return [as_value(np.broadcast_to(node.attrs["value"], node.attrs["shape"]))]
        original = self.graph[node.name]
        if node.op == "Variable":
            if node.name not in self.variables:
                self.variables[node.name] = self.cell(self.bindings.source(original))
            return [self.variables[node.name]]
        unfed = "or_default" in node.attrs and not self.bindings.fed(original)
        return [None if unfed else self.bindings.source(original)]

    def _apply(self, node: Node, values: dict[Value, Any]) -> list[Any]:
        rule, attrs = RULES[kind(node)], attributes(node)
        inputs, merges = without_merging(node)
        given = [values[value] for value in inputs]
        if not rule.passes:
            given = [self._cell_of(x) if k < rule.writes else read(x) for k, x in enumerate(given)]
            dtypes = [attrs.get(key) for key in rule.dtypes]
            foreign = [f"the dtype {name}" for name in dtypes if isinstance(name, str) and name != "variant"]  # a list
            for what in [*(x for x in given if isinstance(x, Opaque)), *foreign]:
                raise ValueError(f"{what} is not supported")
        attrs["merges"] = merges
        made = rule.function(*given, **{key: attrs[key] for key in rule.attrs if key in attrs})
        return [as_value(settled(x)) for x in (made if isinstance(made, list) else [made])]

    def _cell_of(self, x: Any) -> Any:
        """Freezing a graph leaves constants where variables were, and a write to one gives the new value."""
        if isinstance(x, Tracer) and x.value.node.op != "Const":
            raise ValueError("which variable it writes to is not known before the graph runs")
        return x if isinstance(x, (Cell, Opaque)) else Cell(x)
