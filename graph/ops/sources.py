"""Where values come from: feeds, state and constants."""

from typing import Any

import numpy as np

from sparcel.graph.registry import define
from sparcel.graph.types import Shape, Type, broadcast_shapes, is_supported, shard_shape


def declared(*, shape: Shape, dtype: np.dtype, **_: Any) -> Type:
    if not all(n is None or (type(n) is int and n >= 0) for n in shape or ()) or not is_supported(dtype):
        raise ValueError(f"{dtype} of shape {shape} is not a valid type")
    return Type(shape, dtype)


def _const_type(*, value: np.ndarray, shape: Shape) -> Type:
    if None in shape or broadcast_shapes(value.shape, shape) != shape:
        raise ValueError(f"a value of shape {value.shape} does not fill the shape {shape}")
    return declared(shape=shape, dtype=value.dtype)


def _variable_type(*, shape: Shape, dtype: np.dtype, **attrs: Any) -> Type:
    init, (shard, shards) = attrs.get("init"), attrs.get("shard", (0, 1))
    held = shape if init is None else shard_shape(init.shape, shard, shards)
    if None in shape or held != shape or (init is not None and init.dtype != dtype):
        raise ValueError("a variable needs a fixed shape, and an initial value of its own type")
    return declared(shape=shape, dtype=dtype)


# `feed` names the fed array, if the node's name does not; `rows=(start, stop)` takes a part of it.
# Ragged values name the input with the `lengths` of their `examples`, in which `rows` then counts,
# and both give the planner the `expected` number of values, as does any input whose leading size is open.
define("Input", declared, None)

# `variable` names the state, if the node's name does not; `shard=(k, n)` holds its rows k, k + n, ...,
# and `copy` numbers the copies of a mirrored one.
# `init` is an array or an initialiser. An optimiser's slot names the variable that it `follows`.
# An imported one may be `frozen`, so that it takes no gradient, and `optional`, so that a checkpoint may lack it.
define("Variable", _variable_type, None)

define("Const", _const_type, lambda *, value, shape: value if value.shape == shape else np.broadcast_to(value, shape))
