"""What an array holds after a chain of writes to its slices."""

from sparcel.graph.ir import Node, Value
from sparcel.graph.ops.movement import bounds_along


def filled_axis(last: Node) -> tuple[int, list[Node]] | None:
    """The axis that the writes up to this one fill, each element once, and the writes in their order along it."""
    writes = [last]
    while writes[-1].op == "Paste":
        writes.append(writes[-1].inputs[1].node)
    if writes[-1].op != "Unslice" or any(node.control or None in v.shape for node in writes for v in node.inputs):
        return None
    axes = {axis for node in writes for axis, bounds in enumerate(node.attrs["ranges"]) if bounds}
    if len(axes) != 1:
        return None
    (axis,) = axes
    writes.sort(key=lambda node: bounds_along(node, axis).start)
    spans = [bounds_along(node, axis) for node in writes]
    meet = [0, *(span.stop for span in spans)] == [*(span.start for span in spans), last.outputs[0].shape[axis]]
    return (axis, writes) if meet and all(span.step == 1 for span in spans) else None


def before_pastes(x: Value, reader: Node) -> tuple[Value, bool]:
    """What was written to just the slice of `x` that is read, or else `x` as it was before any writes elsewhere.

    So a loop that fills an array, and reads it back, needs no copy of it in each round.
    """
    wanted = _positions(reader)
    while x.node.op == "Paste" and not x.node.device and None not in x.node.inputs[0].shape:
        written = _positions(x.node)
        if written == wanted and not x.node.attrs["adds"]:
            return x.node.inputs[0], True
        if all(map(_overlap, written, wanted)):
            break
        x = x.node.inputs[1]
    return x, False


def _positions(node: Node) -> list[range]:
    return [bounds_along(node, axis) for axis in range(len(node.attrs["ranges"]))]


def _overlap(a: range, b: range) -> bool:
    """Whether the spans do, whatever the steps."""
    return bool(a and b) and max(a[0], a[-1]) >= min(b[0], b[-1]) and max(b[0], b[-1]) >= min(a[0], a[-1])
