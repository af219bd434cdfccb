"""Resizing, boxes and colours. Images are (batch, height, width, channels)."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from sparcel.graph.boxes import survivors
from sparcel.graph.tensorflow.rules.sizes import filled, ints, known, one
from sparcel.graph.tensorflow.rules.table import FLOAT32, INT32, pulled_back, rule, rules, take
from sparcel.graph.tracer import bind
from sparcel.graph.types import INDEX, Array

# From the old size, the new positions, the scale and the two flags: for each tap, its positions and their weights.
Taps = Callable[..., list[tuple[np.ndarray, Any]]]


def _nearest(size: int, at: np.ndarray, scale: Any, corners: bool, centres: bool) -> list[Any]:
    return [(np.floor((at + 0.5 * centres) * scale + 0.5 * corners), None)]


def _source(at: np.ndarray, scale: Any, centres: bool) -> tuple[np.ndarray, np.ndarray]:
    exact = (at + 0.5) * scale - 0.5 if centres else at * scale
    return np.floor(exact), exact - np.floor(exact)


def _linear(size: int, at: np.ndarray, scale: Any, corners: bool, centres: bool) -> list[Any]:
    low, part = _source(at, scale, centres)
    return [(low, 1 - part), (low + 1, part)]


def _cubic(size: int, at: np.ndarray, scale: Any, corners: bool, centres: bool) -> list[Any]:
    """TensorFlow reads the weights from a table of 1,024 steps."""
    low, part = _source(at, scale, centres)
    a, offsets = -0.5 if centres else -0.75, np.arange(-1, 3, dtype=FLOAT32)[:, None]
    d = np.abs(np.rint(part * 1024) / 1024 - offsets)
    weights = np.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, ((a * d - 5 * a) * d + 8 * a) * d - 4 * a)
    if centres:
        weights = weights * ((low + offsets >= 0) & (low + offsets < size))
        weights = weights / weights.sum(0)
    return list(zip(low + offsets, weights, strict=True))


def _area(size: int, at: np.ndarray, scale: Any, corners: bool, centres: bool) -> list[Any]:
    start, stop = at * scale, (at + 1) * scale
    cells = np.floor(start) + np.arange(np.ceil(scale) + 1, dtype=FLOAT32)[:, None]
    return list(zip(cells, np.maximum(np.minimum(cells + 1, stop) - np.maximum(cells, start), 0) / scale, strict=True))


def _resize(
    taps: Taps, x: Array, size: Array, *, align_corners: bool = False, half_pixel_centers: bool = False
) -> Array:
    x = x if taps is _nearest else x.astype(FLOAT32)
    for axis, new in enumerate(ints(size), 1):
        old, ends = x.shape[axis], align_corners and new > 1
        scale = np.float32(old - ends) / np.float32(new - ends)
        parts = []
        for ids, weights in taps(old, np.arange(new, dtype=FLOAT32), scale, align_corners, half_pixel_centers):
            rows = take(x, ids.clip(0, old - 1).astype(INDEX), axis)
            parts.append(rows if weights is None else rows * weights.reshape(-1, *[1] * (3 - axis)))
        x = sum(parts[1:], parts[0])
    return x


def _resize_gradient(
    taps: Taps, g: Array, old: Array, *, align_corners: bool = False, half_pixel_centers: bool = False
) -> Array:
    """`old` is the image, or for the nearest neighbour its size."""
    x = filled([len(g), *ints(old), g.shape[3]], 0, g.dtype) if taps is _nearest else old
    flags = {"align_corners": align_corners, "half_pixel_centers": half_pixel_centers}
    return pulled_back(lambda x: _resize(taps, x, np.array(g.shape[1:3]), **flags), x, g)


@rule("CropAndResize")
def _crop(
    x: Array, boxes: Array, images: Array, size: Array, *, method: str = "bilinear", extrapolation_value: float = 0
) -> Array:
    x, inside = take(x, images).astype(FLOAT32), []
    for axis, new in enumerate(ints(size), 1):
        x, last = np.moveaxis(x, axis, 1), x.shape[axis] - 1
        low, high = boxes[:, axis - 1, None], boxes[:, axis + 1, None]
        at = (
            low * last + np.arange(new, dtype=FLOAT32) * ((high - low) * last / (new - 1))
            if new > 1
            else (low + high) * 0.5 * last
        )
        inside.append((at >= 0) & (at <= last))
        at = np.clip(at if method == "bilinear" else np.floor(at + 0.5), 0, last)
        before, after = (bind("Gather", x, ids.astype(INDEX), batch=1) for ids in (np.floor(at), np.ceil(at)))
        x = np.moveaxis(before + (after - before) * (at - np.floor(at))[..., None, None], 1, axis)
    return np.where(inside[0][:, :, None, None] & inside[1][:, None, :, None], x, extrapolation_value)


@rule("NonMaxSuppressionV2 NonMaxSuppressionV3")
def _unsuppressed(boxes: Array, scores: Array, most: Array, overlap: Array, least: Array = -np.inf) -> Array:
    """No primitive computes this, so it is computed while lowering."""
    corner, opposite = np.split(known(boxes).astype(FLOAT32), 2, 1)
    return np.array(survivors(corner, opposite, known(scores), one(most), one(overlap), one(least)), INT32)


@rule("NonMaxSuppressionV4", "selected_indices valid_outputs")
def _counted(
    boxes: Array, scores: Array, most: Array, *limits: Array, pad_to_max_output_size: bool = False
) -> list[Array]:
    kept = _unsuppressed(boxes, scores, most, *limits)
    return [np.pad(kept, (0, one(most) - len(kept) if pad_to_max_output_size else 0)), np.int32(len(kept))]


@rule("RGBToHSV")
def _to_hsv(x: Array) -> Array:
    (red, green, blue), value = np.moveaxis(x, -1, 0), x.max(-1)
    spread = value - x.min(-1)
    turn = np.where(
        red == value,
        (green - blue) / spread,
        np.where(green == value, 2 + (blue - red) / spread, 4 + (red - green) / spread),
    )
    hue = np.where(spread > 0, turn / 6, 0)
    return np.stack([np.where(hue < 0, hue + 1, hue), np.where(value > 0, spread / value, 0), value], -1)


def _ramps(hue: Array) -> Array:
    """The red, green and blue of a pure hue."""
    return np.clip(
        np.abs(hue * 6 - np.array([3, 2, 4], hue.dtype)) * np.array([1, -1, -1], hue.dtype)
        + np.array([-1, 2, 2], hue.dtype),
        0,
        1,
    )


@rule("HSVToRGB")
def _to_rgb(x: Array) -> Array:
    return (1 - x[..., 1:2] + x[..., 1:2] * _ramps(x[..., :1])) * x[..., 2:]


@rule("AdjustHue")
def _adjust_hue(x: Array, turn: Array) -> Array:
    low, high = x.min(-1, keepdims=True), x.max(-1, keepdims=True)
    return low + (high - low) * _ramps((_to_hsv(x)[..., :1] + turn.astype(x.dtype)) % 1)


@rule("AdjustSaturation")
def _adjust_saturation(x: Array, scale: Array) -> Array:
    hsv = _to_hsv(x)
    return _to_rgb(np.stack([hsv[..., 0], np.clip(hsv[..., 1] * scale.astype(x.dtype), 0, 1), hsv[..., 2]], -1))


@rule("AdjustContrastv2")
def _adjust_contrast(x: Array, factor: Array) -> Array:
    mean = x.mean((-3, -2), keepdims=True)
    return (x - mean) * factor.astype(x.dtype) + mean


for _name, _taps in (("NearestNeighbor", _nearest), ("Bilinear", _linear), ("Bicubic", _cubic)):
    rules({f"Resize{_name}": partial(_resize, _taps), f"Resize{_name}Grad": partial(_resize_gradient, _taps)})
rule("ResizeArea")(partial(_resize, _area))
