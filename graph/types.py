"""Shapes and dtypes. A size that depends on data is `None`."""

import math
from typing import Any, NamedTuple, Protocol

import numpy as np

Shape = tuple[Any, ...]  # of int or None
Array = Any  # a NumPy array or scalar, or a traced stand-in for one

_NAMES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64"
DTYPES: dict[str, np.dtype] = {name: np.dtype(name) for name in _NAMES.split()}
INDEX = DTYPES["int64"]
FULL_FLOATS = (DTYPES["float32"], DTYPES["float64"])  # those that processors compute in
_ALLOWED = frozenset(DTYPES.values())


class Type(NamedTuple):
    shape: Shape
    dtype: np.dtype

    def __str__(self) -> str:
        """An imported value's rank and dtype may be unknown too."""
        sizes = "..." if self.shape is None else ", ".join("?" if n is None else str(n) for n in self.shape)
        return f"{'?' if self.dtype is None else self.dtype}[{sizes}]"


class Typed(Protocol):
    @property
    def shape(self) -> Shape: ...
    @property
    def dtype(self) -> np.dtype: ...


def type_of(x: Typed) -> Type:
    return Type(x.shape, x.dtype)


def is_supported(dtype: np.dtype) -> bool:
    return dtype in _ALLOWED


def size_of(shape: Shape) -> int | None:
    return None if None in shape else math.prod(shape)


def known_size(shape: Shape) -> int:
    """The product of the sizes that are fixed, and not 0."""
    return math.prod(filter(None, shape))


def fits(shape: Shape, other: Shape) -> bool:
    """Whether the two could be the same shape once their dynamic sizes are known."""
    if shape is None or other is None:
        return True
    return len(shape) == len(other) and all(m == n or m is None or n is None for m, n in zip(shape, other, strict=True))


def common_size(*sizes: int | None) -> int | None:
    known = {n for n in sizes if n is not None}
    if len(known) > 1:
        raise ValueError(f"sizes {' and '.join(map(str, sorted(known)))} should be equal")
    return known.pop() if known else None


def broadcast_shapes(*shapes: Shape) -> Shape:
    result = []
    for axis in range(-max(map(len, shapes)), 0):
        sizes = {shape[axis] for shape in shapes if len(shape) >= -axis} - {1}
        if len(sizes - {None}) > 1:
            raise ValueError(f"shapes {' and '.join(map(str, shapes))} do not broadcast together")
        result.append(common_size(*sizes) if sizes else 1)
    return tuple(result)


def with_size(shape: Shape, axis: int, size: int | None) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def shard_shape(shape: Shape, shard: int, shards: int) -> Shape:
    """The shape of the rows `shard`, `shard + shards`, ..."""
    return shape if shards == 1 else with_size(shape, 0, len(range(shard, shape[0], shards)))
