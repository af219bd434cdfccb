"""Orders of nodes that do not depend on the order in which they were added."""

import heapq
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

from sparcel.graph.errors import GraphError, printable
from sparcel.graph.ir import Graph, Node, Value

T = TypeVar("T", bound=Hashable)
DATAFLOW_OPS = frozenset({"Switch", "Merge", "Enter", "LoopCond", "NextIteration", "Exit"})


def is_dataflow(graph: Graph) -> bool:
    return any(node.op in DATAFLOW_OPS for node in graph.nodes)


def kind(node: Node) -> str:
    """The op, as the file that the node came from calls it."""
    return node.attrs["kind"] if node.op == "Imported" else node.op


def describe(node: Node) -> str:
    return printable(f"{kind(node)} node {node.name!r}")


def before(node: Node) -> list[Node]:
    return [*(value.node for value in node.inputs), *node.control]


def by_name(node: Node) -> tuple[bool, str]:
    return any(value.node.op == "Variable" for value in node.inputs), node.name


def needed(graph: Graph, values: Iterable[Value]) -> list[Node]:
    """The nodes that `values` depend on, through back edges too, in the graph's order."""
    found, stack = set(), [value.node for value in values]
    while stack:
        if (node := stack.pop()) not in found:
            found.add(node)
            stack += before(node)
            if node.op == "Merge" and node.attrs.get("back_edge"):
                stack.append(graph[node.attrs["back_edge"]])
    return [node for node in graph.nodes if node in found]


def ordered(
    items: Sequence[T],
    needs: Callable[[Any], Iterable[T]] = before,  # type: ignore[assignment]
    key: Callable[[Any], Any] = by_name,
    named: Callable[[Any], str] = describe,
) -> list[T]:
    """Each item after those of `items` that it needs. Of those that are ready, the lowest key goes first."""
    items = sorted(items, key=key)
    rank = {item: k for k, item in enumerate(items)}
    waiting = [{rank[other] for other in needs(item) if other in rank} for item in items]
    users: list[list[int]] = [[] for _ in items]
    for k, others in enumerate(waiting):
        for other in others:
            users[other].append(k)
    ready, order = [k for k, others in enumerate(waiting) if not others], []
    while ready:
        k = heapq.heappop(ready)
        order.append(items[k])
        for user in users[k]:
            waiting[user].remove(k)
            if not waiting[user]:
                heapq.heappush(ready, user)
    if len(order) < len(items):
        k, walked = next(k for k, others in enumerate(waiting) if others), set()
        while k not in walked:  # what waits may only lie behind a cycle, so walk back into it
            walked.add(k)
            k = min(waiting[k])
        raise GraphError(f"the graph has a cycle: {named(items[k])} feeds into itself")
    return order


def grouped(nodes: Sequence[Node], group: Callable[[Node], Hashable]) -> list[list[Node]]:
    """Nodes that are in order, as groups that each come after the groups that they use."""
    groups: dict[Hashable, list[Node]] = {}
    for node in nodes:
        groups.setdefault(group(node), []).append(node)
    members = {run[0]: run for run in groups.values()}
    leader = {node: first for first, run in members.items() for node in run}

    def needs(first: Node) -> set[Node]:
        return {leader.get(other, first) for node in members[first] for other in before(node)} - {first}

    return [members[first] for first in ordered(list(members), needs)]
