"""Switch and Merge become If, in a graph without frames.

A value's guards are the (predicate, side) pairs under which it is alive. Nodes whose first guard has the same
predicate become one If. Where that would make a cycle, as when a conditional's gradient uses its forward values,
they become several, and an earlier If hands values of its branches on to a later one.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

import numpy as np

from sparcel.graph.dataflow.copying import Copy, as_subgraph, pruned
from sparcel.graph.dataflow.frames import MAX_NESTING, malformed
from sparcel.graph.dataflow.order import before, describe, grouped, ordered
from sparcel.graph.errors import GraphError
from sparcel.graph.ir import Graph, Node, Value, results
from sparcel.graph.types import type_of

Guards = tuple[tuple[Value, int], ...]
Within = Callable[[Graph], Graph]


def without_conditionals(graph: Graph, within: Within, dead_outputs: bool) -> Graph:
    """`within` does the same to the branches. With `dead_outputs`, an output that is dead gets some value."""
    if not any(node.op in ("Switch", "Merge") for node in graph.nodes):
        return graph
    rewrite = _Rewrite(_with_plain_switches(graph), within)
    for value in results(rewrite.graph):
        if rewrite.guards[value] and not dead_outputs:
            raise malformed(value.node, "conditional", "is a result, but is dead on one side; take it from a Merge")
    return rewrite.run()


def _with_plain_switches(graph: Graph) -> Graph:
    """Every Switch looks through copies of its predicate, so that equal predicates are one value.

    A control edge from a Switch is alive on both sides, so it comes from copies of the Switch's inputs instead.
    """
    new, followed = Copy(graph), {other for node in graph.nodes for other in node.control}
    for node in graph.nodes:
        if node.op != "Switch":
            new.copy(node)
            continue
        pred, control = node.inputs[1], list[Node]()
        while pred.node.attrs.get("kind", pred.node.op) == "Identity" and len(pred.node.inputs) == 1:
            control += pred.node.control
            pred = pred.node.inputs[0]
        new.copy(node, [node.inputs[0], pred], control)
        if node in followed:
            switch = new.nodes[node]
            first, last = (new.add("Identity", [x], f"{node.name}/ran") for x in switch.inputs)
            last.control, new.nodes[node] = (first, *switch.control), last
    return new.finished()


def _used(node: Node) -> list[Value]:
    """A control edge counts as a use of its source's first output."""
    return [*node.inputs, *(other.outputs[0] for other in node.control)]


