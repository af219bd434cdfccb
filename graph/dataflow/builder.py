"""Building a conditional out of Switch and Merge nodes."""

from collections.abc import Sequence

from sparcel.graph.dataflow.order import before, describe
from sparcel.graph.errors import GraphError
from sparcel.graph.ir import Graph, Node, Value, add_node, find_value
from sparcel.graph.registry import OPS


class CondBuilder:
    """Appends a conditional on `pred` to `graph`, under `name/` and on `device`. Values may be given by name.

    `pred` is the predicate's copy and `switch_pred` switches it on itself. A node with no input from a branch
    joins it by a control edge from the pivot `switch_f` or `switch_t`. `control_successor` runs after the outputs.
    """

    def __init__(self, graph: Graph, name: str, pred: Value | str, device: str | None = None) -> None:
        self._graph, self._name, self._device = graph, name, device
        given = find_value(graph, pred)
        try:
            OPS["Switch"].infer(given, given)
        except ValueError as error:
            raise GraphError(f"conditional {name!r} cannot branch on {given.name!r}: {error}") from None
        self.pred = self._add("Identity", "pred", [given], device)
        self.switch_pred = self._add("Switch", "switch_pred", self.pred.outputs * 2, device)
        self.switch_f = self._add("Identity", "switch_f", self.switch_pred.outputs[:1], device)
        self.switch_t = self._add("Identity", "switch_t", self.switch_pred.outputs[1:], device)
        self.control_successor = self._add("Merge", "merge_pred", self.switch_f.outputs + self.switch_t.outputs, device)

    def add_input(self, name: str, value: Value | str, device: str | None = None) -> tuple[Value, Value]:
        """`value` as the false branch and as the true branch see it, from a Switch on `device`."""
        if_false, if_true = self._add(
            "Switch", name, [find_value(self._graph, value), *self.pred.outputs], device
        ).outputs
        return if_false, if_true

    def add_output(self, name: str, if_false: Value | str, if_true: Value | str) -> Value:
        """The value of the branch that is taken."""
        graph, successor = self._graph, self.control_successor
        inputs = [find_value(graph, if_false), find_value(graph, if_true)]
        start, later = graph.nodes.index(successor), {successor: None}
        for node in graph.nodes[start:]:
            if any(other in later for other in before(node)):
                later[node] = None
        if any(value.node in later for value in inputs):
            raise GraphError(f"the output {name!r} would make a cycle: {describe(successor)} feeds into itself")
        merge = self._add("Merge", name, inputs, self._device)
        successor.control += (merge,)
        graph.nodes[start:] = [*(node for node in graph.nodes[start:] if node not in later), *later]  # still in order
        return merge.outputs[0]

    def _add(self, op: str, name: str, inputs: Sequence[Value], device: str | None) -> Node:
        return add_node(self._graph, op, inputs, name=f"{self._name}/{name}", device=device)
