"""TensorArray, and TensorFlow 2's TensorList.

The contents travel as a value: in place of a TensorArray's `flow`, and as the list itself. They are `Items` while
positions are known, and one array with a row for each element within a loop.
"""

from dataclasses import dataclass, replace
from functools import reduce
from itertools import accumulate, starmap
from typing import Any

import numpy as np

from sparcel.graph.tensorflow.rules.sizes import filled, ints, one
from sparcel.graph.tensorflow.rules.table import Either, Opaque, positions, rule, rules, take, widened
from sparcel.graph.tracer import Tracer, dims
from sparcel.graph.types import INDEX, Array, fits

MAX_LENGTH = 1 << 20


@dataclass(frozen=True, eq=False)
class Items:
    """None stands for an element that was not written, which reads as zeros."""

    elements: tuple[Array | None, ...]
    dtype: np.dtype
    shape: Any = None  # of an element, as far as it is stated

    def __str__(self) -> str:
        return "a list"

    @property
    def is_blank(self) -> bool:
        return all(x is None for x in self.elements)

    def complete(self, shape: Any = None) -> list[Array]:
        if all(x is not None for x in self.elements):
            return list(self.elements)
        zeros = filled(self._element_shape(shape), 0, self.dtype)
        return [zeros if x is None else x for x in self.elements]

    def stacked(self, shape: Any = None) -> Array:
        if self.is_blank:
            return filled([len(self.elements), *self._element_shape(shape)], 0, self.dtype)
        return np.stack(self.complete(shape))

    def _element_shape(self, given: Any) -> Any:
        for shape in (*(x.shape for x in self.elements if x is not None), given, self.shape):
            if shape is not None and None not in shape:
                return shape
        raise ValueError("an element that was never written is read, and its shape is not stated")


def _blank(length: Array, dtype: np.dtype, shape: Any) -> Items:
    if not 0 <= one(length) <= MAX_LENGTH:
        raise ValueError(f"a list has from 0 to {MAX_LENGTH} elements, not {one(length)}")
    return Items((None,) * one(length), dtype, shape)


def _items(x: Any) -> Items:
    return x if isinstance(x, Items) else Items(tuple(x), x.dtype, x.shape[1:])


def _length(x: Any) -> int:
    return len(x.elements if isinstance(x, Items) else x)


def _stacked(x: Any, shape: Any = None) -> Array:
    return x.stacked(shape) if isinstance(x, Items) else x


def _gather(x: Any, ids: Array, shape: Any = None) -> Array:
    if not isinstance(x, Items) or isinstance(ids, Tracer):
        return take(_stacked(x, shape), ids)
    elements = x.complete(shape)
    chosen = tuple(elements[k] for k in ints(positions(ids, len(elements))))
    return replace(x, elements=chosen).stacked(shape) if ids.ndim else chosen[0]


def _read(x: Any, position: Array, shape: Any = None) -> Array:
    return _gather(x, position.reshape(()), shape)


def _write(x: Any, position: Array, new: Array, grows: bool) -> Any:
    if isinstance(position, Tracer) and not grows:
        rows = _stacked(x, new.shape)
        if dims(rows)[1:] != dims(new):
            raise ValueError(f"an element of shape {dims(new)} is written among those of shape {dims(rows)[1:]}")
        return np.where(widened(np.arange(len(rows)) == positions(position, len(rows)), rows), new, rows)
    return _scatter(x, [one(position)], [new], grows)


def _scatter(x: Any, ids: list[int], new: Any, grows: bool) -> Any:
    if (
        not isinstance(new, list)
        and ids == list(range(len(new)))
        and (_length(x) == len(ids) or (grows and _length(x) < len(ids)))
    ):
        return new
    elements = list(_items(x).elements)
    for k, element in zip(ids, new, strict=True):
        if not 0 <= k < (MAX_LENGTH if grows else len(elements)):
            raise ValueError(f"position {k} is out of range for {len(elements)} elements")
        elements += [None] * (k + 1 - len(elements))
        elements[k] = element
    return replace(_items(x), elements=tuple(elements))


def _concat(x: Any) -> list[Array]:
    elements = _items(x).complete()
    return [np.concatenate(elements), np.array([len(element) for element in elements], INDEX)]


def _split(into: Any, x: Array, lengths: Array, grows: bool = True) -> Any:
    pieces = list(np.split(x, list(accumulate(ints(lengths)))[:-1]))
    return _scatter(into, list(range(len(pieces))), pieces, grows)


