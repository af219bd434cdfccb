"""Shapes as values, and ops that move elements by fixed rules."""

from functools import partial
from itertools import accumulate, zip_longest
from typing import Any

import numpy as np

from sparcel.graph.tensorflow.rules.table import INT32, filled, ints, known, one, partly_known, pulled_back, rule, rules
from sparcel.graph.tracer import Tracer, bind, dims, operand
from sparcel.graph.types import Array


@rule("Shape VariableShape")
def _shape(x: Array, *, out_type: np.dtype = INT32) -> Array:
    return operand(list(x.shape)).astype(out_type)


@rule("Reshape")
def _reshape(x: Array, shape: Array) -> Array:
    sizes = [-1 if size is None else size for size in partly_known(shape).ravel()]
    if sizes.count(-1) > 1 or dims(shape) != (len(sizes),):
        sizes = ints(shape)
    if None in dims(x) and -1 not in sizes:  # the sizes come from the feeds, so that of `x` is fixed too
        x = bind("Retype", x, shape=tuple(ints(_shape(x))))
    if min(sizes, default=0) < -1:
        raise ValueError(f"{sizes} is not a shape")
    if 0 in sizes and -1 in sizes:  # NumPy cannot infer a size beside 0, and TensorFlow leaves the zeros out
        sizes[sizes.index(-1)] = int(np.prod([n for n in x.shape if n]) // np.prod([n for n in sizes if n > 0]))
    return x.reshape(sizes)


@rule("Fill")
def _fill(shape: Array, value: Array) -> Array:
    sizes = list(partly_known(shape).ravel())
    leading_only = shape.ndim == 1 and sizes[:1] == [None] and None not in sizes[1:] and dims(shape) == (len(sizes),)
    return filled([shape[0], *sizes[1:]] if leading_only and _counts_rows(shape) else ints(shape), value.reshape(()))


def _counts_rows(size: Tracer) -> bool:
    """Whether it comes from a dynamic size, and not from the values fed."""
    node = size.value.node
    while node.op in ("Cast", "Concat", "Reshape", "Slice"):
        node = node.inputs[0].node
    return node.op == "Size"


@rule("Range")
def _range(start: Array, limit: Array, delta: Array) -> Array:
    if isinstance(limit, Tracer) and _counts_rows(limit) and (one(start), one(delta)) == (0, 1):
        return (np.cumsum(filled([limit], 1, np.int64)) - 1).astype(start.dtype)
    first, last, step = (known(x).reshape(()) for x in (start, limit, delta))
    if step == 0 or (last - first) * np.sign(step) < 0:
        raise ValueError(f"steps of {step} do not lead from {first} to {last}")
    count = np.ceil(np.abs((last - first) / step)) if first.dtype.kind == "f" else len(range(first, last, step))
    return first + np.arange(int(count)).astype(first.dtype) * step


@rule("LinSpace")
def _lin_space(start: Array, stop: Array, count: Array) -> Array:
    return start + np.arange(one(count)).astype(start.dtype) * ((stop - start) / max(one(count) - 1, 1))


@rule("BroadcastGradientArgs", "r0 r1")
def _broadcast_axes(first: Array, second: Array) -> list[Array]:
    """The axes to sum over. Those of size 1 on both sides make no difference, and are listed as TensorFlow does."""
    shapes = [ints(first), ints(second)]
    pairs = list(zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1))[::-1]
    same = shapes[0] == shapes[1]
    return [
        np.array([k for k, pair in enumerate(pairs) if pair[side] == 1 and not same], first.dtype) for side in (0, 1)
    ]


@rule("ConcatOffset", counted_by="N")
def _concat_offsets(axis: Array, *shapes: Array) -> list[Array]:
    along = (np.arange(len(shapes[0])) == one(axis) % len(shapes[0])).astype(shapes[0].dtype)
    return [total * along for total in accumulate([np.zeros_like(along), *shapes[:-1]])]


def _concat(axis: Array, *xs: Array) -> Array:
    ranked = [x for x in xs if x.ndim == xs[0].ndim or 0 not in dims(x)]  # an empty one may be of any rank
    return np.concatenate([np.atleast_1d(x) for x in ranked], one(axis))


@rule("SplitV", counted_by="num_split")
def _split_by_sizes(x: Array, sizes: Array, axis: Array) -> list[Array]:
    total, given = x.shape[one(axis)], ints(sizes)
    ends = list(accumulate(total - sum(given) - 1 if size == -1 else size for size in given))
    if ends[-1] != total:
        raise ValueError(f"sizes {given} do not add up to {total}")
    return list(np.split(x, ends[:-1], one(axis)))


@rule("Slice")
def _slice(x: Array, begin: Array, size: Array) -> Array:
    key = []
    for start, count, total in zip(ints(begin), ints(size), dims(x), strict=True):
        if start < 0 or count < -1 or (total is not None and start + max(count, 0) > total):
            raise ValueError(f"{count} entries from {start} on do not fit a size of {total}")
        key.append(slice(start, None if count == -1 else start + count))
    return x[tuple(key)]


@rule("Pad PadV2")
def pad(x: Array, paddings: Array, value: Array = 0) -> Array:
    widths = known(paddings).reshape(x.ndim, 2)
    if widths.size and widths.min() < 0:
        raise ValueError("paddings cannot be negative")
    for axis in np.flatnonzero(widths.any(1)).tolist():
        edge = np.zeros_like(x.sum(axis, keepdims=True), x.dtype) + np.astype(operand(value), x.dtype)
        x = np.concatenate([np.repeat(edge, widths[axis, 0], axis), x, np.repeat(edge, widths[axis, 1], axis)], axis)
    return x


