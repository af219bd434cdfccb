"""Fourier transforms, as products with the basis. A last axis of 2 holds the real and the imaginary part."""

from typing import Any

import numpy as np

from sparcel.graph.onnx.table import cut, number, op, widened
from sparcel.graph.types import Array
from sparcel.graph.windows import windows

MAX_LENGTH = 8192  # the basis grows with its square


def _transform(x: Array, length: int, inverse: int, onesided: int) -> Array:
    """Along the axis before the last. Entries past the end of `x` count as zeros."""
    if length > MAX_LENGTH:
        raise ValueError(f"a transform may have {MAX_LENGTH} points at most, not {length}")
    half = length // 2 + 1
    x = cut(x, -2, 0, half if onesided and inverse else length)
    given, wanted = np.arange(x.shape[-2]), np.arange(half if onesided and not inverse else length)
    turns = np.outer(given, wanted) % length / length
    basis = np.exp(2j * np.pi * turns) / length if inverse else np.exp(-2j * np.pi * turns)
    if onesided and inverse:  # each entry also stands for its mirror image, and the result is real
        basis *= np.where(2 * given % length == 0, 1, 2)[:, None]
    parts = np.stack([basis, 1j * basis], 1)[:, : x.shape[-1]]
    matrix = np.stack([parts.real] if onesided and inverse else [parts.real, parts.imag], -1)
    return np.tensordot(x, matrix, 2).astype(x.dtype)  # in float64, as direct sums lose more digits than an FFT


@op("DFT")
@widened
def _dft(x: Array, length: Any = None, axis: Any = None, *, inverse: int = 0, onesided: int = 0, opset: int) -> Array:
    axis = number(axis) if axis is not None else -2 if opset >= 20 else 1
    usual = 2 * (x.shape[axis] - 1) if onesided and inverse else x.shape[axis]
    y = _transform(np.moveaxis(x, axis, -2), usual if length is None else number(length), inverse, onesided)
    return np.moveaxis(y, -2, axis)


@op("STFT")
@widened
def _stft(x: Array, step: Array, window: Array = None, length: Any = None, *, onesided: int = 1) -> Array:
    length = len(window) if length is None else number(length)
    signal = x[:, None] if x.ndim == 2 else np.swapaxes(x, 1, 2)
    frames = np.transpose(windows(signal, [length], [number(step)], [1]), (0, 3, 2, 1))
    return _transform(frames if window is None else frames * window[:, None], length, 0, onesided)
