"""Shapes as values, and ops that move elements by fixed rules."""

from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from sparcel.graph.origins import as_requested, is_size_of, sized_like
from sparcel.graph.tensorflow.rules.sizes import counting, entries, filled, ints, known, one, sizes
from sparcel.graph.tensorflow.rules.table import INT32, pulled_back, required, rule, rules, take
from sparcel.graph.tracer import Tracer, bind, dims, is_traced, operand, with_dims
from sparcel.graph.types import Array, with_size


@rule("Shape VariableShape")
def _shape(x: Array, *, out_type: np.dtype = INT32) -> Array:
    return operand(list(x.shape)).astype(out_type)


@rule("Reshape")
def _reshape(x: Array, shape: Array) -> Array:
    given = entries(shape)
    traced = [n for n in given if isinstance(n, Tracer)]
    wanted = [-1 if isinstance(n, Tracer) else n for n in given]
    if wanted.count(-1) > 1:
        dynamic = [k for k, n in enumerate(dims(x)) if n is None]
        if len(traced) == len(dynamic) and all(is_size_of(n, x, k) for n, k in zip(traced, dynamic, strict=True)):
            return x.reshape(given)
        wanted = ints(shape)
    if min(wanted, default=0) < -1:
        raise ValueError(f"{wanted} is not a shape")
    if 0 in wanted and -1 in wanted:  # NumPy cannot infer a size beside 0, and TensorFlow leaves the zeros out
        wanted[wanted.index(-1)] = int(np.prod([n for n in x.shape if n]) // np.prod([n for n in wanted if n > 0]))
    return as_requested(x.reshape(wanted), given, "an array cannot take a shape of another size")


def _broadcast(x: Array, shape: Array) -> Array:
    wanted = sizes(shape)
    if not is_traced(*wanted) and None not in dims(x):
        return np.broadcast_to(x, wanted)
    like = filled(wanted, False)
    if x.ndim > like.ndim:
        raise ValueError(f"an array of shape {dims(x)} cannot be broadcast to {dims(like)}")
    return sized_like(bind("Broadcast", x, like), like, "an array cannot be broadcast to the shape that is asked for")


@rule("Tile")
def _tile(x: Array, counts: Array) -> Array:
    for axis, count in zip(range(x.ndim), sizes(counts), strict=bool(x.ndim)):
        along = with_size((1,) * x.ndim, axis, count)
        if not isinstance(count, Tracer):
            x = np.tile(x, along)
        elif dims(x)[axis] == 1:
            x = bind("Broadcast", x, filled(along, False))
        else:
            x = take(x, counting(count * x.shape[axis]) % x.shape[axis], axis)
    return x


@rule("Range")
def _range(start: Array, limit: Array, delta: Array) -> Array:
    if limit.dtype.kind == "i" and isinstance(limit, Tracer) and one(delta) == 1:
        (first,), (last,) = sizes(start), sizes(limit)
        if isinstance(last, Tracer):
            count = last if not isinstance(first, Tracer) and first == 0 else last - first
            return (first + counting(count)).astype(start.dtype)
    first, last, step = (known(x).reshape(()) for x in (start, limit, delta))
    if step == 0 or (last - first) * np.sign(step) < 0:
        raise ValueError(f"steps of {step} do not lead from {first} to {last}")
    count = np.ceil(np.abs((last - first) / step)) if first.dtype.kind == "f" else len(range(first, last, step))
    return first + np.arange(int(count)).astype(first.dtype) * step


@rule("LinSpace")
def _lin_space(start: Array, stop: Array, count: Array) -> Array:
    return start + np.arange(one(count)).astype(start.dtype) * ((stop - start) / max(one(count) - 1, 1))


@dataclass(frozen=True)
class Stretched:
    """In place of the axes along which an operand was broadcast, where a dynamic size may turn out to be 1."""

    axes: Array  # those that are known
    leading: list[Any]  # the operand's sizes along the first axes of the result


@rule("BroadcastGradientArgs", "r0 r1")
def _broadcast_axes(first: Array, second: Array) -> list[Any]:
    """The axes to sum over. Those of size 1 on both sides make no difference, and are listed as TensorFlow does."""
    shapes = [sizes(first), sizes(second)]
    padded = [[1] * (max(map(len, shapes)) - len(shape)) + shape for shape in shapes]
    same = not is_traced(*shapes[0], *shapes[1]) and shapes[0] == shapes[1]
    found: list[Any] = []
    for shape in padded:
        axes = np.array([k for k, n in enumerate(shape) if isinstance(n, int) and n == 1 and not same], first.dtype)
        found.append(Stretched(axes, shape) if is_traced(*shape) else axes)
    return found


@rule("ConcatOffset", counted_by="N")
def _concat_offsets(axis: Array, *shapes: Array) -> list[Array]:
    rank = len(shapes[0])
    along = one(axis) % rank
    starts = accumulate([0, *(entries(shape)[along] for shape in shapes[:-1])])
    return [operand(list(with_size((0,) * rank, along, start))).astype(shapes[0].dtype) for start in starts]


def _concat(axis: Array, *xs: Array) -> Array:
    ranked = [x for x in xs if x.ndim == xs[0].ndim or 0 not in dims(x)]  # an empty one may be of any rank
    return np.concatenate([np.atleast_1d(x) for x in ranked], one(axis))


@rule("SplitV", counted_by="num_split")
def _split_by_sizes(x: Array, lengths: Array, axis: Array) -> list[Array]:
    total, given = x.shape[one(axis)], ints(lengths)
    parts = [total - sum(given) - 1 if size == -1 else size for size in given]
    if sum(parts) != total or min(parts) < 0 or given.count(-1) > 1:
        raise ValueError(f"sizes {given} do not add up to {total}")
    return list(np.split(x, [*accumulate(parts[:-1])], one(axis)))


@rule("Unpack", counted_by="num")
def _unpack(x: Array, *, num: int, axis: int = 0) -> list[Array]:
    if len(parts := list(np.moveaxis(x, axis, 0))) != num:
        raise ValueError(f"axis {axis} of an array of shape {dims(x)} does not have {num} entries")
    return parts


@rule("Slice")
def _slice(x: Array, begin: Array, size: Array) -> Array:
    for axis, (start, count, total) in enumerate(zip(sizes(begin), sizes(size), x.shape, strict=True)):
        if not is_traced(start) and not start and is_size_of(count, x, axis):
            continue
        fits = (start >= 0) & (count >= -1) & (start + np.maximum(count, 0) <= total)
        if not is_traced(fits) and not fits:
            raise ValueError(f"{count} entries from {start} on do not fit a size of {total}")
        x = required(x, fits, "a slice does not fit the array")
        if is_traced(start, count):
            x = take(x, start + counting(np.where(count == -1, total - start, count)), axis)
        else:
            x = x[(*[slice(None)] * axis, slice(start, None if count == -1 else start + count))]
            x = x if count == -1 else with_dims(x, with_size(dims(x), axis, count))
    return x


@rule("Pad PadV2")
def pad(x: Array, paddings: Array, value: Array = 0) -> Array:
    widths = sizes(operand(paddings).reshape(x.ndim, 2))
    if any(not isinstance(n, Tracer) and n < 0 for n in widths):
        raise ValueError("paddings cannot be negative")
    for axis, (before, after) in enumerate(zip(widths[0::2], widths[1::2], strict=True)):
        if any(isinstance(n, Tracer) or n for n in (before, after)):
            edge = np.zeros_like(x.sum(axis, keepdims=True), x.dtype) + np.astype(operand(value), x.dtype)
            x = np.concatenate([np.repeat(edge, before, axis), x, np.repeat(edge, after, axis)], axis)
    return x


@rule("MirrorPad")
def _mirrored(x: Array, paddings: Array, *, mode: str) -> Array:
    pads = known(paddings)
    if any(
        n is not None and max(pair) > n - (mode == "REFLECT")
        for n, pair in zip(dims(x), pads, strict=True)
        if any(pair)
    ):
        raise ValueError(f"an array of shape {dims(x)} is too small to mirror {pads.tolist()} entries")
    return np.pad(x, pads, mode.lower()) if x.ndim else x  # type: ignore[call-overload]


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
        "Fill": lambda shape, value: filled(sizes(shape), value.reshape(())),
        "BroadcastTo": _broadcast,
        "BroadcastArgs": lambda a, b: np.array(np.broadcast_shapes(ints(a), ints(b)), a.dtype),
        "Empty": lambda shape, *, dtype: filled(sizes(shape), 0, dtype),
        "ReverseV2": lambda x, axes: np.flip(x, tuple(ints(axes))),
        "Reverse": lambda x, flags: np.flip(x, tuple(np.flatnonzero(known(flags)).tolist())),
        "SpaceToBatch": lambda x, paddings, *, block_size: _space_to_batch(x, np.full(2, block_size), paddings),
        "BatchToSpace": lambda x, crops, *, block_size: _batch_to_space(x, np.full(2, block_size), crops),
        "SpaceToDepth": partial(_regroup, True),
        "DepthToSpace": partial(_regroup, False),
    }
)
