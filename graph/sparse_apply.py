"""Running a row-wise rule, written in NumPy, on the rows of a table that a sparse gradient touches."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from sparcel.graph.errors import TraceError, at
from sparcel.graph.ir import Graph, Value, ancestors, copy_node
from sparcel.graph.recorder import Recorder, active, refuse, scope
from sparcel.graph.registry import OPS
from sparcel.graph.sparse import SparseRows, flat_pairs
from sparcel.graph.tracer import Tracer, bind, current, dims, lift, traced
from sparcel.graph.tracing import tracing
from sparcel.graph.types import Array, type_of

Rule = Callable[[Array, list[Array]], Sequence[Array]]  # (gradient rows, rows of each table) -> their new rows
SMALLEST_TABLE = 1 << 14  # rows, for a write to become a sparse update; whole arrays are as quick with fewer
_CAUSES = {
    **dict.fromkeys(("If", "While"), "may mix rows; use np.where or a Python loop"),
    "Size": "counts the rows, as a shape or a random draw does",
}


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
    pairs = flat_pairs(gradient)
    while factored := _common_factor(pairs[1::2]):
        factor, pairs[1::2] = factored
        rule = partial(_scaling, rule, factor)
    graph, others = _trace_rule(rule, tables)
    return list(bind("SparseApply", *map(traced, map(lift, tables)), *map(traced, others), *pairs, rule=graph))


def _common_factor(parts: Sequence[Array]) -> tuple[Tracer, list[Tracer]] | None:
    """A scalar that all the rows were last multiplied by, as in clipping, and the rows before that.

    The rule can apply it to the merged rows, which are fewer. In float16, their unscaled sum overflows too easily.
    """
    nodes = [lift(part).node for part in parts]
    if any(node.op != "Mul" or node.device or node.outputs[0].dtype == np.float16 for node in nodes):
        return None
    factors, rows = zip(*(sorted(node.inputs, key=lambda value: len(value.shape)) for node in nodes), strict=True)
    is_common = len(set(factors)) == 1 and not factors[0].shape and all(value.shape for value in rows)
    return (traced(factors[0]), [*map(traced, rows)]) if is_common else None


def _scaling(rule: Rule, factor: Array, rows: Array, old: list[Array]) -> Sequence[Array]:
    return rule(rows * factor, old)


def kept_sparse(table: Value, new: Array) -> Array:
    """A variable's next value, as a SparseApply if it only adds to some rows: `table - lr * grad`, or `np.add.at`.

    A SparseApply has no gradient, so this is for a step that is otherwise complete.
    """
    last, size = lift(new), len(current().graph.nodes)
    if table.dtype.kind == "b":
        return new
    terms, pairs, bases = [(last, 1)], [], []
    for value, sign in terms:
        node = value.node
        if type_of(value) != type_of(table) or len(terms) > size:  # more than that, and terms repeat
            return new
        if node.op in ("Add", "Sub"):
            terms += [(node.inputs[0], sign), (node.inputs[1], sign if node.op == "Add" else -sign)]
        elif node.op == "Scatter" and not node.attrs.get("batch"):
            pairs.append((traced(node.inputs[1]), traced(node.inputs[2]), sign))
        else:
            bases.append((value, sign))
    if bases != [(table, 1)] or not pairs:
        return new
    with scope(device=last.node.device, source=last.node.source):
        first = pairs[0][2]
        change = SparseRows._of([(ids, rows if sign == first else -rows) for ids, rows, sign in pairs], traced(table))
        move = np.add if first > 0 else np.subtract
        return sparse_apply(lambda rows, old: [move(old[0], rows)], change, [traced(table)])[0]


def _trace_rule(rule: Rule, tables: Sequence[Array]) -> tuple[Graph, list[Value]]:
    """The rule's graph, and the values of the trace around it that it takes after the rows."""

    def rows_like(table: Array) -> Tracer:
        return traced(current().add("Input", shape=(None, *dims(table)[1:]), dtype=table.dtype).outputs[0])

    with tracing(Recorder(parent=current())) as body:
        gradient, old = rows_like(tables[0]), [rows_like(table) for table in tables]
        body.same_rows = dict.fromkeys(body.graph.inputs, gradient.value)
        body.graph.outputs = [*map(lift, rule(gradient, old))]
    _check_row_wise(body.graph)
    return _hoisted(body)


def _check_row_wise(graph: Graph) -> None:
    """Rows that depended on each other would come out differently on each layout."""
    for node in ancestors(graph, graph.outputs):
        varying = [k for k, value in enumerate(node.inputs) if None in value.shape]
        if varying:
            rule = OPS[node.op].axes
            axes = rule(*node.inputs, **node.attrs) if rule else None
            labels = {axes.inputs[k][node.inputs[k].shape.index(None)] for k in varying} if axes else {None}
            if axes is None or len(labels) > 1 or None in labels or not labels <= set(axes.outputs[0]):
                cause = _CAUSES.get(node.op, "mixes rows")
                raise TraceError(
                    f"an update rule must treat each row by itself, and {node.op} {cause}{at(node.source)}"
                )


def _hoisted(body: Recorder) -> tuple[Graph, list[Value]]:
    """Work that is the same for every row, such as a bias correction, moves out of the rule and is done once."""
    outer, rule = current(), Graph()
    outside = {inner: value for value, inner in body.captures.items()}
    inside = {value: copy_node(rule, value.node, ()).outputs[0] for value in body.same_rows}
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
