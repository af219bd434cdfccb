"""From a loaded graph, whose shapes may be unknown, to one of primitives for the shapes fed.

An imported graph holds `Imported` nodes of some dialect. A dialect lowers them by running them as NumPy inside
a trace: shape arithmetic then folds by itself, because shapes are plain numbers there.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any

import numpy as np

from sparcel.graph.arguments import variable
from sparcel.graph.errors import GraphError
from sparcel.graph.feeds import checked_feed
from sparcel.graph.ir import Graph, Node, Value, ancestors, copy_node, rebuild
from sparcel.graph.recorder import Recorder
from sparcel.graph.tracer import Tracer, current, lift, traced
from sparcel.graph.tracing import tracing
from sparcel.graph.types import Array

# Each dialect's module has `lower(graph, bindings, fetches) -> (outputs, updates by variable name)`.
DIALECTS = {"onnx": "sparcel.graph.onnx", "tensorflow": "sparcel.graph.tensorflow"}


@dataclass(frozen=True)
class Bindings:
    """What a dialect may ask for while it lowers a graph. Values are traced or plain arrays."""

    source: Callable[[Node], Array]  # the value of an Input or a Variable node
    static: Callable[[Array], np.ndarray]  # a value that decides a shape, and so must be known now


@dataclass(frozen=True)
class Specialized:
    graph: Graph
    baked: frozenset[str] = field(default_factory=frozenset)  # feeds whose values, and not only shapes, it is for


def dialect_of(graph: Graph) -> Any:
    """The module that lowers this graph, or None if it holds primitives only."""
    name = next((node.attrs["dialect"] for node in graph.nodes if node.op == "Imported"), None)
    return name and import_module(DIALECTS[name])


def specialize(graph: Graph, feeds: Mapping[str, Any], fetches: Sequence[Value]) -> Specialized:
    """The graph's outputs are the fetches. Its variables carry no first values."""
    dialect = dialect_of(graph)
    if dialect is None:
        return Specialized(rebuild(graph, _without_init, fetches))
    baked: set[str] = set()
    sources: dict[Node, Tracer] = {}

    def source(node: Node) -> Array:
        if node not in sources:
            with tracing(recorder):  # a source belongs to the outermost trace
                if node.op == "Variable":
                    sources[node] = variable(node.name, node.outputs[0])
                else:
                    array = checked_feed(node, feeds)
                    sources[node] = traced(
                        recorder.add("Input", (), node.name, shape=array.shape, dtype=array.dtype).outputs[0]
                    )
        return sources[node].copy()

    def static(x: Array) -> np.ndarray:
        from sparcel.graph.interpreter import evaluate

        if not isinstance(x, Tracer):
            return np.asarray(x)
        owner = x.recorder.graph
        needs = [node for node in ancestors(owner, [x.value]) if node.op in ("Input", "Variable", "_Arg")]
        if any(node.op != "Input" or owner is not recorder.graph for node in needs):
            raise GraphError(f"a shape depends on {needs[0].name!r}, which is not known before the graph runs")
        baked.update(node.name for node in needs)
        return evaluate(owner, feeds, [x.value])[0]

    with tracing(Recorder()) as recorder:
        outputs, updates = dialect.lower(graph, Bindings(source, static), fetches)
        current().graph.outputs = [lift(output) for output in outputs]
        current().graph.updates = {source(graph[name]).value.name: lift(new) for name, new in updates.items()}
    return Specialized(rebuild(recorder.graph), frozenset(baked))


def _without_init(graph: Graph, node: Node, inputs: list[Value]) -> Sequence[Value] | None:
    """The devices get first values once, and not inside each program."""
    if node.op != "Variable":
        return None
    return copy_node(graph, node, inputs, attrs={k: v for k, v in node.attrs.items() if k != "init"}).outputs
