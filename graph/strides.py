"""Which reshapes make a copy: those that join axes which a slice, a transpose or a broadcast has parted."""

import math
from itertools import accumulate
from operator import mul

from sparcel.graph.ir import Node, Value
from sparcel.graph.ops.movement import bounds_along
from sparcel.graph.types import size_of

_VIEWS = ("Slice", "Transpose", "Broadcast")
_MOST_VIEWS = 4  # so that a long chain of them takes linear time


def is_copied(node: Node) -> bool:
    if node.op != "Reshape" or (x := node.inputs[0]).node.op not in _VIEWS or not size_of(x.shape):
        return False
    kept, outside, joins_with = {1, *accumulate(node.outputs[0].shape, mul)}, 1, None
    for size, stride in zip(x.shape, _strides(x, _MOST_VIEWS), strict=True):
        if size > 1:
            if outside not in kept and size * stride != joins_with:
                return True
            outside, joins_with = outside * size, stride
    return False


def _strides(value: Value, views: int) -> list[int]:
    """In elements. What is not a view is taken to be contiguous."""
    node = value.node
    if not views or node.op not in _VIEWS or None in node.inputs[0].shape:
        return [math.prod(value.shape[axis + 1 :]) for axis in range(len(value.shape))]
    strides = _strides(source := node.inputs[0], views - 1)
    if node.op == "Slice":
        return [stride * bounds_along(node, axis).step for axis, stride in enumerate(strides)]
    if node.op == "Transpose":
        return [strides[axis] for axis in node.attrs["order"]]
    added = [0] * (len(value.shape) - len(source.shape))
    return added + [stride * (size > 1) for size, stride in zip(source.shape, strides, strict=True)]
