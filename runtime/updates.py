"""SparseApply on a device: merge the gradient, then run the rule on the touched rows only."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from sparcel.graph.alignment import PICKS, REDUCTIONS
from sparcel.graph.interpreter import call
from sparcel.graph.ir import Graph, Node, Value
from sparcel.graph.ops.lookup import merge_rows
from sparcel.graph.ops.update import operands
from sparcel.runtime import kernels
from sparcel.runtime.lanes import instructions_for
from sparcel.runtime.lookups import joined, merged
from sparcel.runtime.loops import Compiled, Loop, uniform
from sparcel.runtime.rows import Pending, identities, look_up, source, split
from sparcel.runtime.transcendentals import BY_LANE


class CompiledRule:
    """A rule graph as one compiled loop, if its ops allow that; if not, NumPy runs it on the touched rows."""

    def __init__(self, graph: Graph) -> None:
        constants = [node for node in graph.nodes if node.op == "Const"]
        nodes = [node for node in graph.nodes if node.op not in ("Const", "Input")]
        self.constants = [uniform(np.broadcast_to(node.attrs["value"], node.attrs["shape"])) for node in constants]
        self.graph, self.loop, width = graph, None, _width(graph.inputs[0])
        widths = {_width(value) for node in graph.nodes for value in node.outputs}
        if width and graph.inputs[0].dtype.kind != "b" and widths <= {1, width} and all(map(_compiles, nodes)):
            inputs = [*graph.inputs, *(node.outputs[0] for node in constants)]
            self.loop = Compiled(Loop(nodes, inputs, graph.outputs, width, _steps, lambda v: _width(v) > 1, BY_LANE))
        self.kind = self.loop and (self.loop.form, *(x.tobytes() for x in self.constants))  # equal for equal rules

    def in_place(self, arity: int, is_merged: bool, *inputs: Any) -> list[Callable[[], None] | None]:
        """Does all that can fail, for nodes of `arity` inputs each. The first one's result writes all their tables."""
        if self.loop is None:
            return [partial(_write, self.pending(*inputs))]
        tables, others, pairs = operands(inputs[:arity], self.graph)
        every_pair = [x for end in range(arity, len(inputs) + 1, arity) for x in inputs[end - len(pairs) : end]]
        ids, gradient, bounds = joined(every_pair) if is_merged else merged(every_pair, len(pairs) // 2)
        asked = split(ids, bounds)
        rows = [kernels.rows_at(identities([*inputs[k::arity], *asked]), 0) for k in range(len(tables))]
        arguments = [gradient.addresses, *rows, *map(uniform, others), *self.constants, *rows]
        return [self.loop.ready(len(ids), arguments, gradient), *[None] * (len(inputs) // arity - 1)]

    def pending(self, *inputs: Any) -> list[Pending]:
        tables, others, pairs = operands(inputs, self.graph)
        summable = pairs[1].dtype.kind != "b"
        ids, gradient = merged(pairs, len(pairs) // 2)[:2] if summable else merge_rows(*map(np.asarray, pairs))
        old = [look_up([table], [ids])[0] for table in tables]
        if self.loop is None:
            new = call(self.graph, [np.asarray(gradient), *map(np.asarray, old), *map(uniform, others)])
        else:
            new = [np.empty(rows.shape, rows.dtype) for rows in old]
            read, written = ([source(rows, 1) for rows in some] for some in ((gradient, *old), new))
            self.loop(len(ids), *read, *map(uniform, others), *self.constants, *written)
        return [Pending(table, ids, rows) for table, rows in zip(tables, new, strict=True)]


def _varies(value: Value) -> bool:
    return value.shape[:1] == (None,)


def _steps(value: Value) -> tuple[int]:
    return (int(_varies(value)),)


def _width(value: Value) -> int:
    inner = value.shape[_varies(value) :]
    return 0 if None in inner else math.prod(inner)


def _compiles(node: Node) -> bool:
    """Whether it has instructions, and keeps each element of a row in its place or reduces the whole row."""
    width = _width(node.outputs[0])
    fits = width == 1 if node.op in (*REDUCTIONS, "Contract") else width >= max(map(_width, node.inputs))
    return fits and node.op not in PICKS and _pairs_like_places(node) and bool(instructions_for(node, BY_LANE))


def _pairs_like_places(node: Node) -> bool:
    """False for a product that is not the dot product of two rows."""
    if node.op != "Contract":
        return True
    left, right = (node.attrs[side][_varies(x) :] for side, x in zip(("left", "right"), node.inputs, strict=True))
    return bool(left == right)


def _write(updates: Sequence[Pending]) -> None:
    for update in updates:
        store(update.layers()[0], update)


def detached(value: Any, table: np.ndarray) -> Any:
    """A variable's next value, in a form that writes to other variables cannot change."""
    return value if value is table or _lies_on(value, table) else np.array(value)


def store(table: np.ndarray, value: Any) -> None:
    """Make `table` hold `value`, writing only what differs where that is known."""
    if _lies_on(value, table):
        for layer in value.layers()[1]:
            table[layer.ids] = layer.rows
    elif value is not table:
        table[...] = value


def _lies_on(value: Any, table: np.ndarray) -> bool:
    return type(value) is Pending and value.layers()[0] is table
