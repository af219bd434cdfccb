"""A graph as a function that can be traced again, inside a larger one."""

from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from sparcel.graph.errors import StepError, printable, warn
from sparcel.graph.feeds import RANDOM_KEY, by_input_name, checked_feed, feed_name
from sparcel.graph.ir import Graph, Node, Value, ancestors, find_value
from sparcel.graph.recorder import active, refuse, scope
from sparcel.graph.specialize import Bindings, NotStatic, constant_value, dialect_of
from sparcel.graph.tracer import Tracer, asarray, bind
from sparcel.graph.tracing import root_input
from sparcel.graph.types import INDEX, Array, fits, type_of

Function = Callable[[Mapping[str, Any], Mapping[str, Any]], list[Array]]


def as_function(graph: Graph, outputs: Sequence[Value | str] | None = None) -> tuple[Function, dict[str, Any]]:
    """`fn, params`, where `fn(params, feeds)` gives the graph's outputs, or the named values, as a list.

    `params` maps the name of each float variable that they need to its first value. `fn` works on plain arrays and
    in a traced function, and applies none of the graph's updates.
    """
    names = [outputs] if isinstance(outputs, (str, Value)) else outputs
    wanted = list(graph.outputs) if names is None else [find_value(graph, name) for name in names]
    nodes, dialect, inputs = ancestors(graph, wanted), dialect_of(graph), {feed_name(x.node) for x in graph.inputs}
    weights = [node for node in nodes if node.op == "Variable" and node.outputs[0].dtype.kind == "f"]
    trained, variables = set(weights), {node for node in nodes if node.op == "Variable"}
    for caution in dialect.cautions(graph, wanted) if dialect else ():
        warn(caution)

    def fn(params: Mapping[str, Any], feeds: Mapping[str, Any]) -> list[Array]:
        def source(node: Node) -> Array:
            if node.name == RANDOM_KEY:
                return root_input(RANDOM_KEY, INDEX) if active() else np.int64(0)
            if node.op == "Input":
                return _given(node, feeds, "feeds")
            return asarray(_given(node, params, "params") if node in trained else node.attrs["init"])

        def lowered(tuned: Container[Node]) -> list[Array]:
            def value(node: Node) -> Array:
                return dialect.tuned(node, source(node)) if node in tuned else source(node)

            bindings = Bindings(value, constant_value, lambda node: feed_name(node) in feeds)
            return list(dialect.lower(graph, bindings, wanted)[0])

        feeds = by_input_name(feeds, inputs)
        if not dialect:
            return _replayed(nodes, source, wanted)
        with suppress(NotStatic):
            return lowered(variables)
        results = lowered(trained)
        warn("a shape depends on a layer's random draw, so the model's random layers draw the same at every step")
        return results

    return fn, {node.name: node.attrs.get("init") for node in weights}


def _given(node: Node, arrays: Mapping[str, Any], what: str) -> Array:
    name, declared = feed_name(node), node.outputs[0]
    if not isinstance(arrays, Mapping) or name not in arrays:
        raise refuse(printable(f"the {what} must be a dict that holds {name!r}, of type {type_of(declared)}"))
    x = arrays[name]
    if not isinstance(x, Tracer):
        try:
            return checked_feed(node, arrays)
        except StepError as error:
            raise refuse(str(error)) from None
    whole_numbers = x.dtype.kind in "iu" and declared.dtype.kind in "iu"
    if not fits(x.dims, declared.shape) or not (whole_numbers or np.can_cast(x.dtype, declared.dtype, "same_kind")):
        raise refuse(printable(f"{name!r} has the type {type_of(declared)}, but the {what} hold {type_of(x.value)}"))
    return x.astype(declared.dtype)


def _replayed(nodes: Sequence[Node], source: Callable[[Node], Array], wanted: Sequence[Value]) -> list[Array]:
    values: dict[Value, Array] = {}
    for node in nodes:
        if node.op in ("Input", "Variable"):
            made = source(node)
        else:
            with scope(source=node.source, **({"device": node.device} if node.device else {})):
                made = bind(node.op, *(values[value] for value in node.inputs), **node.attrs)
        values.update(zip(node.outputs, made if isinstance(made, (list, tuple)) else [made], strict=True))
    return [values[value] for value in wanted]