@rule("TensorArrayV3", "handle flow")
def _array(size: Array, *, dtype: np.dtype, element_shape: Any = None, dynamic_size: bool = False) -> list[Any]:
    """All that the handle has to say is whether the array grows."""
    return [dynamic_size, _blank(size, dtype, element_shape)]


rule("TensorArrayConcatV3", "value lengths")(lambda grows, flow: _concat(flow))
rules(
    {
        "TensorArrayWriteV3": lambda grows, position, new, flow: _write(flow, position, new, grows),
        "TensorArrayReadV3": lambda grows, position, flow: _read(flow, position),
        "TensorArrayGatherV3": lambda grows, ids, flow, *, element_shape=None: _gather(flow, ids, element_shape),
        "TensorArrayScatterV3": lambda grows, ids, new, flow: _scatter(flow, ints(ids), new, grows),
        "TensorArraySplitV3": lambda grows, x, lengths, flow: _split(flow, x, lengths, grows),
        "TensorArraySizeV3": lambda grows, flow: np.int32(_length(flow)),
        "TensorArrayCloseV3": lambda grows: np.True_,
    }
)


def _stated(shape: Array) -> Any:
    return tuple(None if size < 0 else size for size in ints(shape)) if shape.ndim else None


@rule("TensorListPopBack", "output_handle tensor")
def _pop(x: Any, shape: Array) -> list[Any]:
    return [replace(_items(x), elements=_items(x).elements[:-1]), _items(x).complete(_stated(shape))[-1]]


@rule("ZerosLike")
def _zeros(x: Any) -> Any:
    """This and the sum take arrays, in the gradient of a loop lists too, and in a conditional's what it keeps."""
    if isinstance(x, Either):
        return Either(x.pred, _zeros(x.if_true), _zeros(x.if_false))
    if isinstance(x, tuple):
        return tuple(map(_zeros, x))
    if isinstance(x, Items):
        return replace(x, elements=tuple(None if element is None else _zeros(element) for element in x.elements))
    return x if isinstance(x, Opaque) else np.zeros_like(x)


def _sum(a: Any, b: Any) -> Any:
    if isinstance(a, Items) or isinstance(b, Items):
        return replace(
            _items(a), elements=tuple(starmap(_sum, zip(_items(a).elements, _items(b).elements, strict=True)))
        )
    if isinstance(a, tuple) or isinstance(b, tuple):
        if type(a) is not tuple or type(b) is not tuple:
            raise ValueError("this derivative of a conditional's gradient is not supported")
        return tuple(starmap(_sum, zip(a, b, strict=True)))
    return b if a is None else a if b is None else a + b


@rule("AddN AccumulateNV2")
def _sum_of_all(*xs: Any, T: Any = None) -> Any:
    if isinstance(T, np.dtype) and not all(fits(dims(x), dims(xs[0])) for x in xs):
        raise ValueError(f"its terms must have one shape, and have {' and '.join(str(dims(x)) for x in xs)}")
    return reduce(_sum, xs)


@rule("TensorListElementShape")
def _element_shape(x: Any, *, shape_type: np.dtype) -> Array:
    shape = x.shape if isinstance(x, Items) else dims(x)[1:]
    return np.array(-1 if shape is None else [-1 if size is None else size for size in shape], shape_type)


rule("TensorListConcatV2 TensorListConcat", "tensor lengths")(lambda x, *_: _concat(x))
rules(
    {
        "TensorListReserve": lambda shape, length, *, element_dtype: _blank(length, element_dtype, _stated(shape)),
        "EmptyTensorList": lambda shape, limit, *, element_dtype: Items((), element_dtype, _stated(shape)),
        "TensorListFromTensor": lambda x, shape: x,
        "TensorListStack": lambda x, shape: _stacked(x, _stated(shape)),
        "TensorListGetItem": lambda x, position, shape: _read(x, position, _stated(shape)),
        "TensorListGather": lambda x, ids, shape: _gather(x, ids, _stated(shape)),
        "TensorListSetItem": lambda x, position, new, *, resize_if_index_out_of_bounds=False: _write(
            x, position, new, resize_if_index_out_of_bounds
        ),
        "TensorListScatterIntoExistingList": lambda x, new, ids: _scatter(x, ints(ids), new, True),
        "TensorListSplit": lambda x, shape, lengths: _split(Items((), x.dtype), x, lengths),
        "TensorListScatterV2": lambda x, ids, shape, length: _scatter(
            _blank(np.maximum(length, 0), x.dtype, x.shape[1:]), ints(ids), x, True
        ),
        "TensorListPushBack": lambda x, new: _scatter(x, [_length(x)], [new], True),
        "TensorListLength": lambda x: np.int32(_length(x)),
    }
)
