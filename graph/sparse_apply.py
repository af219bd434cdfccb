"""Running a row-wise rule, written in NumPy, on the rows of a table that a sparse gradient touches."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from sparcel.graph.errors import TraceError, at
from sparcel.graph.ir import Graph, Value, ancestors, copy_node
from sparcel.graph.recorder import Recorder, active, refuse
from sparcel.graph.registry import OPS
from sparcel.graph.sparse import SparseRows, flat_pairs
from sparcel.graph.tracer import Tracer, bind, current, dims, lift, traced
from sparcel.graph.tracing import tracing
from sparcel.graph.types import Array, Shape, fits

Rule = Callable[[Array, list[Array]], Sequence[Array]]  # (gradient rows, rows of each table) -> their new rows


def sparse_apply(rule: Rule, gradient: SparseRows, tables: Sequence[Array]) -> list[Array]:
    """The new tables. The first is the gradient's own, and the others are its optimiser's slots."""
    for table in tables:
        if dims(table)[:1] != gradient.shape[:1]:
            raise refuse(f"a slot of shape {dims(table)} needs a row for each of its table's, {gradient.shape[0]}")
    gradient = gradient.astype(tables[0].dtype)
    if active() is None:
        updated = [np.array(table) for table in tables]
        for table, rows in zip(updated, rule(gradient.values, [t[gradient.indices] for t in updated]), strict=True):
            table[gradient.indices] = rows
        return updated
    graph, others = _trace_rule(rule, tables)
    return list(
        bind("SparseApply", *map(traced, map(lift, tables)), *map(traced, others), *flat_pairs(gradient), rule=graph)
    )


def _trace_rule(rule: Rule, tables: Sequence[Array]) -> tuple[Graph, list[Value]]:
    """The rule's graph, and the values of the trace around it that it takes after the rows."""

    def rows_like(table: Array) -> Tracer:
        return traced(current().add("Input", shape=(None, *dims(table)[1:]), dtype=table.dtype).outputs[0])

    with tracing(Recorder(parent=current())) as body:
        gradient, old = rows_like(tables[0]), [rows_like(table) for table in tables]
        rows = [*body.graph.inputs]
        body.graph.outputs = [_as_rows(new, like) for new, like in zip(rule(gradient, old), rows[1:], strict=True)]
    _check_row_wise(body.graph)
    return _hoisted(body, rows)


def _as_rows(new: Any, like: Value) -> Value:
    if not fits(dims(new), like.shape) and dims(new) != ():
        raise refuse(f"an update rule gave shape {_rows(dims(new))} for rows of shape {_rows(like.shape)}")
    return lift(np.zeros_like(traced(like)) + new if dims(new) != like.shape else new.astype(like.dtype, copy=False))


def _rows(shape: Shape) -> str:
    return str(shape).replace("None", "rows")


def _check_row_wise(graph: Graph) -> None:
    """Rows that depended on each other would come out differently on each layout."""
    for node in ancestors(graph, graph.outputs):
        varying = [k for k, value in enumerate(node.inputs) if None in value.shape]
        if varying:
            rule = OPS[node.op].axes
            axes = rule(*node.inputs, **node.attrs) if rule else None
            labels = {axes.inputs[k][node.inputs[k].shape.index(None)] for k in varying} if axes else {None}
            if axes is None or len(labels) > 1 or None in labels or not labels <= set(axes.outputs[0]):
                raise TraceError(
                    f"an update rule must treat each row by itself, and {node.op} mixes rows{at(node.source)}"
                )


def _hoisted(body: Recorder, rows: list[Value]) -> tuple[Graph, list[Value]]:
    """Work that is the same for every row, such as a bias correction, moves out of the rule and is done once."""
    outer, rule = current(), Graph()
    outside = {inner: value for value, inner in body.captures.items()}
    inside = {value: copy_node(rule, value.node, ()).outputs[0] for value in rows}
    others = []

    def within(value: Value) -> Value:
        if value not in inside:
            others.append(outside[value])
            inside[value] = copy_node(
                rule, value.node, (), op="Input", attrs={"shape": value.shape, "dtype": value.dtype}
            ).outputs[0]
        return inside[value]

    for node in ancestors(body.graph, body.graph.outputs):
        if node.op == "Input":
            continue
        if all(value in outside for value in node.inputs):
            outside.update(
                zip(
                    node.outputs,
                    outer.add(node.op, [outside[v] for v in node.inputs], **node.attrs).outputs,
                    strict=True,
                )
            )
        if node.op == "Const" or node.outputs[0] not in outside:
            inside.update(zip(node.outputs, copy_node(rule, node, [*map(within, node.inputs)]).outputs, strict=True))
    rule.outputs = [within(value) for value in body.graph.outputs]
    return rule, others
