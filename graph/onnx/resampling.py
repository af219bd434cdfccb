"""Resizing, and sampling at coordinates that are data."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from sparcel.graph.onnx.table import along, ints, one_of, op, static, take, widened
from sparcel.graph.tracer import bind
from sparcel.graph.types import INDEX, Array

_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _linear(distance: Array, a: float = 0) -> Array:
    return np.maximum(1 - np.abs(distance), 0)


def _cubic(distance: Array, a: float = -0.75) -> Array:
    d = np.abs(distance)
    return np.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, np.where(d < 2, (((d - 5) * d + 8) * d - 4) * a, 0))


_FILTERS = {"linear": (_linear, 1), "bilinear": (_linear, 1), "cubic": (_cubic, 2), "bicubic": (_cubic, 2)}


def _sources(mode: str, old: int, new: int, scale: float, roi: Sequence[float]) -> np.ndarray:
    """Where in the input each entry of the output lies."""
    k, exact = np.arange(new, dtype=np.float64), scale * old
    centres, (start, stop) = (k + 0.5) / scale - 0.5, roi
    places = {
        "half_pixel": centres,
        "half_pixel_symmetric": centres + old / 2 * (1 - new / exact),
        "pytorch_half_pixel": centres if new > 1 else k,
        "tf_half_pixel_for_nn": centres + 0.5,
        "asymmetric": k / scale,
        "align_corners": k * (old - 1) / (new - 1) if new > 1 else k,
        "tf_crop_and_resize": (old - 1) * (start + (stop - start) * (k / (new - 1) if new > 1 else k + 0.5)),
    }
    # A scale is a float32, so a place that should be a whole or a half misses it slightly.
    found = one_of("coordinate_transformation_mode", mode, places)
    halves = np.rint(found * 2) / 2
    return np.where(np.abs(found - halves) <= 1e-7 * np.abs(found), halves, found)


def _targets(old: Sequence[int], scales: Any, sizes: Any, policy: str) -> list[tuple[int, float]]:
    """The new size and the scale of each axis."""
    if sizes is None or not sizes.size:
        return [(int(np.float32(n) * s), float(s)) for n, s in zip(old, np.float32(static(scales)), strict=True)]  # type: ignore[call-overload]
    pairs = [(new, new / n) for new, n in zip(ints(sizes), old, strict=True)]
    if choose := one_of("keep_aspect_ratio_policy", policy, {"stretch": None, "not_larger": min, "not_smaller": max}):
        scale = choose(scale for _, scale in pairs)
        return [(int(n * scale + 0.5), scale) for n in old]
    return pairs


@op("Resize")
def _resize(
    x: Array,
    roi: Any = None,
    scales: Any = None,
    sizes: Any = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] = (),
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
    opset: int,
) -> Array:
    if opset < 11:
        return _upsample(x, roi, mode=mode)
    axes, dtype, cropping = axes or range(x.ndim), x.dtype, coordinate_transformation_mode == "tf_crop_and_resize"
    boxes = static(roi).reshape(2, -1).T.tolist() if cropping else [(0, 1)] * len(axes)
    targets = _targets([x.shape[axis] for axis in axes], scales, sizes, keep_aspect_ratio_policy)
    x = x if mode == "nearest" else x.astype(np.promote_types(dtype, np.float32), copy=False)
    outside: Array = np.False_
    for axis, (new, scale), box in zip(axes, targets, boxes, strict=True):
        old = x.shape[axis]
        if scale == 1 and tuple(box) == (0, 1):
            continue
        places = _sources(coordinate_transformation_mode, old, new, scale, box)
        outside = outside | along((places < 0) | (places > old - 1), axis, x.ndim)
        if mode == "nearest":
            x = take(x, one_of("nearest_mode", nearest_mode, _ROUNDINGS)(places).clip(0, old - 1).astype(INDEX), axis)
            continue
        (weigh, radius), squeeze = one_of("mode", mode, _FILTERS), min(scale, 1) if antialias else 1
        reach = math.ceil(radius / squeeze)
        taps = np.floor(places).astype(INDEX) + np.arange(1 - reach, reach + 1)[:, None]
        weights = weigh((taps - places) * squeeze, cubic_coeff_a) * (
            ((taps >= 0) & (taps < old)) | (not exclude_outside)
        )
        pairs = zip(taps.clip(0, old - 1), (weights / weights.sum(0)).astype(x.dtype), strict=True)
        x = reduce(np.add, [take(x, ids, axis) * along(weight, axis, x.ndim) for ids, weight in pairs])
    if dtype.kind in "iu" and x.dtype != dtype:
        x = np.clip(np.rint(x), np.iinfo(dtype).min, np.iinfo(dtype).max)
    x = x.astype(dtype, copy=False)
    return np.where(outside, np.asarray(extrapolation_value).astype(dtype), x) if cropping else x


@op("Upsample")
def _upsample(x: Array, scales: Any, *, mode: str = "nearest") -> Array:
    rounding = "floor" if (static(scales) >= 1).all() else "ceil"
    return _resize(
        x, None, scales, mode=mode, coordinate_transformation_mode="asymmetric", nearest_mode=rounding, opset=11
    )


def _interpolate(x: Array, taps: Sequence[Sequence[tuple[Array, Array]]]) -> Array:
    """For each axis of space, `taps` has (position, weight) pairs of shape (batch, ...). Channels come out last."""
    rows = np.moveaxis(x.reshape(*x.shape[:2], math.prod(x.shape[2:])), 1, 2)
    terms = []
    for corner in itertools.product(*taps):
        flat: Array = 0
        for (position, _), size in zip(corner, x.shape[2:], strict=True):
            flat = flat * size + np.clip(position.astype(INDEX), 0, size - 1)
        weight = reduce(np.multiply, [weight for _, weight in corner]).astype(x.dtype)
        terms.append(bind("Gather", rows, flat, batch=1) * weight[..., None])
    return reduce(np.add, terms)


def _reflected(place: Array, low: float, high: float) -> Array:
    span = high - low
    return high - np.abs((place - low) % (2 * span) - span) if span else np.zeros_like(place)


@op("GridSample")
@widened
def _grid_sample(
    x: Array, grid: Array, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Array:
    one_of("padding_mode", padding_mode, ("zeros", "border", "reflection"))
    taps = []
    for k, size in enumerate(x.shape[2:]):
        margin = 0 if align_corners else 0.5
        low, high = -margin, size - 1 + margin
        place = low + (grid[..., -1 - k] + 1) / 2 * (high - low)
        if mode == "nearest":
            near = [(np.rint(place), np.ones_like(place))]
        else:
            weigh, radius = one_of("mode", mode, _FILTERS)
            positions = [np.floor(place) + step for step in range(1 - radius, radius + 1)]
            near = [(position, weigh(position - place)) for position in positions]
        if padding_mode == "zeros":
            near = [(at, np.where((at >= 0) & (at < size), weight, 0)) for at, weight in near]
        elif padding_mode == "reflection":
            near = [(np.rint(_reflected(at, low, high)), weight) for at, weight in near]
        taps.append([(np.clip(at, 0, size - 1), weight) for at, weight in near])
    return np.moveaxis(_interpolate(x, taps), -1, 1)


@op("RoiAlign")
@widened
def _roi_align(
    x: Array,
    rois: Array,
    images: Array,
    *,
    coordinate_transformation_mode: str = "",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    opset: int,
) -> Array:
    usual = "half_pixel" if opset >= 16 else "output_half_pixel"
    shift = one_of("mode", coordinate_transformation_mode or usual, {"half_pixel": 0.5, "output_half_pixel": 0})
    rows = np.moveaxis(x, 1, -1).reshape(-1, x.shape[1])
    if not len(rois):
        return np.zeros((0, x.shape[1], output_height, output_width), x.dtype)

    def samples(k: int, bins: int, size: int) -> tuple[list[tuple[Array, Array]], Array]:
        """Along one axis: (position, weight) pairs of shape (boxes, bins, samples), and each box's sample count."""
        start, stop = (rois[:, j, None, None] * spatial_scale - shift for j in (k, k + 2))
        width = (stop - start if shift else np.maximum(stop - start, 1)) / bins
        count = np.full_like(width, sampling_ratio) if sampling_ratio > 0 else np.ceil(width)
        steps = np.arange(sampling_ratio if sampling_ratio > 0 else max(static(count).max(), 1), dtype=x.dtype)
        place = start + (np.arange(bins, dtype=x.dtype)[:, None] + (steps + 0.5) / np.maximum(count, 1)) * width
        inside, place = (place >= -1) & (place <= size) & (steps < count), np.clip(place, 0, size - 1)
        near = [np.floor(place), np.floor(place) + 1]
        return [(np.minimum(at, size - 1).astype(INDEX), _linear(at - place) * inside) for at in near], count

    (ys, high), (xs, wide) = samples(1, output_height, x.shape[2]), samples(0, output_width, x.shape[3])
    first, terms = bind("CheckIds", images, len(x)).reshape(-1, 1, 1, 1, 1) * x.shape[2], []
    for (y, y_weight), (z, z_weight) in itertools.product(ys, xs):
        ids = (first + y[..., None, None]) * x.shape[3] + z[:, None, None]
        terms.append(take(rows, ids) * (y_weight[..., None, None] * z_weight[:, None, None])[..., None])
    if one_of("mode", mode, ("avg", "max")) == "avg":
        return np.moveaxis(reduce(np.add, terms).sum((2, 4)) / np.maximum(high * wide, 1)[..., None], -1, 1)
    counts = (np.maximum(count, 1)[..., None, None, None] for count in (high, wide))
    real = reduce(
        np.logical_and, (along(np.arange(terms[0].shape[k]), k, 6) < n for k, n in zip((2, 4), counts, strict=True))
    )
    return np.moveaxis(np.where(real, reduce(np.maximum, terms), -np.inf).max((2, 4)), -1, 1)
