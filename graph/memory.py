"""Where values lie, and when they die. The runtime frees by this, and the planner estimates memory by it."""

import gc
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from sparcel.graph.by_address import gives_rows
from sparcel.graph.ir import Graph, Node, Value, results
from sparcel.graph.ops.update import operands
from sparcel.graph.registry import OPS

MOST_IDS_AT_ONCE = 1 << 16  # of several tables; more would only take more memory to merge


def may_lie_in_state(value: Value) -> bool:
    """Whether writing a variable might change it."""
    while OPS[value.node.op].view:
        value = value.node.inputs[0]
    return value.node.op in ("Variable", "If", "While", "SparseApply") or gives_rows(value.node)


def last_uses(steps: Sequence[tuple[Iterable[Value], Iterable[Value]]], kept: Iterable[Value]) -> list[list[Value]]:
    """For each step, given as what it reads and what it makes, the values that nothing needs after it."""
    needed, dying = set(kept), []
    for reads, makes in reversed(steps):
        dying.append([value for value in dict.fromkeys([*reads, *makes]) if value not in needed])
        needed.update(dying[-1])
    return dying[::-1]


def applied_in_place(nodes: Sequence[Node], updates: dict[str, Value], outputs: Iterable[Value]) -> set[Node]:
    """The SparseApply nodes whose results only replace their own tables, and so can write when the step commits."""
    read = {*outputs, *(value for node in nodes for value in node.inputs)}
    replaces: dict[Value, list[str]] = {}
    for name, value in updates.items():
        replaces.setdefault(value, []).append(name)
    return {
        node
        for node in nodes
        if node.op == "SparseApply"
        and all(
            new not in read and old.node.op == "Variable" and replaces.get(new) == [old.node.name]
            for old, new in zip(node.inputs, node.outputs, strict=False)
        )
    }


def tables_of_slots(graph: Graph) -> dict[str, str]:
    """By name, for the sparse updates of a planned graph."""
    found = {}
    for node in graph.nodes:
        if node.op == "SparseApply":
            table, *slots = (x.node.attrs.get("variable") for x in operands(node.inputs, node.attrs["rule"])[0])
            found.update({slot: table for slot in slots if slot and table})
    return found


def use_counts(graph: Graph) -> Counter[Value]:
    return Counter([*results(graph), *(value for node in graph.nodes for value in node.inputs)])


class Gradient(NamedTuple):
    """The (ids, rows) `pairs` that an update reads where they lie, and the nodes that need not run for that."""

    pairs: list[Value]
    absorbed: list[Node]

    @property
    def is_merged(self) -> bool:
        maker = self.pairs[0].node
        return maker.op == "MergeRows" and tuple(self.pairs) == maker.outputs


def gradient_of(apply: Node, uses: Mapping[Value, int]) -> Gradient:
    """An update joins and merges by itself, so a Concat or a Deal that nothing else reads would do that twice."""

    def only_from(op: str, attrs: Mapping[str, int], values: Sequence[Value]) -> bool:
        return all(value.node.op == op and value.node.attrs == attrs and uses[value] == 1 for value in values)

    given, found = operands(apply.inputs, apply.attrs["rule"])[2], Gradient([], [])
    ids, rows = given[0::2], given[1::2]
    joined = len(given) == 2 and only_from("Concat", {"axis": 0}, given)
    if joined and len(ids[0].node.inputs) == len(rows[0].node.inputs):
        found.absorbed.extend(value.node for value in given)
        ids, rows = (value.node.inputs for value in given)
    for pair in zip(ids, rows, strict=True):
        if only_from("Deal", {"shards": 1}, pair) and (deal := pair[0].node) is pair[1].node:  # so not `early`
            found.absorbed.append(deal)
            found.pairs.extend(deal.inputs)
        else:
            found.pairs.extend(pair)
    return found


@contextmanager
def no_collection() -> Iterator[None]:
    """For work that makes many objects and frees few, which Python's collector would only scan again and again."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
