"""Random ops. They have TensorFlow's distributions, and Sparcel's values: no split of the batch changes them."""

import math
from functools import partial
from typing import Any

import numpy as np

from sparcel.graph.draws import draw
from sparcel.graph.tensorflow.rules.sizes import ints, one, sizes, sizing
from sparcel.graph.tensorflow.rules.table import FLOAT32, INT32, rule, rules, take
from sparcel.graph.tracer import bind
from sparcel.graph.types import INDEX, Array


@rule("TruncatedNormal")
def _truncated_normal(shape: Array, *, dtype: np.dtype) -> Array:
    """After four draws, four values in a million are still beyond two deviations, and those are clipped."""
    x = draw(ints(shape), dtype, normal=True)
    for _ in range(3):
        x = np.where(np.abs(x) < 2, x, draw(ints(shape), dtype, normal=True))
    return np.clip(x, -2, 2)


@rule("Multinomial")
def _multinomial(logits: Array, count: Array, *, output_dtype: np.dtype = INDEX) -> Array:
    noise = np.log(-np.log(draw((logits.shape[0], one(count), logits.shape[1]), np.float64)))
    return np.argmax(logits[:, None] - noise, -1).astype(output_dtype)


rules(
    {
        "RandomUniform": lambda shape, *, dtype: draw(sizes(shape), dtype),
        "RandomStandardNormal": lambda shape, *, dtype: draw(sizes(shape), dtype, normal=True),
        "RandomUniformInt": lambda shape, low, high: (low + draw(ints(shape), INDEX) % (high - low)).astype(low.dtype),
        "RandomShuffle": lambda x: take(x, np.argsort(draw([len(x)], np.float64))),
    }
)


def _candidates(logarithmic: bool, true_classes: Array, *, num_sampled: int, unique: bool, range_max: int) -> list[Any]:
    """The sampled classes, and how often each true and each sampled class is expected among them."""

    def chance(ids: Array) -> Array:
        return (
            np.log1p(1 / (ids + 1)) / math.log1p(range_max) if logarithmic else np.full_like(ids, 1 / range_max, float)
        )

    if not unique:
        u = draw([num_sampled], np.float64)
        sampled = (np.expm1(u * math.log1p(range_max)) if logarithmic else u * range_max).astype(INDEX) % range_max
        return [sampled, *((chance(ids) * num_sampled).astype(FLOAT32) for ids in (true_classes, sampled))]
    # Drawing until enough classes are distinct is a race: each first comes up after an exponential number of draws.
    arrivals = -np.log1p(-draw([1, range_max], np.float64)[0]) / chance(np.arange(range_max))
    sampled = bind("TopK", -arrivals, k=num_sampled)
    draws = take(arrivals, sampled)[-1]
    return [sampled, *(-np.expm1(-chance(ids) * draws).astype(FLOAT32) for ids in (true_classes, sampled))]


for _kind, _logarithmic in (("LogUniformCandidateSampler", True), ("UniformCandidateSampler", False)):
    rule(_kind, "sampled_candidates true_expected_count sampled_expected_count")(partial(_candidates, _logarithmic))


@rule("ComputeAccidentalHits", "indices ids weights")
def _accidental_hits(true_classes: Array, sampled: Array) -> list[Array]:
    examples, _, ids = np.nonzero(sizing(true_classes[..., None] == sampled))
    return [examples.astype(INT32), ids, np.full_like(ids, np.finfo(FLOAT32).min, FLOAT32)]
