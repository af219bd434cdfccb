"""The reference semantics of the dataflow form: a node with a dead input is dead, unless it is a Merge."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from sparcel.graph.dataflow.frames import Loop, malformed, outermost_loops
from sparcel.graph.dataflow.order import DATAFLOW_OPS, describe
from sparcel.graph.errors import StepError
from sparcel.graph.ir import Node, Value

_DEAD: Any = object()
Run = Callable[[Sequence[Node], dict[Value, Any], Sequence[Value]], list[Any]]  # the same for ordinary nodes


def run_dataflow(nodes: Sequence[Node], known: dict[Value, Any], wanted: Sequence[Value], run: Run) -> list[Any]:
    """The wanted values, from the nodes that they need and the values of the sources among those."""
    state = _State(known, run)
    state.all(outermost_loops([node for node in nodes if node.outputs[0] not in known]))
    for value in wanted:
        if value.node in state.framed:
            raise malformed(value.node, "fetch", "is within a loop; fetch an Exit")
        if known[value] is _DEAD:
            raise StepError(f"{value.name!r} is dead: {describe(value.node)} is on a side that was not taken")
    return [known[value] for value in wanted]


class _State:
    def __init__(self, known: dict[Value, Any], run: Run) -> None:
        self.known, self.run = known, run
        self.dead: dict[Node, bool] = {}
        self.carried: dict[Node, Any] = {}  # what each loop's Merge gets from its back edge
        self.framed: set[Node] = set()
        self.inside: dict[Node, list[Node | Loop]] = {}

    def all(self, items: Sequence[Node | Loop]) -> None:
        for item in items:
            if isinstance(item, Loop):
                self._loop(item)
            else:
                outputs = self._outputs(item)
                self.dead[item] = outputs is None
                self.known.update(zip(item.outputs, outputs or [_DEAD] * len(item.outputs), strict=True))

    def _outputs(self, node: Node) -> Sequence[Any] | None:
        inputs = [self.known[value] for value in node.inputs]
        if node.op == "Merge":
            inputs = [_DEAD, self.carried[node]] if node in self.carried else inputs
            alive = [(x, np.int32(k)) for k, x in enumerate(inputs) if x is not _DEAD]
            if len(alive) > 1:
                raise malformed(node, "conditional", "has more than one input that is alive")
            return alive[0] if alive else None
        if any(x is _DEAD for x in inputs) or any(self.dead.get(other) for other in node.control):
            return None
        if node.op == "Switch":
            return [_DEAD, inputs[0]] if inputs[1] else [inputs[0], _DEAD]
        if node.op in DATAFLOW_OPS:
            return inputs
        return self.run([node], dict(zip(node.inputs, inputs, strict=True)), node.outputs)

    def _loop(self, loop: Loop) -> None:
        if loop.predicate not in self.inside:
            self.inside[loop.predicate] = outermost_loops(loop.inside)
            self.framed.update(loop.enters, loop.inside)
        self.all(loop.enters)
        while True:
            self.all(self.inside[loop.predicate])
            if self.dead[loop.predicate] or not self.known[loop.predicate.outputs[0]]:
                break
            pairs = zip(loop.merges, loop.back_edges, strict=True)
            self.carried.update({merge: self.known[back_edge.outputs[0]] for merge, back_edge in pairs})
        for merge in loop.merges:
            self.carried.pop(merge, None)
        self.all(loop.exits)
