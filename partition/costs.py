"""The time and bytes of each node, from its types and the hardware's rates."""

import math
from collections.abc import Mapping

from sparcel.graph.ir import Graph, Node, Value
from sparcel.graph.registry import OPS
from sparcel.graph.types import Type
from sparcel.partition.devices import Hardware

Sizes = Mapping[Value, Type]
# Ops that reach single rows of their first input, and never read all of it.
_BY_ROW = ("Gather", "Serve", "Stitch", "Deal", "SparseApply", "MergeRows")


def expected_types(graph: Graph) -> dict[Value, Type]:
    """Each value's type, with a likely size in place of each that depends on data."""
    types: dict[Value, Type] = {}
    for node in graph.nodes:
        size = _dynamic_size(node, types) if any(None in value.shape for value in node.outputs) else 0
        for value in node.outputs:
            types[value] = Type(
                tuple([size if n is None else n for n in value.shape]) if None in value.shape else value.shape,
                value.dtype,
            )
    return types


def _dynamic_size(node: Node, types: Sizes) -> int:
    if node.op == "Input":
        start, stop = node.attrs.get("rows", (0, node.attrs.get("examples", 1)))
        return node.attrs.get("expected", 1) * (stop - start) // max(1, node.attrs.get("examples", 1))
    if node.op in ("Route", "Deal", "MergeRows"):
        return sum(math.prod(types[ids].shape) for ids in node.inputs[0::2]) // node.attrs.get("shards", 1)
    if node.op == "Concat" and node.outputs[0].shape[node.attrs["axis"]] is None:
        return sum(types[value].shape[node.attrs["axis"]] for value in node.inputs)
    sizes = [
        n for value in node.inputs for n, given in zip(types[value].shape, value.shape, strict=True) if given is None
    ]
    return max(sizes or [math.prod(types[value].shape[:1]) for value in node.inputs], default=1)


def nbytes(type_: Type) -> int:
    return math.prod(type_.shape) * type_.dtype.itemsize


def is_fused_concat(node: Node) -> bool:
    return node.op == "Concat" and node.name.rstrip("_2").endswith("/aggr_concat")


def seconds(node: Node, types: Sizes, hardware: Hardware) -> float:
    op = OPS[node.op]
    if not node.inputs or is_fused_concat(node):
        return 0.0
    if op.view:
        return hardware.host(0).op_seconds
    if node.op in _BY_ROW:
        moved = node.inputs[-1:] * (1 + 2 * len(node.outputs)) if node.op == "SparseApply" else node.outputs * 2
        rows = sum(math.prod(types[value].shape[:1]) for value in moved) / 2
        return (
            hardware.host(0).op_seconds
            + rows * hardware.host(0).row_seconds
            + sum(nbytes(types[v]) for v in moved) / hardware.host(0).bandwidth
        )
    touched = sum(nbytes(types[value]) for value in (*node.inputs, *node.outputs))
    flops = op.flops(*(types[value] for value in node.inputs), **node.attrs) if op.flops else 0
    return hardware.host(0).op_seconds + max(touched / hardware.host(0).bandwidth, flops / hardware.host(0).flops)
