"""Rows times a weight each, which are then only summed by id, as a weighted bag's or a graph's messages are.

The runtime multiplies each row as it adds it, and the planner counts on that.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from sparcel.graph.alignment import alignment, sized
from sparcel.graph.ir import Node, Value
from sparcel.graph.memory import gradient_of
from sparcel.graph.types import FULL_FLOATS, Shape, size_of

_MERGES = ("Deal", "MergeRows", "SparseApply")


class Weighting(NamedTuple):
    """`aligned` has the operands' shapes, with the product's rank."""

    rows: Value
    aligned: Mapping[Value, Shape]
    is_merged: bool  # so each distinct id's row is still written


def weightings(nodes: Sequence[Node], uses: Mapping[Value, int]) -> dict[Node, Weighting]:
    found: dict[Node, Weighting] = {}
    for reader in nodes:
        weighted, plain = {}, []
        for rows, lead in _summed_by(reader, uses):
            is_able = uses[rows] == 1 and lead == len(rows.shape) - 1
            if is_able and (weighting := _weighting(rows.node, reader.op in _MERGES)):
                weighted[rows.node] = weighting
            else:
                plain.append(size_of(rows.shape) or math.inf)
        # A merge with weights writes its plain rows too.
        if weighted and sum(plain) <= sum(size_of(node.outputs[0].shape) or 0 for node in weighted):
            found |= weighted
    return found


def _summed_by(node: Node, uses: Mapping[Value, int]) -> Iterator[tuple[Value, int]]:
    """Each operand whose rows it sums, and how many of its axes stand before a row."""
    if node.op == "SegmentSum":
        yield node.inputs[0], 1
    elif node.op == "Scatter" or node.op in _MERGES:
        pairs = gradient_of(node, uses).pairs if node.op == "SparseApply" else node.inputs[node.op == "Scatter" :]
        yield from ((rows, len(ids.shape)) for ids, rows in zip(pairs[0::2], pairs[1::2], strict=True))


def _weighting(node: Node, is_merged: bool) -> Weighting | None:
    is_product = node.op in ("Mul", "Contract") and node.outputs[0].dtype in FULL_FLOATS
    loop = alignment(node) if is_product else None
    if loop is None or not loop.has_full_rows or sized(node.outputs[0]) != loop.shape:
        return None
    weights, rows = sorted(node.inputs, key=lambda value: loop.values[value][-1])
    if math.prod(loop.values[weights]) == 1 or loop.values[weights][-1] > 1 or rows.dtype != weights.dtype:
        return None
    # Rows that do not repeat are better multiplied in the loop that has them at hand, if a merge must write them.
    repeats = loop.values[rows] != loop.shape or rows.node.op == "Repeat"
    return Weighting(rows, loop.values, is_merged) if repeats or not is_merged else None
