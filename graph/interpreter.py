"""The reference interpreter: each node's NumPy kernel, in order. Every pass is tested against it."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from sparcel.graph.dataflow import is_dataflow, needed, run_dataflow
from sparcel.graph.errors import GraphError, StepError, at
from sparcel.graph.feeds import RANDOM_KEY, checked_feed, fed_part, feed_name
from sparcel.graph.ir import Graph, Node, Value, find_value
from sparcel.graph.registry import OPS
from sparcel.graph.specialize import dialect_of, specialize


def evaluate(graph: Graph, feeds: Mapping[str, Any], fetches: Sequence[Value | str] | None = None) -> list[np.ndarray]:
    """The graph's outputs, or the named values. A variable has its initial value, unless it is fed."""
    wanted = graph.outputs if fetches is None else [find_value(graph, fetch) for fetch in fetches]
    feeds = {RANDOM_KEY: np.int64(0), **feeds}
    if dialect_of(graph):
        first = {node.name: node.attrs.get("init") for node in graph.nodes if node.op == "Variable"}
        return evaluate(specialize(graph, feeds, wanted).graph, first | feeds)
    nodes = needed(graph, wanted)
    inputs = [node for node in nodes if node.op == "Input"]
    arrays = {**feeds, **{feed_name(node): checked_feed(node, feeds) for node in inputs}}
    known = {node.outputs[0]: fed_part(node, arrays) for node in inputs}
    known |= {node.outputs[0]: _state(node, feeds) for node in nodes if node.op == "Variable"}
    run = partial(run_dataflow, run=run_nodes) if is_dataflow(graph) else run_nodes
    return [np.array(array) for array in run(nodes, known, wanted)]


def call(graph: Graph, arguments: Iterable[np.ndarray]) -> list[np.ndarray]:
    """The outputs of a subgraph, from its inputs in order."""
    return run_nodes(graph.nodes, dict(zip(graph.inputs, arguments, strict=True)), graph.outputs)


def failure(node: Node, error: Exception) -> StepError:
    return StepError(f"{error or type(error).__name__}, in node {node.name!r}{at(node.source)}")


def _state(node: Node, feeds: Mapping[str, Any]) -> np.ndarray:
    name = node.attrs.get("variable", node.name)
    value = feeds.get(name, node.attrs.get("init"))
    if value is None:
        raise StepError(f"variable {name!r} has no initial value, and was not fed")
    shard, shards = node.attrs.get("shard", (0, 1))
    return np.asarray(value)[shard::shards] if shards > 1 else np.asarray(value)


def run_nodes(nodes: Sequence[Node], known: dict[Value, Any], wanted: Sequence[Value]) -> list[np.ndarray]:
    """`known` holds what the nodes read and do not make, and is used up."""
    uses = Counter([*wanted, *(value for node in nodes for value in node.inputs)])
    for node in nodes:
        if node.op in ("Input", "Variable", "_Arg"):
            continue
        op = OPS[node.op]
        if op.kernel is None:
            raise GraphError(f"{node.op} node {node.name!r} runs only on a device")
        try:
            with np.errstate(all="ignore"):
                made = op.kernel(*(known[value] for value in node.inputs), **node.attrs)
        except (StepError, ValueError, IndexError) as error:
            raise failure(node, error) from error
        known.update(zip(node.outputs, made if op.several else [made], strict=True))
        for value in node.inputs:
            uses[value] -= 1
            if not uses[value]:
                del known[value]
    return [known[value] for value in wanted]
