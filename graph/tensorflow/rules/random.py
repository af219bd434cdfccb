"""Random ops. They have TensorFlow's distributions, and Sparcel's values: no split of the batch changes them."""

import numpy as np

from sparcel.graph.draws import draw
from sparcel.graph.tensorflow.rules.reductions import upper_bound
from sparcel.graph.tensorflow.rules.sizes import ints, one, sizes
from sparcel.graph.tensorflow.rules.table import rule, rules, take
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
    """As in TensorFlow, only finite logits count, and a row with none gives its number of classes."""
    logits = np.where(np.isfinite(logits), logits, -np.inf).astype(np.float64)
    totals = np.cumsum(np.exp(logits - logits.max(1, keepdims=True)), 1)
    return upper_bound(totals, draw((logits.shape[0], one(count)), np.float64) * totals[:, -1:], out_type=output_dtype)


rules(
    {
        "RandomUniform": lambda shape, *, dtype: draw(sizes(shape), dtype),
        "RandomStandardNormal": lambda shape, *, dtype: draw(sizes(shape), dtype, normal=True),
        "RandomUniformInt": lambda shape, low, high: (low + draw(ints(shape), INDEX) % (high - low)).astype(low.dtype),
        "RandomShuffle": lambda x: take(x, np.argsort(draw([len(x)], np.float64))),
    }
)
