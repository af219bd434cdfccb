"""Control flow, opened up so that the other passes see one flat graph, and closed again after the cut.

A body's nodes join the outer graph, each marked with its region, and read outer values directly.

    If      Choose(if true, if false, predicate) for each result
    While   Carry(first) in the body, and Leave(carry, next, first predicate, next predicate) after it

So a body is duplicated, placed and cut like anything else, and every device gets its own If or While.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from sparcel.graph.bodies import taking, with_results
from sparcel.graph.ir import Graph, Node, Value, add_node, copy_node, rebuild, unused

MARKS = ("Choose", "Leave", "Guard")


@dataclass(frozen=True, eq=False)
class Construct:
    """One If or While. Its regions are `(construct, 0)` and `(construct, 1)`, or `(construct, 0)` for a loop's body."""

    name: str
    is_loop: bool
    region: Region


Region = tuple[Construct, int] | None


def predicates(mark: Node) -> Sequence[Value]:
    return mark.inputs if mark.op == "Guard" else mark.inputs[2:]


def enclosing(node: Node) -> Iterator[Construct]:
    """The constructs that a node marks or stands in, from the innermost out."""
    if node.op in MARKS:
        yield node.attrs["construct"]
    yield from around(node.region)


def around(region: Region) -> Iterator[Construct]:
    while region:
        yield region[0]
        region = region[0].region


def open_regions(graph: Graph) -> Graph:
    def inline(
        new: Graph, body: Graph, arguments: Sequence[Value], name: str, region: Region, pin: str | None
    ) -> list[Value]:
        values = dict(zip(body.inputs, arguments, strict=True))
        for node in body.nodes:
            if node.op != "_Arg":
                made = opened(
                    new, node, [values[v] for v in node.inputs], f"{name}/{node.name}", region, node.device or pin
                )
                values.update(zip(node.outputs, made, strict=True))
        return [values[value] for value in body.outputs]

    def opened(
        new: Graph, node: Node, inputs: list[Value], name: str, region: Region, pin: str | None
    ) -> Sequence[Value]:
        construct = Construct(name, node.op == "While", region)

        def mark(op: str, reads: Sequence[Value], k: int, where: Region, **attrs: object) -> Value:
            mine = unused(f"{name}/{op.lower()}_{k}", graph)
            return add_node(new, op, reads, attrs, name=mine, source=node.source, region=where).outputs[0]

        if node.op == "_Retval":
            return inputs
        if node.op == "If":
            sides = [
                inline(new, node.attrs[f"{side}_branch"], inputs[1:], f"{name}/{side}", (construct, k), pin)
                for k, side in enumerate(("then", "else"))
            ]
            return [
                mark("Choose", [*pair, inputs[0]], k, region, construct=construct)
                for k, pair in enumerate(zip(*sides, strict=True))
            ]
        if node.op == "While":
            cond, body, inside = node.attrs["cond"], node.attrs["body"], (construct, 0)
            changing = [
                k
                for k, value in enumerate(body.outputs)
                if value.node.inputs[:1] != (body.inputs[k],) or value.node.op != "_Retval"
            ]
            tests = inline(new, cond, inputs, f"{name}/first_test", region, pin)
            carried = [
                mark("Carry", [x], k, inside, shape=body.inputs[k].shape) if k in changing else x
                for k, x in enumerate(inputs)
            ]
            nexts = inline(new, body, carried, f"{name}/body", inside, pin)
            tests += inline(new, cond, [*nexts, *inputs[len(nexts) :]], f"{name}/test", inside, pin)
            return [
                mark("Leave", [carried[k], x, *tests], k, region, construct=construct) if k in changing else x
                for k, x in enumerate(nexts)
            ]
        if not inputs:  # a constant is the same in every round
            region, pin = None, None
        return copy_node(new, node, inputs, name=unused(name, graph), region=region, device=pin).outputs

    def rewrite(new: Graph, node: Node, inputs: list[Value]) -> Sequence[Value] | None:
        return opened(new, node, inputs, node.name, None, node.device) if node.op in ("If", "While") else None

    return rebuild(graph, rewrite)


