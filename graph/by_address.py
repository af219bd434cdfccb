"""Which values the runtime holds as the addresses of their rows, and so need not write out."""

from sparcel.graph.alignment import has_gaps, is_large
from sparcel.graph.ir import Node, Value
from sparcel.graph.ops.movement import bounds_along
from sparcel.graph.types import known_size

_GIVE_ROWS = ("Serve", "Stitch", "Deal", "MergeRows", "Repeat")
_MOST_VIEWS = 4  # so that a long chain of them takes linear time
_FEWEST_ELEMENTS = 1 << 15  # fewer are quicker to copy than their addresses are to work out
_SHORTEST_JOINED = 128  # bytes in a row; shorter ones are quicker to read from a copy
_MOST_PARTS = 16  # and so is an array that is cut or joined more finely, as by a loop over time steps


def gives_rows(node: Node) -> bool:
    """Whether its result is the address of each row. `x[:, ids]` is a lookup in a transpose, whose rows lie apart."""
    if _keeps_rows(node):
        return _gives_vectors(maker := under_views(node.outputs[0]).node) or _joins_rows(maker)
    if node.op != "Gather":
        return node.op in _GIVE_ROWS or _joins_rows(node)
    maker = node.inputs[0].node
    return not node.attrs.get("batch") and (maker.inputs[0].node if maker.op == "Reshape" else maker).op != "Transpose"


def copies_its_table(node: Node) -> bool:
    """Whether it looks up rows among looked-up rows, which are then written out."""
    return node.op == "Gather" and gives_rows(node.inputs[0].node)


def under_views(value: Value) -> Value:
    """The array whose rows, or parts of them, a few views have picked."""
    for _ in range(_MOST_VIEWS):
        if not _keeps_rows(value.node):
            break
        value = value.node.inputs[0]
    return value


def _keeps_rows(node: Node) -> bool:
    if node.op not in ("Slice", "Reshape", "Transpose") or node.inputs[0].shape[-1:] in ((), (None,)):
        return False
    if node.op == "Slice":
        whole, part = (known_size(value.shape) for value in (*node.inputs, *node.outputs))
        is_worth_it = whole <= _MOST_PARTS * part and is_large(node.outputs[0], _FEWEST_ELEMENTS)
        return is_worth_it and bounds_along(node, -1).step == 1
    if node.op == "Transpose":
        return not has_gaps(node.outputs[0])
    return node.inputs[0].shape[-1:] == node.outputs[0].shape[-1:]


def _gives_vectors(node: Node) -> bool:
    """Whether it is a lookup whose rows are its last axis."""
    if node.op not in ("Gather", "Stitch") or not gives_rows(node):
        return False
    return len(node.outputs[0].shape) == len(node.inputs[node.op == "Gather"].shape) + 1


def _joins_rows(node: Node) -> bool:
    if node.op != "Concat" or len(node.inputs) > _MOST_PARTS or any(None in part.shape for part in node.inputs):
        return False
    (y,), makers = node.outputs, (under_views(part).node for part in node.inputs)
    is_worth_it = is_large(y, _FEWEST_ELEMENTS) and y.shape[-1] * y.dtype.itemsize >= _SHORTEST_JOINED
    return node.attrs["axis"] < len(y.shape) - 1 and is_worth_it and all(map(_gives_vectors, makers))
