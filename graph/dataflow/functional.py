"""From Switch, Merge and frames to If and While."""

from collections.abc import Sequence
from functools import partial

from sparcel.graph.dataflow.conditionals import without_conditionals
from sparcel.graph.dataflow.copying import pruned
from sparcel.graph.dataflow.loops import without_loops
from sparcel.graph.ir import Graph, Value


def functionalize(graph: Graph) -> Graph:
    """A graph that computes the same with If and While nodes. Merge and Exit nodes leave their names behind."""
    return _functional(graph)


def functional_part(graph: Graph, fetches: Sequence[Value]) -> Graph:
    """The same for what the fetches need, which are its outputs. The rest of the graph may be malformed."""
    return _functional(pruned(graph, fetches))


def _functional(graph: Graph, dead_outputs: bool = False) -> Graph:
    return without_conditionals(
        without_loops(graph, _functional), partial(_functional, dead_outputs=True), dead_outputs
    )
