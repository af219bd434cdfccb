"""Where values lie, and when they die. The runtime frees by this, and the planner estimates memory by it."""

import gc
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from sparcel.graph.ir import Node, Value
from sparcel.graph.registry import OPS

_GIVE_ROWS = ("Serve", "Stitch", "Deal", "MergeRows", "Repeat")


def gives_rows(node: Node) -> bool:
    """Whether its result is the address of each row. `x[:, ids]` is a lookup in a transpose, whose rows lie apart."""
    if node.op == "Reshape":
        (x,), (y,) = node.inputs, node.outputs
        return x.shape[-1:] == y.shape[-1:] and x.node.op in ("Gather", "Stitch") and gives_rows(x.node)
    if node.op != "Gather":
        return node.op in _GIVE_ROWS
    maker = node.inputs[0].node
    return not node.attrs.get("batch") and (maker.inputs[0].node if maker.op == "Reshape" else maker).op != "Transpose"


def last_uses(steps: Sequence[tuple[Iterable[Value], Iterable[Value]]], kept: Iterable[Value]) -> list[list[Value]]:
    """For each step, given as what it reads and what it makes, the values that nothing needs after it."""
    needed, dying = set(kept), []
    for reads, makes in reversed(steps):
        dying.append([value for value in dict.fromkeys([*reads, *makes]) if value not in needed])
        needed.update(dying[-1])
    return dying[::-1]


def owners(nodes: Iterable[Node]) -> dict[Value, Value]:
    """For each value, the one whose memory it may be a view of; itself, if none."""
    owner: dict[Value, Value] = {}
    for node in nodes:
        for value in node.outputs:
            owner[value] = owner[node.inputs[0]] if OPS[node.op].view else value
    return owner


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
