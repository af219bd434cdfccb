"""A variable's first value, from the node that TensorFlow would run to initialise it."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from sparcel.graph.dataflow.copying import pruned
from sparcel.graph.dataflow.order import kind
from sparcel.graph.errors import GraphError, SparcelError
from sparcel.graph.feeds import RANDOM_KEY
from sparcel.graph.initializers import Initializer
from sparcel.graph.interpreter import evaluate
from sparcel.graph.ir import Graph, Node, Value
from sparcel.graph.ops.random import derive_key
from sparcel.graph.specialize import specialize
from sparcel.graph.types import type_of

MAX_COMPUTED = 1 << 27  # elements; constants and plain draws are recipes, and may be larger
# Draws that take several steps to compute, and the kind of recipe that has their distribution.
_LIKE = {
    "StatelessRandomNormalV2": "normal",
    "StatelessRandomUniformV2": "uniform",
    "StatelessTruncatedNormalV2": "truncated",
    "TruncatedNormal": "truncated",
}
# Stored checkpoints may lack the variables that start from these ops, or from a draw that is too large to compute.
_OPTIONAL = ("Qr", "StatelessTruncatedNormalV2")


def give_first_values(graph: Graph) -> None:
    """A variable that cannot have one becomes an Imported node, which is refused if a fetch needs it."""
    assigns: dict[Node, list[Node]] = {node: [] for node in graph.nodes if node.op == "Variable"}
    for node in graph.nodes:
        if kind(node) in ("Assign", "AssignVariableOp") and len(node.inputs) == 2:
            assigns.get(node.inputs[0].node, []).append(node)
    chosen = {v: min(nodes, key=lambda n: n.name != f"{v.name}/Assign") for v, nodes in assigns.items() if nodes}
    position = {node: k for k, node in enumerate(graph.nodes)}
    for variable in sorted(assigns, key=lambda v: position[chosen.get(v) or v]):  # one may start from another
        try:
            if variable not in chosen:
                raise GraphError("nothing assigns to it")
            variable.attrs = {**variable.attrs, **_first_value(pruned(graph, chosen[variable].inputs[1:]), variable)}
        except (SparcelError, MemoryError) as error:
            variable.op = "Imported"
            types, why = (tuple(type_of(variable.outputs[0])),), (("why", str(error) or "it is too large"),)
            variable.attrs = {"dialect": "tensorflow", "kind": "VariableV2", "types": types, "attributes": why}


def _first_value(part: Graph, variable: Node) -> dict[str, Any]:
    """The variable's `init`, which `part` computes, and whether it is `optional` in a checkpoint."""
    feeds = {RANDOM_KEY: np.int64(derive_key(variable.name))}
    for node in part.nodes:
        if node.op == "Variable":
            if "init" not in node.attrs:
                raise GraphError(f"it starts from {node.name!r}, which has no value yet")
            feeds[node.name] = node.attrs["init"]
        elif node.op == "Input" and "or_default" not in node.attrs:
            raise GraphError(f"it starts from the input {node.name!r}")
    is_optional = any(kind(node) in _OPTIONAL or "optional" in node.attrs for node in part.nodes)
    if large := _large_draw(part, variable, feeds):  # a uniform draw stands in for it, to find the recipe
        distribution, is_optional = _LIKE[kind(large)], True
        large.attrs, large.inputs = {**large.attrs, "kind": "RandomUniform"}, large.inputs[:1]
    plain = specialize(part, {}, part.outputs).graph
    if type_of(plain.outputs[0]) != type_of(variable.outputs[0]):
        raise GraphError(f"it is {type_of(variable.outputs[0])}, and is assigned {type_of(plain.outputs[0])}")
    if recipe := _recipe(plain.outputs[0]):
        recipe = replace(recipe, kind=distribution) if large and recipe.kind == "uniform" else recipe
    elif any(math.prod(size or 1 for size in x.shape) > MAX_COMPUTED for node in plain.nodes for x in node.outputs):
        raise GraphError(f"its initialiser has more than {MAX_COMPUTED} elements")
    init = recipe.keyed(0, variable.name) if recipe else evaluate(plain, feeds)[0]
    return {"init": init, "optional": True} if is_optional else {"init": init}


def _large_draw(part: Graph, variable: Node, feeds: Mapping[str, Any]) -> Node | None:
    """The only draw, if it is too large to compute."""
    draws = [node for node in part.nodes if kind(node) in _LIKE and node.inputs]
    if len(draws) != 1 or math.prod(variable.outputs[0].shape) <= MAX_COMPUTED:
        return None
    sizes = evaluate(pruned(part, draws[0].inputs[:1]), feeds)[0]
    return draws[0] if math.prod(sizes.ravel().tolist()) > MAX_COMPUTED else None


def _recipe(value: Value) -> Initializer | None:
    """For `offset` and `draw * scale + offset`, which each device can then evaluate for its own rows."""

    def number(x: Value) -> Any:
        return x.node.attrs["value"].item() if x.node.op == "Const" and x.node.attrs["value"].size == 1 else None

    if number(value) is not None:
        return Initializer("full", value.shape, value.dtype, number(value))
    drawn, terms = value, {"Add": 0.0, "Mul": 1.0}
    for op in terms:
        if drawn.node.op == op and number(drawn.node.inputs[1]) is not None:
            drawn, terms[op] = drawn.node.inputs[0], number(drawn.node.inputs[1])
    if drawn.node.op != "Random" or type_of(drawn) != type_of(value) or value.dtype.kind != "f":
        return None
    distribution = "normal" if drawn.node.attrs["normal"] else "uniform"
    return Initializer(distribution, value.shape, value.dtype, terms["Add"], terms["Mul"])
