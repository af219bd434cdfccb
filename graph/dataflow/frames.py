"""Which nodes make up each loop. A loop's frame runs from its Enter nodes to its Exit nodes."""

from collections.abc import Sequence
from dataclasses import dataclass

from sparcel.graph.dataflow.order import before, describe, grouped, ordered
from sparcel.graph.errors import GraphError, printable
from sparcel.graph.ir import Node

MAX_NESTING = 48


@dataclass(frozen=True)
class Loop:
    """`inside` is in order, and holds the loops within this one. The other lists are sorted by name."""

    name: str
    enters: list[Node]
    merges: list[Node]
    back_edges: list[Node]  # the NextIteration of each Merge
    predicate: Node
    exits: list[Node]
    inside: list[Node]


def malformed(node: Node, what: str, why: str) -> GraphError:
    return GraphError(printable(f"malformed {what}: {describe(node)} {why}"))


def outermost_loops(nodes: Sequence[Node]) -> list[Node | Loop]:
    """`nodes` in order, each loop as one item. Inputs from other nodes count as being outside all these loops."""
    nodes = ordered(nodes)
    frames = _frames(nodes)
    runs = grouped(nodes, lambda node: frames[node][:1] or node)
    return [_loop(run, frames) if frames[run[0]] else run[0] for run in runs]


def _frames(nodes: Sequence[Node]) -> dict[Node, tuple[str, ...]]:
    frames: dict[Node, tuple[str, ...]] = {}
    for node in nodes:
        given = {frames.get(other, ())[: -1 if other.op == "Exit" else None] for other in before(node)}
        if len(given) > 1:
            raise malformed(node, "loop", "has inputs from different frames; pass them through Enter and Exit")
        frames[node] = (*next(iter(given), ()), *([node.attrs["frame_name"]] if node.op == "Enter" else []))
        if len(frames[node]) > MAX_NESTING:
            raise GraphError(f"{describe(node)} is within more than {MAX_NESTING} loops")
    return frames


def is_loop_part(node: Node) -> bool:
    return node.op in ("LoopCond", "NextIteration", "Exit") or (node.op == "Merge" and "back_edge" in node.attrs)


def _loop(nodes: list[Node], frames: dict[Node, tuple[str, ...]]) -> Loop:
    own = sorted((node for node in nodes if len(frames[node]) == 1), key=lambda node: node.name)
    enters, predicates, exits = ([node for node in own if node.op == op] for op in ("Enter", "LoopCond", "Exit"))
    merges = [node for node in own if node.op == "Merge" and is_loop_part(node)]
    following = {node.name: node for node in own if node.op == "NextIteration"}
    if len(predicates) != 1:
        raise malformed(enters[0], "loop", f"opens a frame with {len(predicates)} LoopCond nodes, and not one")
    first_only = {node for node in enters if not node.attrs.get("is_constant")}
    for node in merges:
        if len(node.inputs) != 1 or node.inputs[0].node not in first_only or node.attrs["back_edge"] not in following:
            raise malformed(node, "loop", "must join one Enter and one NextIteration of its frame")
    for node in exits:
        switch = node.inputs[0].node
        leaves = switch.op == "Switch" and node.inputs[0].port == 0 and switch.inputs[1].node is predicates[0]
        if not leaves or switch.inputs[0].node not in merges or switch.inputs[0].port:
            raise malformed(node, "loop", "must take the false side of a Switch of a loop variable on the LoopCond")
    edge, carried = {*enters, *exits}, set(merges)
    for node in nodes:
        for other in before(node):
            if other in first_only and node not in carried:
                raise malformed(node, "loop", f"takes {other.name!r}, which is there in the first iteration only")
            if other.op == "Exit" and other in edge:
                raise GraphError(f"as one While, the loop has a cycle: {describe(other)} feeds into itself")
    back_edges = [following[node.attrs["back_edge"]] for node in merges]
    inside = [node for node in nodes if node not in edge]
    return Loop(frames[nodes[0]][0], enters, merges, back_edges, predicates[0], exits, inside)