def close_regions(flat: Graph) -> Graph:
    """The graph with If and While nodes again. Nodes keep their names and their order."""
    marks: dict[Construct, list[Node]] = {}
    members: dict[Region, list[Node]] = {}
    for node in flat.nodes:
        members.setdefault(node.region, []).append(node)
        if node.op in MARKS:
            marks.setdefault(node.attrs["construct"], []).append(node)
    if not marks:
        return flat
    closer = _Closer(marks, members)
    graph, values = Graph(), dict[Value, Value]()
    closer.fill(graph, None, values)
    graph.outputs = [values[value] for value in flat.outputs]
    graph.updates = {name: values[value] for name, value in flat.updates.items()}
    return graph


def closed_placement(flat: Graph, placement: Mapping[str, int]) -> dict[str, int]:
    """The placement of the closed graph and its bodies. An If or While counts as where its predicate is decided."""
    found = {node.name: placement[node.name] for node in flat.nodes if node.op not in (*MARKS, "Carry")}
    marks = (node for node in flat.nodes if node.op in MARKS)
    return found | {mark.attrs["construct"].name: placement[predicates(mark)[-1].node.name] for mark in marks}


@dataclass(frozen=True)
class _Closer:
    marks: dict[Construct, list[Node]]
    members: dict[Region, list[Node]]

    def fill(self, graph: Graph, region: Region, values: dict[Value, Value]) -> None:
        """A construct stands at its last mark, by when all that it reads from outside has been made."""
        for node in self.members.get(region, ()):
            if node.op in MARKS and node is self.marks[node.attrs["construct"]][-1]:
                self._close(graph, node.attrs["construct"], values)
            elif node.op not in (*MARKS, "Carry", "Tick"):
                control = [graph[before.name] for before in node.control if before.name in graph]
                made = copy_node(graph, node, [values[value] for value in node.inputs], control=control, region=None)
                values.update(zip(node.outputs, made.outputs, strict=True))

    def _close(self, graph: Graph, construct: Construct, values: dict[Value, Value]) -> None:
        last, ends = self.marks[construct][-1], [mark for mark in self.marks[construct] if mark.op != "Guard"]
        first_test, next_test = predicates(last)[0], predicates(last)[-1]
        captured = list(dict.fromkeys(value for value in self._reads(construct) if value in values))
        if construct.is_loop:  # the predicate is carried, so that each device's `cond` only reads it
            carried = [mark.inputs[0] for mark in ends]
            body = self._body(
                (construct, 0), [*carried, first_test, *captured], [*(m.inputs[1] for m in ends), next_test]
            )
            cond = taking(body.inputs)
            attrs = {"cond": with_results(cond, [cond.inputs[len(carried)]]), "body": body}
            inputs = [*(value.node.inputs[0] for value in carried), first_test, *captured]
        else:
            sides = [self._body((construct, k), captured, [mark.inputs[k] for mark in ends]) for k in (0, 1)]
            attrs, inputs = {"then_branch": sides[0], "else_branch": sides[1]}, [first_test, *captured]
        op = "While" if construct.is_loop else "If"
        made = add_node(graph, op, [values[value] for value in inputs], attrs, name=construct.name, source=last.source)
        values.update(zip([mark.outputs[0] for mark in ends], made.outputs, strict=False))

    def _reads(self, construct: Construct) -> Iterator[Value]:
        for mark in self.marks[construct]:
            yield from mark.inputs
        for node in (*self.members.get((construct, 0), ()), *self.members.get((construct, 1), ())):
            if node.op in MARKS and node is self.marks[node.attrs["construct"]][-1]:
                yield from self._reads(node.attrs["construct"])
            yield from node.inputs

    def _body(self, region: Region, inputs: Sequence[Value], outputs: Sequence[Value]) -> Graph:
        body = taking(inputs)
        values = dict(zip(inputs, body.inputs, strict=True))
        self.fill(body, region, values)
        return with_results(body, [values[value] for value in outputs])
