"""Random values as a pure function of a key and a position, so that no split changes them."""

import hashlib
import math
from typing import SupportsIndex

import numpy as np

from sparcel.graph.errors import SparcelError
from sparcel.graph.ops.movement import all_but
from sparcel.graph.ops.sources import declared
from sparcel.graph.registry import Axes, define
from sparcel.graph.types import INDEX, Shape, Type, Typed

GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def checked_seed(seed: object) -> int:
    if not isinstance(seed, SupportsIndex):
        raise SparcelError(f"seed must be a whole number, not {seed!r}")
    return int(seed)


def derive_key(*parts: object) -> int:
    """A key in the range of int64, the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little", signed=True)


def mix(x: np.ndarray) -> np.ndarray:
    """SplitMix64's finaliser, in place."""
    x ^= x >> 30
    x *= 0xBF58476D1CE4E5B9
    x ^= x >> 27
    x *= 0x94D049BB133111EB
    x ^= x >> 31
    return x


def row_seeds(key: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return mix(mix(rows.reshape(-1).astype(np.uint64) + GOLDEN) ^ key.astype(np.uint64))


def box_muller(radii: np.ndarray, angles: np.ndarray) -> np.ndarray:
    """Standard normal values from two uniform ones each. It writes over both, and gives the first."""
    np.sqrt(np.multiply(np.log(radii, radii), -2, radii), radii)
    radii *= np.cos(np.multiply(angles, 2 * math.pi, angles), angles)
    return radii


def random_rows(key: np.ndarray, rows: np.ndarray, *, row: Shape, dtype: np.dtype, normal: bool = False) -> np.ndarray:
    """A `row`-shaped draw for each of `rows`: uniform in [0, 1), standard normal, or for int64 any value."""
    bits = mix(row_seeds(key, rows)[:, None] + np.arange(1, math.prod(row) + 1, dtype=np.uint64) * GOLDEN)
    if dtype == INDEX:
        values = bits.view(INDEX)
    elif normal:
        work = np.promote_types(dtype, np.float32)
        values = box_muller(*((half.astype(np.uint32).astype(work) + 0.5) * 2.0**-32 for half in (bits >> 32, bits)))
    else:
        digits = np.finfo(dtype).nmant + 1
        values = (bits >> 64 - digits).view(INDEX) * 2.0**-digits
    return values.astype(dtype, copy=False).reshape(rows.shape + row)


def _random_type(key: Typed, rows: Typed, *, row: Shape, dtype: np.dtype, normal: bool = False) -> Type:
    if key.shape or (dtype.kind != "f" and dtype != INDEX):
        raise ValueError(f"it draws floats or int64 from one key, not {dtype} from keys of shape {key.shape}")
    return declared(shape=rows.shape + row, dtype=dtype)


define(
    "Random",
    _random_type,
    random_rows,
    axes=lambda key, rows, *, row, **_: Axes([[], all_but(rows)], [all_but(rows) + [None] * len(row)]),
)

# Row numbers for Random. Unlike a constant, those of the batch's length start split.
define("Iota", lambda *, start, stop: Type((stop - start,), INDEX), lambda *, start, stop: np.arange(start, stop))