class _Rewrite:
    def __init__(self, graph: Graph, within: Within) -> None:
        self.graph, self.within, self.new = graph, within, Copy(graph)
        self.guards: dict[Value, Guards] = {}
        self.branch: dict[Node, tuple[Value, int]] = {}  # the outermost guard of each node that has one
        self.closes: dict[Node, Value] = {}  # the predicate of each outermost Merge
        self.users: dict[Value, list[Node | None]] = {value: [None] for value in results(graph)}
        self.nodes = ordered(graph.nodes)
        for node in self.nodes:
            self._find_guards(node)
            for value in _used(node):
                self.users.setdefault(value, []).append(node)

    def _find_guards(self, node: Node) -> None:
        if node.op == "Merge":
            pred, guards = self._merged(node)
            if not guards:
                self.closes[node] = pred
        else:
            given = sorted((self.guards[value] for value in _used(node)), key=len, reverse=True)
            guards = tuple(dict.fromkeys(guard for some in given for guard in some))
            if len(dict(guards)) < len(guards):
                raise malformed(node, "conditional", "needs both sides of one predicate, so it never runs")
        if len(guards) > MAX_NESTING:
            raise GraphError(f"{describe(node)} is within more than {MAX_NESTING} conditionals")
        if guards:
            self.branch[node] = guards[0]
        for value in node.outputs:
            own = [(node.inputs[1], value.port)] if node.op == "Switch" else []
            self.guards[value] = tuple(dict.fromkeys([*guards, *own]))

    def _merged(self, node: Node) -> tuple[Value, Guards]:
        """The predicate whose sides a Merge joins, and the guards that are left."""
        given = [self.guards[value] for value in node.inputs]
        differing = set(given[0]) ^ set(given[-1])
        if len(given) != 2 or len(differing) != 2 or len(dict(differing)) != 1:
            raise malformed(node, "conditional", "must take one value from each side of one predicate")
        return differing.pop()[0], tuple(guard for guard in given[0] if guard in given[1])

    def _predicate(self, node: Node) -> Value | None:
        return self.branch[node][0] if node in self.branch else self.closes.get(node)

    def run(self) -> Graph:
        nodes = self.nodes
        with suppress(GraphError):  # a cycle, so some predicate needs more than one If
            nodes = [node for run in grouped(nodes, lambda node: self._predicate(node) or node) for node in run]
        pending: dict[Value | None, dict[Node, None]] = {}
        for node in nodes:
            pred = self._predicate(node)
            for other in before(node):
                beside = self._predicate(other) is pred and (other in self.branch or self._only_follows(node, other))
                if not beside and other in pending.get(self._predicate(other), ()):
                    self._add_if(list(pending.pop(self._predicate(other))))
            if pred is not None:
                pending.setdefault(pred, {})[node] = None
            elif node.op == "Switch":
                self.new.forward(node, self.new.values[node.inputs[0]])
            else:
                self.new.copy(node)
        for run in pending.values():
            self._add_if(list(run))
        return self.new.finished()

    def _only_follows(self, node: Node, other: Node) -> bool:
        return node in self.closes and all(value.node is not other for value in node.inputs)

    def _add_if(self, run: list[Node]) -> None:
        new, pred = self.new, self._predicate(run[0])
        assert pred is not None
        merges = sorted((node for node in run if node in self.closes), key=lambda node: node.name)
        inside = dict.fromkeys(node for node in run if node in self.branch)
        indexed = [node for node in merges if node.outputs[1] in self.users]
        leaving = [value for node in inside for value in node.outputs if self._leaves(value, inside, set(merges))]
        handed_on = [value for value in self._with_predicates(leaving, pred) if value.node in inside]
        if not merges and not handed_on:
            return
        used = [*(value for node in inside for value in _used(node)), *(x for node in merges for x in node.inputs)]
        captured = self._with_predicates([value for value in used if value.node not in inside], pred)
        operands = sorted({new.values[value] for value in captured}, key=lambda value: value.name)

        def branch(side: int) -> Graph:
            body = self._branch(inside, pred, side, captured, operands)
            taken = {node: int((pred, side) in self.guards[node.inputs[1]]) for node in merges}
            outputs = [body.values[node.inputs[taken[node]]] for node in merges]
            outputs += [_constant(body, np.array(taken[node], np.int32)) for node in indexed]
            outputs += [body.values[x] if x in body.values else _stand_in(body, x, pred) for x in handed_on]
            return as_subgraph(self.within(pruned(body.graph, outputs)))

        devices = {node.device for node in merges}
        name = f"{(merges or run)[0].name.rpartition('/')[0]}/If".lstrip("/")
        branches = {"else_branch": branch(0), "then_branch": branch(1)}
        made = new.add(
            "If", [new.values[pred], *operands], name, devices.pop() if len(devices) == 1 else None, **branches
        )
        new.nodes.update(dict.fromkeys(inside, made))
        new.values.update(
            zip([*(node.outputs[1] for node in indexed), *handed_on], made.outputs[len(merges) :], strict=True)
        )
        for node in run:
            if node in self.closes:
                new.forward(node, made.outputs[merges.index(node)], named=True)

    def _leaves(self, value: Value, inside: dict[Node, None], merges: set[Node]) -> bool:
        """Whether a value of a branch is used beyond this If, other than as what a Merge gives."""
        users = self.users.get(value, ())
        return any(user not in inside and (user not in merges or value not in user.inputs) for user in users)

    def _with_predicates(self, values: Sequence[Value], but: Value) -> list[Value]:
        """`values` and the predicates that guard them, each after its own."""
        found = {*values, *(pred for value in values for pred, _ in self.guards[value] if pred is not but)}
        return sorted(found, key=lambda value: (len(self.guards[value]), value.name))

    def _branch(
        self, inside: Iterable[Node], pred: Value, side: int, captured: list[Value], operands: list[Value]
    ) -> Copy:
        body = Copy(self.graph)
        arguments = dict(zip(operands, body.arguments(operands), strict=True))
        for value in captured:
            if (pred, 1 - side) not in self.guards[value]:
                given = arguments[self.new.values[value]]
                for inner, taken in self.guards[value]:  # an argument is always alive, so it is guarded again
                    if inner is not pred:
                        given = body.add("Switch", [given, body.values[inner]], "Switch").outputs[taken]
                if given.node.op == "Switch":
                    given = body.add("Identity", [given], "Identity").outputs[0]
                body.values[value], body.nodes[value.node] = given, given.node
        for node in inside:
            if self.branch[node][1] == side:
                body.copy(node)
        return body


def _constant(body: Copy, value: np.ndarray, shape: tuple[int, ...] = ()) -> Value:
    return body.add("Const", (), "Const", value=value, shape=shape).outputs[0]


def _stand_in(body: Copy, value: Value, pred: Value) -> Value:
    """What the other branch gives in place of a value that is handed on. Nothing reads it."""
    if value.node.op == "Const":  # it may be an axis, which must stay known
        return _constant(body, **value.node.attrs)
    if pred.dtype is None or value.dtype is None:  # an imported graph, whose types are known only later
        attrs = {"dialect": "tensorflow", "kind": "FakeParam", "types": (tuple(type_of(value)),)}
        return body.add("Imported", (), "FakeParam", **attrs).outputs[0]
    return _constant(body, np.zeros((), value.dtype), tuple(size or 0 for size in value.shape))
