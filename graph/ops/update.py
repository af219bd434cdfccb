"""`SparseApply`: a row-wise rule run on the rows of a table, and of its slots, that a gradient touches.

Inputs: the table and its slots, the rule's other arguments, then one or more (ids, rows) pairs.
The rule is a graph from (merged gradient, touched rows of the table and slots, other arguments)
to the new rows. Outputs: the new table and slots.
"""

from collections.abc import Hashable, Sequence
from typing import TypeVar

import numpy as np

from sparcel.graph.interpreter import call
from sparcel.graph.ir import Graph, Node
from sparcel.graph.ops.lookup import merge_rows, merged_types
from sparcel.graph.registry import define
from sparcel.graph.types import Type, Typed, type_of

T = TypeVar("T")


def operands(inputs: Sequence[T], rule: Graph) -> tuple[Sequence[T], Sequence[T], Sequence[T]]:
    """A node's inputs as the tables, the other arguments, and the flattened pairs."""
    tables, pairs = len(rule.outputs), len(rule.inputs) - 1
    return inputs[:tables], inputs[tables:pairs], inputs[pairs:]


def merged_for(graph: Graph) -> dict[Node, Node]:
    """The nodes that merge a gradient for its norm, each with the update that can then take it merged."""
    merges: dict[Hashable, Node] = {}
    found = {}
    for node in graph.nodes:
        if node.op == "MergeRows" and not node.attrs.get("ordered", True):
            merges[node.region, node.device, node.inputs] = node
        elif node.op == "SparseApply" and node.inputs[0].node.op == "Variable":
            pairs = operands(node.inputs, node.attrs["rule"])[2]
            if merge := merges.pop((node.region, node.device, pairs), None):
                found[merge] = node
    return found


def _apply_types(*inputs: Typed, rule: Graph) -> list[Type]:
    tables, others, pairs = operands(inputs, rule)
    rows = [Type((None, *table.shape[1:]), table.dtype) for table in tables]
    given = [merged_types(*pairs)[1], *rows, *map(type_of, others)]
    if len({table.shape[0] for table in tables}) != 1 or given[0] != rows[0]:
        raise ValueError("the table, its slots and its gradient must have matching rows")
    if given != [*map(type_of, rule.inputs)] or rows != [*map(type_of, rule.outputs)]:
        raise ValueError("the rule must take and return rows of the table and of its slots")
    return [type_of(table) for table in tables]


def _apply(*inputs: np.ndarray, rule: Graph) -> list[np.ndarray]:
    tables, others, pairs = operands(inputs, rule)
    ids, gradient = merge_rows(*pairs)
    updated = [table.copy() for table in tables]
    for table, rows in zip(updated, call(rule, [gradient, *(t[ids] for t in tables), *others]), strict=True):
        table[ids] = rows
    return updated


define("SparseApply", _apply_types, _apply, several=True)