@rule("MirrorPad")
def _mirrored(x: Array, paddings: Array, *, mode: str) -> Array:
    return np.pad(x, known(paddings), mode.lower()) if x.ndim else x  # type: ignore[call-overload]


@rule("MirrorPadGrad")
def _mirrored_gradient(g: Array, paddings: Array, *, mode: str) -> Array:
    x = filled((g.shape - known(paddings).sum(1)).tolist(), 0, g.dtype)
    return pulled_back(partial(_mirrored, paddings=paddings, mode=mode), x, g)


@rule("Roll")
def _roll(x: Array, shift: Array, axis: Array) -> Array:
    return np.roll(x, ints(shift), ints(axis))


@rule("SpaceToBatchND")
def _space_to_batch(x: Array, block: Array, paddings: Array) -> Array:
    sizes, count = ints(block), len(ints(block))
    x = pad(x, np.array([(0, 0), *known(paddings), *[(0, 0)] * (x.ndim - count - 1)]))
    outer, rest = [n // size for n, size in zip(x.shape[1:], sizes, strict=False)], x.shape[count + 1 :]
    cut = x.reshape(x.shape[0], *(n for pair in zip(outer, sizes, strict=True) for n in pair), *rest)
    return np.moveaxis(cut, range(2, 2 * count + 1, 2), range(count)).reshape(
        int(np.prod(sizes)) * x.shape[0], *outer, *rest
    )


@rule("BatchToSpaceND")
def _batch_to_space(x: Array, block: Array, crops: Array) -> Array:
    sizes, count = ints(block), len(ints(block))
    batch = x.shape[0] // int(np.prod(sizes))
    cut = np.moveaxis(x.reshape(*sizes, batch, *x.shape[1:]), range(count), range(2, 2 * count + 1, 2))
    whole = [n * size for n, size in zip(x.shape[1:], sizes, strict=False)]
    kept = [slice(start, n - end) for n, (start, end) in zip(whole, known(crops).tolist(), strict=True)]
    return cut.reshape(batch, *whole, *x.shape[count + 1 :])[(slice(None), *kept)]


def channels_last(x: Array, data_format: str) -> Array:
    if data_format.startswith("NC") and data_format.isalpha():
        return np.moveaxis(x, 1, -1)
    if not data_format.endswith("C") or not data_format.isalpha():
        raise ValueError(f"the data format {data_format} is not supported")
    return x


def in_format(x: Array, data_format: str) -> Array:
    """Undoes `channels_last`."""
    return np.moveaxis(x, -1, 1) if data_format.startswith("NC") else x


def _regroup(to_depth: bool, x: Array, *, block_size: int, data_format: str = "NHWC") -> Array:
    x, size = channels_last(x, data_format), block_size
    batch, height, width, depth = x.shape
    if to_depth:
        cut, shape = (
            (height // size, size, width // size, size, depth),
            (height // size, width // size, depth * size**2),
        )
    else:
        cut, shape = (height, width, size, size, depth // size**2), (height * size, width * size, depth // size**2)
    return in_format(x.reshape(batch, *cut).swapaxes(2, 3).reshape(batch, *shape), data_format)


def _ensured(x: Array, *, shape: Any) -> Array:
    return (
        x
        if shape is None
        else bind("Retype", x, shape=tuple(n if m is None else m for m, n in zip(shape, dims(x), strict=True)))
    )


rule("ShapeN", counted_by="N")(lambda *xs, out_type=INT32: [_shape(x, out_type=out_type) for x in xs])
rule("Unpack", counted_by="num")(lambda x, *, axis=0: list(np.moveaxis(x, axis, 0)))
rule("Split", counted_by="num_split")(lambda axis, x, *, num_split: list(np.split(x, num_split, one(axis))))
rules(
    {
        "Size": lambda x, *, out_type=INT32: operand(np.size(x)).astype(out_type),
        "Rank": lambda x: np.int32(x.ndim),
        "EnsureShape": _ensured,
        "ExpandDims": lambda x, axis: np.expand_dims(x, one(axis)),
        "Squeeze": lambda x, *, squeeze_dims=(): np.squeeze(
            x, squeeze_dims or tuple(k for k, n in enumerate(x.shape) if n == 1)
        ),
        "Transpose ConjugateTranspose": lambda x, order: np.transpose(x, ints(order)),
        "Pack": lambda *xs, axis=0: np.stack(xs, axis),
        "ParallelConcat": lambda *xs: np.concatenate(xs),
        "Concat": _concat,
        "ConcatV2": lambda *xs: _concat(xs[-1], *xs[:-1]),
        "Tile": lambda x, counts: np.tile(x, ints(counts)) if x.ndim else x,
        "BroadcastTo": lambda x, shape: np.broadcast_to(x, ints(shape)),
        "BroadcastArgs": lambda a, b: np.array(np.broadcast_shapes(ints(a), ints(b)), a.dtype),
        "Empty": lambda shape, *, dtype: filled(ints(shape), 0, dtype),
        "ReverseV2": lambda x, axes: np.flip(x, tuple(ints(axes))),
        "Reverse": lambda x, flags: np.flip(x, tuple(np.flatnonzero(known(flags)).tolist())),
        "SpaceToBatch": lambda x, paddings, *, block_size: _space_to_batch(x, np.full(2, block_size), paddings),
        "BatchToSpace": lambda x, crops, *, block_size: _batch_to_space(x, np.full(2, block_size), crops),
        "SpaceToDepth": partial(_regroup, True),
        "DepthToSpace": partial(_regroup, False),
    }
)
