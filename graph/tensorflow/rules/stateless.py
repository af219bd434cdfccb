"""Random ops whose values follow from their inputs. They give TensorFlow's own, from the generator Philox 4x32-10.

A word is 32 bits in a uint64, where the product of two fits.
"""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from sparcel.graph.tensorflow.rules.sizes import ints, one
from sparcel.graph.tensorflow.rules.table import FLOAT32, rule
from sparcel.graph.types import Array

_WORD = np.uint64(0xFFFFFFFF)
_PHILOX, _AUTOMATIC = 1, 3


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


def _drawn(
    normal: bool, shape: Array, key: Array, counter: Array, algorithm: Array, *, dtype: np.dtype = FLOAT32
) -> Array:
    if one(algorithm) not in (_PHILOX, _AUTOMATIC) or dtype != FLOAT32:
        raise ValueError("only float32 values from Philox are supported")
    sizes = ints(shape)
    low = counter[0] + np.arange(-(-math.prod(sizes) // 4), dtype=np.uint64)
    high = counter[1] + (low < counter[0]).astype(np.uint64)
    words = _philox(_words(key), [low & _WORD, low >> 32, high & _WORD, high >> 32])
    values = (np.stack(words, -1) & 0x7FFFFF).astype(FLOAT32) / 2**23
    if normal:  # Box and Muller's transform
        radius, angle = np.sqrt(-2 * np.log(np.maximum(values[:, 0::2], 1e-7))), 2 * math.pi * values[:, 1::2]
        values = np.stack([radius * np.sin(angle), radius * np.cos(angle)], -1)
    return values.reshape(-1)[: math.prod(sizes)].reshape(sizes)


rule("StatelessRandomUniformV2")(partial(_drawn, False))
rule("StatelessRandomNormalV2")(partial(_drawn, True))
