"""Which values a device never writes out. The runtime compiles by these rules, and the planner costs by them."""

import math

from sparcel.graph.ir import Node
from sparcel.graph.ops.elementwise import broadcast_axes
from sparcel.graph.registry import OPS
from sparcel.graph.types import Shape

GIVES_ROWS = ("Gather", "Serve", "Stitch", "Deal", "MergeRows", "Repeat")  # as the address of each row
_FEWEST_ELEMENTS = 1 << 14  # below this, a compilation never pays for itself
_NARROWEST = 8
_LONGEST_SUM = 4096  # NumPy's pairwise sum is more exact for longer rows


def loop_shape(node: Node) -> Shape | None:
    """The shape of the compiled loop over rows that a node could be part of."""
    op = OPS[node.op]
    # NumPy's transcendental functions are vectorised, and faster than a compiled scalar loop.
    if node.control or not (node.op in ("Sum", "Combine") or (op.axes is broadcast_axes and op.exact)):
        return None
    shape = (node.inputs if node.op == "Sum" else node.outputs)[0].shape
    if len(shape) < 2 or node.outputs[0].dtype.kind not in "fb" or any(None in value.shape for value in node.inputs):
        return None
    along_rows = node.op != "Sum" or (node.attrs["axes"] == (len(shape) - 1,) and shape[-1] <= _LONGEST_SUM)
    return shape if along_rows and shape[-1] >= _NARROWEST and math.prod(shape) >= _FEWEST_ELEMENTS else None
