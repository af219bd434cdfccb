"""Random ops whose values follow from their inputs. They give TensorFlow's own, from the generator Philox 4x32-10.

A word is 32 bits in a uint64, where the product of two fits.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from sparcel.graph.tensorflow.rules.sizes import ints, one
from sparcel.graph.tensorflow.rules.table import FLOAT32, rule
from sparcel.graph.tracer import is_traced
from sparcel.graph.types import Array

_WORD = np.uint64(0xFFFFFFFF)
_PHILOX, _AUTOMATIC = 1, 3
_RESERVED = 256  # counts for each four truncated values
_BLOCK = 1 << 13  # offsets at a time, since the words take ten times the memory of the values


def _words(x: Array) -> list[Array]:
    return [word for number in x.astype(np.uint64) for word in (number & _WORD, number >> 32)]


def _philox(key: Sequence[Array], counter: Sequence[Array]) -> list[Array]:
    (first, second), (a, b, c, d) = key, counter
    for _ in range(10):
        a, c = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = (c >> 32) ^ b ^ first, c & _WORD, (a >> 32) ^ d ^ second, a & _WORD
        first, second = (first + 0x9E3779B9) & _WORD, (second + 0xBB67AE85) & _WORD
    return [a, b, c, d]


@rule("StatelessRandomGetKeyCounter", "key counter")
def _key_and_counter(seed: Array) -> list[Array]:
    a, b, c, d = _philox(np.array([0x3EC8F720, 0x02461E29], np.uint64), _words(seed))  # type: ignore[arg-type]
    return [np.stack([a | b << 32]), np.stack([np.zeros_like(c), c | d << 32])]


def _uniform(key: Array, counter: Array, offsets: np.ndarray) -> Array:
    """Four values for each offset from the counter."""
    low = counter[0] + offsets
    high = counter[1] + (low < counter[0]).astype(np.uint64)
    words = _philox(_words(key), [low & _WORD, low >> 32, high & _WORD, high >> 32])
    return (np.stack(words, -1) & 0x7FFFFF).astype(FLOAT32) / 2**23


def _normal(key: Array, counter: Array, offsets: np.ndarray) -> Array:
    """Box and Muller's transform."""
    values = _uniform(key, counter, offsets)
    radius, angle = np.sqrt(-2 * np.log(np.maximum(values[:, 0::2], 1e-7))), 2 * math.pi * values[:, 1::2]
    return np.stack([radius * np.sin(angle), radius * np.cos(angle)], -1).reshape(-1, 4)


def _truncated(key: Array, counter: Array, offsets: np.ndarray) -> Array:
    """The first four values within two deviations. All but one offset in a billion has them among twelve."""
    values = np.concatenate([_normal(key, counter, offsets * _RESERVED + k) for k in range(3)], 1)
    first = np.argsort(np.abs(values) >= 2, 1, kind="stable")[:, :4]
    return np.clip(np.take_along_axis(values, first, 1), -2, 2)


def _drawn(
    fours: Callable[..., Array], shape: Array, key: Array, counter: Array, algorithm: Array, *,
    dtype: np.dtype = FLOAT32,
) -> Array:  # fmt: skip
    if one(algorithm) not in (_PHILOX, _AUTOMATIC) or dtype != FLOAT32:
        raise ValueError("only float32 values from Philox are supported")
    sizes = ints(shape)
    offsets = np.arange(-(-math.prod(sizes) // 4), dtype=np.uint64)
    blocks = np.array_split(offsets, 1 if is_traced(key, counter) else 1 + len(offsets) // _BLOCK)
    values = np.concatenate([fours(key, counter, block) for block in blocks])
    return values.reshape(-1)[: math.prod(sizes)].reshape(sizes)


rule("StatelessRandomUniformV2")(partial(_drawn, _uniform))
rule("StatelessRandomNormalV2")(partial(_drawn, _normal))
rule("StatelessTruncatedNormalV2")(partial(_drawn, _truncated))
